"""The plan of a table that consists of runs of rows, which may not share a batch."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from orcalike.data.batches.plans.base import BatchPlan, spans_between
from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.shares import Shares, even_shares, share_of
from orcalike.data.columns.flat_values import offsets_of


@dataclass(frozen=True, kw_only=True)
class InRuns(BatchPlan):
    """Each run has the batches that it would have as a table of its own.

    Attributes:
        runs: The number of rows in each.
    """

    runs: np.ndarray = field(compare=False)

    @property
    def steps(self) -> int:
        return int(self._first_steps[-1])

    def spans(self, first_step: int) -> Iterator[range]:
        for start, stop in zip(self._first_steps.tolist(), self._first_steps[1:], strict=False):
            yield from spans_between(max(start, first_step), stop)

    def shares(self, pass_number: int, step: int) -> Shares:
        return even_shares(self._rows_of(step)[1], self.workers)

    def positions(self, pass_number: int, steps: range) -> np.ndarray:
        first_row, rows = self._rows_of(steps.start)
        first = self.part.positions(np.array([first_row]))[0]
        return first + np.arange(len(steps) * len(self._places(rows)))

    @functools.cached_property
    def part(self) -> Part:
        size = self.batch_size
        full_steps = np.diff(self._first_steps) - 1
        last_rows = self.runs - full_steps * size
        rows = np.concatenate([np.full_like(last_rows, size), last_rows])
        start, stop = share_of(rows, self.rank, self.workers)
        first_rows = self._first_rows[:-1]
        return Part(
            first_row=np.concatenate([first_rows, first_rows + full_steps * size]) + start,
            lines=np.concatenate([full_steps, np.ones_like(full_steps)]),
            width=stop - start,
            stride=rows,
        )

    @functools.cached_property
    def _first_steps(self) -> np.ndarray:
        return offsets_of(steps_of_runs(self.runs, self.batch_size))

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        return offsets_of(self.runs)

    def _rows_of(self, step: int) -> tuple[int, int]:
        """The step's first row, and its number of rows."""
        run = np.searchsorted(self._first_steps, step, side="right") - 1
        first = self._first_rows[run] + (step - self._first_steps[run]) * self.batch_size
        return int(first), int(min(self.batch_size, self._first_rows[run + 1] - first))


def steps_of_runs(runs: np.ndarray, batch_size: int) -> np.ndarray:
    return -(-runs // batch_size)
