"""What every feed gives the training loop: runs of steps, already cut to this worker's share."""

import dataclasses
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from orcalike.data.batches.shuffle import share_of
from orcalike.model.signature import Signature

# The most data that one worker turns into tensors, or runs, at a time.
STEP_BLOCK_BYTES = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class StepBlock:
    """Consecutive steps of one size. Every worker gets runs of the same counts and sizes.

    A worker that has no row in these steps gets a stand-in row, which must count for nothing:
    it still has to take part in each all-reduce, and many layers fail on an empty batch.
    """

    data: Any  # `(x, y, sample_weight)`: this worker's rows, step after step
    count: int
    batch_rows: int  # of all workers together, a step
    own_rows: int  # a step; 0 means that `data` holds stand-ins
    size: int  # an estimate in bytes, equal on all workers
    first: int = 0  # steps of `data` that have been used
    fingerprint: int = 0  # of the whole batches, where every worker reads them for itself

    @property
    def stride(self) -> int:
        return max(self.own_rows, 1)


@dataclass(frozen=True)
class Scanned:
    """Some rows, in no particular order. Inputs go by their number, and are converted on demand."""

    rows: int
    tensor: Callable[[int], Any]
    values: Callable[[int], Any]  # flat, in Arrow; only where the reader `has_plain_values`


class Scanner(Protocol):
    """Data that one worker can look through."""

    endless: bool

    @property
    def spec(self) -> tuple[Any, ...]: ...

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        """This worker's part of the first so many rows."""

    def has_plain_values(self, input_number: int) -> bool: ...


class BatchReader(Scanner, Protocol):
    """A feed, opened on one worker."""

    steps: int | None  # in one pass, where known
    even_rows: int | None  # of every batch but the last, where that is certain
    can_read_ahead: bool  # whether a pass may be started and dropped, with no effect on later ones

    def fit_labels(self, signature: Signature) -> None:
        """Checks the labels against the built model, and aligns them with its outputs."""

    def read(self, pass_number: int, first_step: int) -> Iterator[StepBlock]: ...


class Feed(Protocol):
    """Data as it travels to the workers: references and functions, never rows."""

    @property
    def argument(self) -> str: ...

    @property
    def fingerprint(self) -> str:
        """Equal for feeds whose steps hold the same rows, as far as that can be known."""

    @property
    def how_to_speed_up(self) -> str: ...

    def open(self, rank: int, workers: int, seed: int, first_pass: int) -> BatchReader: ...


def places_of(batch_rows: int, rank: int, workers: int) -> tuple[range, int]:
    """The places of a batch that a worker reads, and how many of them are its own."""
    start, stop = share_of(batch_rows, rank, workers)
    return (range(start, stop), stop - start) if stop > start else (range(1), 0)


class Prefetcher:
    """Hands out one pass in portions of any length, reading ahead on a thread."""

    def __init__(self, blocks: Iterator[StepBlock]) -> None:
        self._ready: queue.Queue[StepBlock | BaseException | None] = queue.Queue(maxsize=1)
        self._closed = threading.Event()
        self._rest: StepBlock | None = None
        self._ended = False
        self.has_read_all = False
        threading.Thread(target=self._read_ahead, args=(blocks,), daemon=True).start()

    def take(self, steps: int) -> list[StepBlock]:
        """Up to `steps` steps; fewer if they are large, and none at the end of the pass."""
        taken: list[StepBlock] = []
        size = 0
        while steps > 0 and size < STEP_BLOCK_BYTES and (block := self._next()) is not None:
            if block.count > steps:
                rest = dataclasses.replace(
                    block, first=block.first + steps, count=block.count - steps
                )
                self._rest, block = rest, dataclasses.replace(block, count=steps)
            taken.append(block)
            steps -= block.count
            size += block.size
        return taken

    def close(self) -> None:
        self._closed.set()

    def _next(self) -> StepBlock | None:
        if self._rest is not None:
            block, self._rest = self._rest, None
            return block
        item = None if self._ended else self._ready.get()
        if isinstance(item, BaseException):
            raise item
        self._ended = item is None
        return item

    def _read_ahead(self, blocks: Iterator[StepBlock]) -> None:
        try:
            for block in blocks:
                if not self._offer(block):
                    return
            self.has_read_all = True
            self._offer(None)
        except BaseException as error:
            self._offer(error)

    def _offer(self, item: StepBlock | BaseException | None) -> bool:
        while not self._closed.is_set():
            try:
                self._ready.put(item, timeout=0.1)
            except queue.Full:
                continue
            return True
        return False
