"""What every feed gives the training loop: blocks of steps, cut to this worker's share."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from orcalike.data.batches.creators.readings import Reading
from orcalike.data.batches.padder import Padder
from orcalike.data.batches.shares import Shares
from orcalike.model.signature import Signature

T = TypeVar("T")

_STEPS_OF_A_PASS = 2**36  # at most


@dataclass(frozen=True, kw_only=True)
class StepBlock:
    """Consecutive steps of one size. Every worker gets blocks of the same counts and sizes.

    A worker that has no row in these steps gets a dummy row, which must count for nothing. It
    still has to take part in each all-reduce, and many layers fail on an empty batch.
    """

    data: Any  # `(x, y, sample_weight)`: this worker's rows, step after step
    count: int
    shares: Shares  # of each step
    rank: int
    size: int  # an estimate in bytes, equal on all workers
    first: int = 0  # steps of `data` that have been used
    number: int = 0  # of the first step of `data`, which no step of another pass has
    lengths: np.ndarray | None = None  # with a `Padder`: of its longest rows, by step and tensor
    fingerprint: int = 0  # of the whole batches, where every worker reads them for itself

    @property
    def batch_rows(self) -> int:
        return sum(self.shares)

    @property
    def own_rows(self) -> int:
        """Of a step. 0 means that `data` holds dummy rows."""
        return self.shares[self.rank]

    @property
    def first_place(self) -> int:
        return sum(self.shares[: self.rank])

    @property
    def stride(self) -> int:
        return max(self.own_rows, 1)


@dataclass(frozen=True)
class FailedSteps:
    """The steps of one pass in which something went wrong."""

    argument: str
    pass_number: int = 0
    steps: range = range(0)

    @classmethod
    def of(cls, argument: str, blocks: list[StepBlock]) -> "FailedSteps":
        pass_number, first = divmod(blocks[0].number + blocks[0].first, _STEPS_OF_A_PASS)
        return cls(argument, pass_number, range(first, first + sum(x.count for x in blocks)))


class Group(Protocol):
    """The workers that read a feed, as one of them sees them."""

    rank: int
    size: int

    def gather_values(self, value: T, purpose: str) -> list[T]: ...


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

    @property
    def scan_spec(self) -> tuple[Any, ...]:
        """Rows are scanned as they are, without padding."""

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        """This worker's part of the first so many rows."""

    def has_plain_values(self, input_number: int) -> bool: ...


class BatchReader(Scanner, Protocol):
    """A feed, opened on one worker."""

    padder: Padder | None  # which makes a batch of `spec` from its data, if rows differ in length
    has_listed_labels: bool  # whether their first axis counts the rows of a group or a window
    has_missing_labels: bool  # whether the weights mark such
    steps: int | None  # in one pass, where known
    even_rows: int | None  # of every batch but the last, where that is certain
    can_read_ahead: bool  # whether a pass may be started and dropped, with no effect on later ones
    reads_together: bool  # whether reading takes collectives, which no other thread may run
    reading: Reading | None  # of the first pass that it has read, if its feed asks for that

    def fit_labels(self, signature: Signature) -> None:
        """Checks the labels against the built model, and aligns them with its outputs."""

    def get_ready(
        self, now_and_then: Callable[[], None], steps: int | None = None, *, regroup: bool = False
    ) -> None:
        """Comes before `read`, and fetches what the worker keeps, unless it has that already.

        Args:
            now_and_then: Is called meanwhile, and may raise.
            steps: Of a pass, if no more will be read.
            regroup: Whether nothing can tell which rows share a batch.
        """

    def read(self, pass_number: int, first_step: int) -> Iterator[StepBlock]: ...

    def close(self) -> None:
        """Frees what the worker has kept, which must not wait for a garbage collection."""


class Feed(Protocol):
    """Data in the form that is sent to the workers: references and functions, but no rows."""

    @property
    def argument(self) -> str: ...

    @property
    def fingerprint(self) -> str:
        """Equal for feeds whose steps hold the same rows, as far as that can be known."""

    @property
    def how_to_speed_up(self) -> str: ...

    def open(self, group: Group, seed: int, first_pass: int) -> BatchReader: ...


def numbered(blocks: Iterator[StepBlock], pass_number: int, first_step: int) -> Iterator[StepBlock]:
    number = pass_number * _STEPS_OF_A_PASS + first_step
    for block in blocks:
        yield dataclasses.replace(block, number=number)
        number += block.count
