"""Where a worker's time goes: as totals for each epoch, and on request as a timeline."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

from orcalike.collectives.communicator import Communicator
from orcalike.protocol.events import DriverLink, TimeSplit, Traced
from orcalike.utils import timeline


class Stopwatch:
    """Times one epoch on one worker, which adds to `waiting_for_data` and `reading_ahead`."""

    def __init__(self, group: Communicator) -> None:
        self._group = group
        self.waiting_for_data = self.reading_ahead = 0.0
        self._began = time.monotonic()
        self._before = group.time_spent()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def split(self) -> TimeSplit:
        """A collective. The worker that spends least time in collectives is the one waited for."""
        group = self._group
        table = np.zeros((group.size, 5))
        spent = np.subtract(group.time_spent(), self._before)
        table[group.rank] = self.seconds, self.waiting_for_data, self.reading_ahead, *spent
        (table,) = group.sum([table], "compare their times")
        seconds, for_data, reading, exchanging, waiting = table.T
        in_collectives = exchanging + waiting
        return TimeSplit(
            computing=float((seconds - for_data - in_collectives).mean()),
            communicating=float(exchanging.min()),
            waiting_for_data=float(for_data.mean()),
            waiting_for_slowest=float(in_collectives.mean() - exchanging.min()),
            reading_ahead=float(reading.mean()),
            slowest_rank=int(in_collectives.argmin()),
        )


@contextlib.contextmanager
def profiling(group: Communicator, driver: DriverLink, elapsed: float) -> Iterator[None]:
    """Sends the block's timeline to the driver, on whose own it begins after `elapsed` seconds."""
    group.barrier("start the profile")  # the clocks of nodes differ
    name = f"worker {group.rank} on {group.node}"
    origin = time.perf_counter() - elapsed
    own = timeline.Timeline(group.rank, name, origin, timeline.MAX_EVENTS // group.size)
    group.record_on(own)
    try:
        with timeline.recording(own):
            yield
    finally:
        group.record_on(None)
        driver.post(Traced(own.drain()))


@contextlib.contextmanager
def noting_time_in_collectives(group: Communicator) -> Iterator[None]:
    """For a graph, whose collectives between nodes cannot be put on a timeline one by one."""
    own = timeline.current()
    if own is None:
        yield
        return
    start = time.perf_counter()
    before = sum(group.time_spent())
    yield
    fraction = (sum(group.time_spent()) - before) / (time.perf_counter() - start)
    own.add_value("share of the steps in collectives", fraction, since=start)
