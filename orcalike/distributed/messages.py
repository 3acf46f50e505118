"""What the driver asks of the workers, and what they report."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orcalike.cluster.serialization import SerializedCode
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.stream_feed import StreamFeed
from orcalike.errors import ArgumentError, OrcalikeError
from orcalike.model.probing import IndexLimit
from orcalike.model.signature import TensorSpecs
from orcalike.model.state import ModelState
from orcalike.utils.checks import check_int, check_optional_int

Logs = dict[str, Any]


def plain_value(value: Any) -> Any:
    """A logged tensor or number as a float, or as an array where it has several values."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return str(value)
    return float(array) if array.ndim == 0 else array


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    epochs: int
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_freq: int | list[int] = 1
    class_weight: dict[int, float] | None = None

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
                "that are in `classes`; got "
                f"{self.class_weight!r}."
            )

    def ends_at(self, at: "TrainingPosition") -> bool:
        return at.epoch >= self.epochs or at.stopped

    def validates_after(self, epoch: int) -> bool:
        if isinstance(self.validation_freq, list | tuple):
            return epoch + 1 in self.validation_freq
        return (epoch + 1) % self.validation_freq == 0


@dataclass(frozen=True, kw_only=True)
class TrainingPosition:
    """Where a fit stands: with the model's state, all that is needed to go on from there.

    A pass is one reading of the data. It is an epoch, unless `steps_per_epoch` is set.
    """

    epoch: int
    pass_number: int
    step_in_epoch: int = 0
    step_in_pass: int = 0
    stopped: bool = False
    history: tuple[tuple[int, Logs], ...] = ()
    metrics: list[np.ndarray] | None = None  # inside an epoch
    callbacks: list[dict[str, Any]] | None = None

    @property
    def next_pass(self) -> int:
        return self.pass_number + (self.step_in_pass > 0)

    def describe(self) -> str:
        if self.step_in_epoch:
            return f"step {self.step_in_epoch:,} of epoch {self.epoch + 1}"
        return f"the end of epoch {self.epoch}" if self.history else "the start of this fit"


@dataclass(frozen=True)
class Destination:
    """Where the callback at `index` writes: `folder`, and below it the pattern `rest`."""

    index: int
    attribute: str
    folder: str
    rest: str
    node: str | None  # the driver's, for a local path
    content: bytes | None = None


@dataclass(frozen=True, kw_only=True)
class Fit:
    train: Feed
    validation: Feed | None
    options: FitOptions
    callbacks: SerializedCode
    destinations: list[Destination]
    first_pass: int
    start: TrainingPosition
    commit_seconds: float


@dataclass(frozen=True, kw_only=True)
class Evaluate:
    data: Feed
    steps: int | None
    callbacks: SerializedCode
    destinations: list[Destination]


@dataclass(frozen=True, kw_only=True)
class Predict:
    data: Feed


@dataclass(frozen=True, kw_only=True)
class Adapt:
    data: Feed | StreamFeed
    targets: list[int]  # numbers among the model's adaptable layers
    max_rows: int | None
    max_terms: int  # that a worker holds in memory


@dataclass(frozen=True, kw_only=True)
class AdaptResult:
    """One worker's answer to `Adapt`, by the number of each layer that could be watched."""

    summaries: dict[int, Any] = field(default_factory=dict)
    index_limits: dict[int, IndexLimit | None] = field(default_factory=dict)
    waiting: list[int] = field(default_factory=list)  # behind those, for the next pass
    rows: int = 0


Task = Fit | Evaluate | Predict | Adapt


@dataclass(frozen=True, kw_only=True)
class WarmUpTrace:
    """Lets idle workers build the model and trace its step while the driver reads the data."""

    model_id: str
    version: str
    snapshot: Any
    feed: Feed  # of the expected shapes, without rows
    training: bool
    class_weight: dict[int, float] | None


@dataclass(frozen=True, kw_only=True)
class Command:
    task: Task
    model_id: str
    version: str
    next_version: str  # what the model is called once the task has succeeded
    snapshot: Any  # an object reference, which a worker that has this version never reads
    folder: str


@dataclass(frozen=True)
class Joined:
    attempt: str  # changes each time Ray Train restarts the group
    rank: int
    actor: Any
    node: str
    has_gpu: bool


@dataclass(frozen=True)
class StartFailed:
    reason: str


@dataclass(frozen=True)
class Started:
    steps: int | None


@dataclass(frozen=True, kw_only=True)
class Progress:
    epoch: int | None  # `None` outside `fit`
    step: int
    steps: int | None
    rows: int
    seconds: float
    waited: float = 0.0  # seconds of those, for data
    committing: float = 0.0  # seconds, inside the epoch and after it
    logs: Logs
    first_step: int = 0  # where `rows` and `seconds` count from
    finished: bool = False


@dataclass(frozen=True, kw_only=True)
class Commit:
    """A good state of the model, which the driver keeps from now on."""

    state: ModelState
    inputs: TensorSpecs
    position: TrainingPosition | None


@dataclass(frozen=True)
class WroteFile:
    location: str
    content: bytes


@dataclass(frozen=True)
class Printed:
    text: str


@dataclass(frozen=True)
class Warned:
    message: str


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A worker's last word on a command. It has no result and no error if it was called off."""

    rank: int
    succeeded: bool = False
    result: Any = None
    error: OrcalikeError | None = None
    caused_by_peer: bool = False
    out_of_memory: bool = False
    broke_collectives: bool = False
