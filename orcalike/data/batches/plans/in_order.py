"""The plan of a table that is not shuffled."""

import functools
from dataclasses import dataclass

import numpy as np

from orcalike.data.batches.plans.base import BatchPlan
from orcalike.data.batches.plans.parts import Part


@dataclass(frozen=True, kw_only=True)
class InOrder(BatchPlan):
    """The table's own order, as in Keras.

    Attributes:
        regrouped: Whether other rows may share a batch, so that each worker's rows can be
            consecutive and lie in few blocks. The last batch stays as it is.
    """

    regrouped: bool = False

    def positions(self, pass_number: int, steps: range) -> np.ndarray:
        width = len(self._places(self.batch_size))
        stop = self.part.rows if steps.stop == self.steps else steps.stop * width
        return np.arange(steps.start * width, stop)

    @functools.cached_property
    def part(self) -> Part:
        full_steps = self.steps - 1
        places = self._places(self.batch_size)
        last_batch = full_steps * self.batch_size
        last_places = self._places(self.rows - last_batch)
        first_row = places.start * full_steps if self.regrouped else places.start
        return Part(
            first_row=[first_row, last_batch + last_places.start],
            lines=[full_steps, len(last_places)],
            width=[len(places), 1],
            stride=[len(places) if self.regrouped else self.batch_size, 1],
        )
