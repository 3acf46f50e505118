"""What every batch plan gives a worker."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.shares import Shares, even_shares, share_of

ORDER_VERSION = 3  # a checkpoint's position in a shuffled pass holds for one version alone


@dataclass(frozen=True, kw_only=True)
class BatchPlan(abc.ABC):
    """The rows of any step of any pass, as one worker sees them.

    The workers' shares of a step, joined by rank, are the batch that one worker would have. Each
    takes them from its `part` of the table, which is the same in every pass.
    """

    rows: int
    batch_size: int
    rank: int = 0
    workers: int = 1

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    @abc.abstractmethod
    def part(self) -> Part: ...

    def spans(self, first_step: int) -> Iterator[range]:
        """The steps from this one on, in stretches that have the same shares."""
        return spans_between(first_step, self.steps)

    def shares(self, pass_number: int, step: int) -> Shares:
        return even_shares(min(self.batch_size, self.rows - step * self.batch_size), self.workers)

    @abc.abstractmethod
    def positions(self, pass_number: int, steps: range) -> np.ndarray:
        """Of this worker's rows in `part`, step after step. The steps must be of one span."""

    def _places(self, batch_rows: int) -> range:
        return range(*share_of(batch_rows, self.rank, self.workers))


def spans_between(start: int, stop: int) -> Iterator[range]:
    """The last step stands alone, because its batch may be short."""
    return filter(None, (range(start, stop - 1), range(max(start, stop - 1), stop)))
