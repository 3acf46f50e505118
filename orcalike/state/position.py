"""Where a fit stands."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orcalike.data.batches.creators.readings import Reading
from orcalike.data.batches.plans.base import ORDER_VERSION

Logs = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TrainingPosition:
    """Where a fit stands: with the model's state, all that is needed to go on from there.

    A pass is one reading of the data. It is an epoch, unless `steps_per_epoch` is set.
    """

    epoch: int
    pass_number: int
    step_in_epoch: int = 0
    step_in_pass: int = 0
    order_version: int = ORDER_VERSION  # of the shuffle in which this pass began
    stopped: bool = False
    history: tuple[tuple[int, Logs], ...] = ()
    metrics: list[np.ndarray] | None = None  # inside an epoch
    callbacks: list[dict[str, Any]] | None = None
    readings: dict[str, Reading] = field(default_factory=dict)  # by each creator's argument

    @property
    def next_pass(self) -> int:
        return self.pass_number + (self.step_in_pass > 0)

    def at_next_pass(self) -> "TrainingPosition":
        number = self.pass_number + 1
        return replace(self, pass_number=number, step_in_pass=0, order_version=ORDER_VERSION)

    def describe(self) -> str:
        if self.step_in_epoch:
            return f"step {self.step_in_epoch:,} of epoch {self.epoch + 1}"
        return f"the end of epoch {self.epoch}" if self.history else "the start of this fit"
