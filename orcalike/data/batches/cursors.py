"""Hands out one pass over the data in portions of any length."""

import collections
import contextvars
import dataclasses
import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from orcalike.data.batches.steps import BatchReader, StepBlock, numbered
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.utils import timeline

_BLOCKS_AHEAD = 2


def cursor_at(reader: BatchReader, pass_number: int, first_step: int) -> "Cursor":
    blocks = numbered(reader.read(pass_number, first_step), pass_number, first_step)
    return Cursor(blocks) if reader.reads_together else Prefetcher(blocks)


class Cursor:
    """Reads each block when it is needed.

    Attributes:
        seconds_ahead: The CPU time that another thread has spent on the blocks handed out so far.
    """

    def __init__(self, blocks: Iterator[StepBlock]) -> None:
        self._blocks = blocks
        self._rest: StepBlock | None = None
        self.seconds_ahead = 0.0

    @property
    def has_read_all(self) -> bool:
        """Whether that is known ahead of `take`."""
        return False

    def take(self, steps: int) -> list[StepBlock]:
        """Returns up to `steps` steps: fewer if they are large, and none at the end of the pass."""
        taken: list[StepBlock] = []
        while steps > 0 and sum(block.size for block in taken) < STEP_BLOCK_BYTES:
            block = self._rest or self._next()
            if block is None:
                break
            rest = dataclasses.replace(block, first=block.first + steps, count=block.count - steps)
            self._rest = rest if rest.count > 0 else None
            taken.append(dataclasses.replace(block, count=min(block.count, steps)))
            steps -= block.count
        return taken

    def close(self) -> None:
        self._blocks = iter(())

    def _next(self) -> StepBlock | None:
        return next(self._blocks, None)


class Prefetcher(Cursor):
    """Reads ahead, on a thread of its own."""

    def __init__(self, blocks: Iterator[StepBlock]) -> None:
        super().__init__(blocks)
        self._thread = ThreadPoolExecutor(1, "orcalike-prefetch")
        context = contextvars.copy_context()
        self._read = functools.partial(self._thread.submit, context.run, _timed_next, blocks)
        self._ahead = collections.deque(self._read() for _ in range(_BLOCKS_AHEAD))

    @property
    def has_read_all(self) -> bool:
        last = self._ahead[-1]
        return last.done() and last.exception() is None and last.result()[0] is None

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _next(self) -> StepBlock | None:
        block, seconds = self._ahead.popleft().result()
        self.seconds_ahead += seconds
        self._ahead.append(self._read())
        return block


def _timed_next(blocks: Iterator[StepBlock]) -> tuple[StepBlock | None, float]:
    start = time.thread_time()
    with timeline.span("reading rows", "reading ahead"):
        block = next(blocks, None)
    return block, time.thread_time() - start
