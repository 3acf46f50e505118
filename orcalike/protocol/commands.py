"""What the driver asks of the workers."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from orcalike.data.batches.creators.readings import Reading
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.stream_feed import StreamFeed
from orcalike.model.class_weight import ClassWeight
from orcalike.model.classes import Classes
from orcalike.model.preprocessing.probing import IndexLimit
from orcalike.model.preprocessing.statistics import Moments, Quantiles
from orcalike.model.running.answers import Answers
from orcalike.model.statistics import BatchNorm
from orcalike.shipping.aliases import Named
from orcalike.shipping.serialization import SerializedCode
from orcalike.state.position import TrainingPosition
from orcalike.state.snapshots import Snapshot
from orcalike.state.transport import Transport
from orcalike.utils.checks import check_int, check_optional_int
from orcalike.utils.lazy_tf import Callback
from orcalike.utils.references import Ref

# The counts of one layer's terms, as tables in the block store, by the hash of the term.
TermBuckets = dict[int, list[Ref]]
CheckMode = Literal["raise", "warn", "off"]


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `fit` that the workers need, checked."""

    epochs: int
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_freq: int | list[int] = 1
    class_weight: ClassWeight | None = None
    commit_seconds: float = 60

    def __post_init__(self) -> None:
        check_int("epochs", self.epochs, minimum=0)
        check_int("initial_epoch", self.initial_epoch, minimum=0)
        check_optional_int("steps_per_epoch", self.steps_per_epoch)
        check_optional_int("validation_steps", self.validation_steps)
        frequency = self.validation_freq
        for value in frequency if isinstance(frequency, list | tuple) else [frequency]:
            check_int("validation_freq", value)

    def ends_at(self, at: "TrainingPosition") -> bool:
        return at.epoch >= self.epochs or at.stopped

    def validates_after(self, epoch: int) -> bool:
        if isinstance(self.validation_freq, list | tuple):
            return epoch + 1 in self.validation_freq
        return (epoch + 1) % self.validation_freq == 0


@dataclass(frozen=True)
class Destination:
    """Where the callback at `index` writes: a directory, and below it the pattern `rest`."""

    index: int
    attribute: str
    directory: str
    rest: str
    content: bytes | None = None


@dataclass(frozen=True)
class CallbackSetup:
    """The callbacks with the objects that they share with the model, and where they write."""

    code: SerializedCode[tuple[list[Callback], Named]]
    destinations: list[Destination]
    mlflow_run: Callable[[bool], contextlib.AbstractContextManager[None]] | None
    notes: dict[str, Any] | None = None  # for the `.keras` files that they save


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The task of training from `start` to the last epoch."""

    train: Feed
    validation: Feed | None
    options: FitOptions
    callbacks: CallbackSetup
    first_pass: int
    start: TrainingPosition
    id: str = ""  # of the steps, which is the same whenever a failure makes them run again
    snapshot: Snapshot | None = None  # the driver's, in case no worker has one


@dataclass(frozen=True)
class Reread:
    """The task of comparing data creators with what a fit has read of them, by their arguments."""

    feeds: dict[str, Feed]
    readings: dict[str, Reading]


@dataclass(frozen=True)
class Evaluate:
    """The task of scoring the data once, as a whole or in slices that end before these steps."""

    data: Feed
    steps: int | None
    callbacks: CallbackSetup
    slice_ends: list[int] | None = None


@dataclass(frozen=True)
class Predict:
    """The task of predicting a data creator's batches."""

    data: Feed


@dataclass(frozen=True)
class CountScores:
    """The task of counting a precision-recall curve for each class that has a threshold."""

    data: Feed
    classes: dict[str, Classes]  # by the output


@dataclass(frozen=True, kw_only=True)
class Adapt:
    """The task of summarizing what some preprocessing layers get as input."""

    data: Feed | StreamFeed
    targets: list[int]  # numbers among the model's adaptable layers
    max_rows: int | None
    max_terms: int  # that a worker holds in memory


@dataclass(frozen=True, kw_only=True)
class AdaptResult:
    """One worker's answer to `Adapt`, by the number of each layer that could be watched."""

    summaries: dict[int, Moments | Quantiles] = field(default_factory=dict)
    terms: dict[int, TermBuckets] = field(default_factory=dict)
    index_limits: dict[int, IndexLimit | None] = field(default_factory=dict)
    waiting: list[int] = field(default_factory=list)  # layers behind those, for the next pass
    rows: int = 0


@dataclass(frozen=True)
class MergeTerms:
    """The task of adding up all workers' counts of terms, by the number of each layer."""

    terms: dict[int, TermBuckets]
    only_new: bool  # whether to leave out the terms that a layer knows


@dataclass(frozen=True)
class BestTerms:
    """One worker's answer to `MergeTerms`, for one layer."""

    tables: list[pa.Table]  # one with the most frequent terms, or none
    values: int  # that it has counted
    unknown: int  # of those, with `only_new`


@dataclass(frozen=True, kw_only=True)
class WarmUpTrace:
    """The task of building the model and tracing its step while the driver reads the data."""

    feed: Feed  # of the expected shapes, without rows
    training: bool
    class_weight: ClassWeight | None


Task = Fit | Reread | Evaluate | Predict | CountScores | Adapt | MergeTerms | WarmUpTrace


@dataclass(frozen=True, kw_only=True)
class Command:
    """A task and its model. A worker that holds this version of the model does not fetch it."""

    id: str
    task: Task
    model_id: str
    version: str
    model: Ref  # the serialized factory, and what the transport sends of the state
    transport: Transport
    answers: Answers | None = None  # of the driver's own copy, in this version
    collective_timeout: float
    check: CheckMode = "raise"
    batch_norm: BatchNorm = "global"
    profile_from: float | None = None  # where its timeline begins, in seconds, if one is wanted


@dataclass(frozen=True)
class Paused:
    """The result of a fit that has committed and ended early, as the driver wished."""
