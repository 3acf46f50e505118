"""What every feed gives the training loop: blocks of steps, cut to this worker's share."""

import collections
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from orcalike.data.batches.readings import Reading
from orcalike.data.batches.shuffle import ORDER_VERSION, share_of
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.model.signature import Signature
from orcalike.utils import timeline

_BLOCKS_AHEAD = 2
_STEPS_OF_A_PASS = 2**36  # at most


@dataclass(frozen=True, kw_only=True)
class StepBlock:
    """Consecutive steps of one size. Every worker gets blocks of the same counts and sizes.

    A worker that has no row in these steps gets a dummy row, which must count for nothing. It
    still has to take part in each all-reduce, and many layers fail on an empty batch.
    """

    data: Any  # `(x, y, sample_weight)`: this worker's rows, step after step
    count: int
    batch_rows: int  # of all workers together, a step
    own_rows: int  # a step; 0 means that `data` holds dummy rows
    size: int  # an estimate in bytes, equal on all workers
    first: int = 0  # steps of `data` that have been used
    number: int = 0  # of the first step of `data`, which no step of another pass has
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
    reading: Reading | None  # of the first pass that it has read, if its feed asks for that

    def fit_labels(self, signature: Signature) -> None:
        """Checks the labels against the built model, and aligns them with its outputs."""

    def read(
        self, pass_number: int, first_step: int, order_version: int = ORDER_VERSION
    ) -> Iterator[StepBlock]: ...


class Feed(Protocol):
    """Data in the form that is sent to the workers: references and functions, but no rows."""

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


def numbered(blocks: Iterator[StepBlock], pass_number: int, first_step: int) -> Iterator[StepBlock]:
    number = pass_number * _STEPS_OF_A_PASS + first_step
    for block in blocks:
        yield dataclasses.replace(block, number=number)
        number += block.count


def _read(blocks: Iterator[StepBlock]) -> StepBlock | None:
    with timeline.span("reading rows", "reading ahead"):
        return next(blocks, None)


class Prefetcher:
    """Hands out one pass over the data in portions of any length, and reads ahead on a thread."""

    def __init__(self, blocks: Iterator[StepBlock]) -> None:
        self._thread = ThreadPoolExecutor(1, "orcalike-prefetch")
        self._read = functools.partial(
            self._thread.submit, contextvars.copy_context().run, _read, blocks
        )
        self._ahead = collections.deque(self._read() for _ in range(_BLOCKS_AHEAD))
        self._rest: StepBlock | None = None

    @property
    def has_read_all(self) -> bool:
        last = self._ahead[-1]
        return last.done() and last.exception() is None and last.result() is None

    def take(self, steps: int) -> list[StepBlock]:
        """Returns up to `steps` steps: fewer if they are large, and none at the end of the pass."""
        taken: list[StepBlock] = []
        while steps > 0 and sum(block.size for block in taken) < STEP_BLOCK_BYTES:
            if (block := self._rest or self._next()) is None:
                break
            rest = dataclasses.replace(block, first=block.first + steps, count=block.count - steps)
            self._rest = rest if rest.count > 0 else None
            taken.append(dataclasses.replace(block, count=min(block.count, steps)))
            steps -= block.count
        return taken

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _next(self) -> StepBlock | None:
        block = self._ahead.popleft().result()
        self._ahead.append(self._read())
        return block
