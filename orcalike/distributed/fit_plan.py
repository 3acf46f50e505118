"""What a fit has to do, and how far it has come."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from orcalike.data.batches.readings import Reading
from orcalike.data.batches.shuffle import ORDER_VERSION
from orcalike.errors import ArgumentError
from orcalike.utils.checks import check_int, check_optional_int

Logs = dict[str, Any]
CheckMode = Literal["warn", "raise", "off"]


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `fit` that the workers need, checked."""

    epochs: int
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_freq: int | list[int] = 1
    class_weight: dict[int, float] | None = None
    commit_seconds: float = 60

    def __post_init__(self) -> None:
        check_int("epochs", self.epochs, minimum=0)
        check_int("initial_epoch", self.initial_epoch, minimum=0)
        check_optional_int("steps_per_epoch", self.steps_per_epoch)
        check_optional_int("validation_steps", self.validation_steps)
        frequency = self.validation_freq
        for value in frequency if isinstance(frequency, list | tuple) else [frequency]:
            check_int("validation_freq", value)
        try:
            weights = (self.class_weight or {}).items()
            usable = all(int(key) == float(key) and 0 <= value < np.inf for key, value in weights)
        except (AttributeError, TypeError, ValueError):
            usable = False
        if not usable:
            raise ArgumentError(
                "`class_weight` must map class numbers to weights, like {0: 1.0, 1: 5.0}, or names "
                f"that are in `classes`, or be 'balanced'; got {self.class_weight!r}."
            )

    def ends_at(self, at: "TrainingPosition") -> bool:
        return at.epoch >= self.epochs or at.stopped

    def validates_after(self, epoch: int) -> bool:
        if isinstance(self.validation_freq, list | tuple):
            return epoch + 1 in self.validation_freq
        return (epoch + 1) % self.validation_freq == 0


@dataclass(frozen=True, kw_only=True)
class TimeSplit:
    """Where the seconds of one epoch went, on average over the workers. Validation is left out.

    Attributes:
        computing: In the model's steps and in callbacks.
        communicating: In exchanging gradients and metrics.
        waiting_for_data: In waiting for the worker's own rows.
        waiting_for_slowest: In waiting for other workers to come to an exchange.
        slowest_rank: The worker for which the others waited most.
        slowest_node: The address of that worker's node.
    """

    computing: float
    communicating: float
    waiting_for_data: float
    waiting_for_slowest: float
    slowest_rank: int
    slowest_node: str = ""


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
