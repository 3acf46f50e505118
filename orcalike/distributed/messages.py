"""What the driver asks of the workers, and what they report."""

import contextlib
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from orcalike.cluster.serialization import SerializedCode
from orcalike.cluster.sharing import Named
from orcalike.data.batches.readings import Reading
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.stream_feed import StreamFeed
from orcalike.distributed.fit_plan import CheckMode, FitOptions, Logs, TimeSplit, TrainingPosition
from orcalike.errors import OrcalikeError
from orcalike.model.answers import Answers
from orcalike.model.factory import ModelFactory
from orcalike.model.lazy_tf import Callback
from orcalike.model.probing import IndexLimit
from orcalike.model.state import ModelState
from orcalike.model.statistics import Moments, Quantiles
from orcalike.utils.timeline import TraceEvent

# The counts of one layer's terms, as tables in Ray's object store, by the hash of the term.
TermBuckets = dict[int, list[ray.ObjectRef]]


def plain_value(value: Any) -> float | np.ndarray | str:
    """Returns a logged tensor or number as a float, or as an array if it has several values."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return str(value)
    return float(array) if array.ndim == 0 else array


@dataclass(frozen=True)
class Destination:
    """Where the callback at `index` writes: a directory, and below it the pattern `rest`."""

    index: int
    attribute: str
    directory: str
    rest: str
    node: str | None  # the driver's, for a local path
    content: bytes | None = None


@dataclass(frozen=True)
class CallbackSetup:
    """The callbacks with the objects that they share with the model, and where they write."""

    code: SerializedCode[tuple[list[Callback], Named]]
    destinations: list[Destination]
    mlflow_run: Callable[[], contextlib.AbstractContextManager[None]] | None  # joins the driver's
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
    id: str = ""  # of the steps, which is the same whenever a loss makes them run again
    snapshot: "Snapshot | None" = None  # the driver's, in case no worker has one


@dataclass(frozen=True)
class Reread:
    """The task of comparing data creators with what a fit has read of them, by their arguments."""

    feeds: dict[str, Feed]
    readings: dict[str, Reading]


@dataclass(frozen=True)
class Evaluate:
    """The task of scoring the data once."""

    data: Feed
    steps: int | None
    callbacks: CallbackSetup


@dataclass(frozen=True)
class Predict:
    """The task of predicting a data creator's batches."""

    data: Feed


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
    class_weight: dict[int, float] | None


Task = Fit | Reread | Evaluate | Predict | Adapt | MergeTerms | WarmUpTrace


@dataclass(frozen=True, kw_only=True)
class Command:
    """A task and its model. A worker that holds this version of the model does not fetch it.

    A large state is fetched without its variables, which a worker must ask for if it needs them.
    """

    id: str
    task: Task
    model_id: str
    version: str
    fetch_model: Callable[[], tuple[SerializedCode[ModelFactory], ModelState]]
    is_large: bool = False
    answers: Answers | None = None  # of the driver's own copy, in this version
    working_directory: str
    collective_timeout: float
    check: CheckMode = "warn"
    profile_from: float | None = None  # where its timeline begins, in seconds, if one is wanted


class Wish(enum.Enum):
    """What the driver wants of a command that is running."""

    GO_ON = enum.auto()
    PAUSE = enum.auto()  # a fit commits where it is, and ends
    CANCEL = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Joined:
    """A worker's process is up, and can take a seat in the group."""

    id: str
    slot: tuple[str, int]  # the Ray Train run and its place in that, which a replacement inherits
    actor: "ray.actor.ActorHandle"
    node_id: str
    node: str
    has_gpu: bool


@dataclass(frozen=True)
class StartFailed:
    """A worker could not load TensorFlow."""

    reason: str


@dataclass(frozen=True)
class RunEnded:
    """A Ray Train run has failed, and will start no more workers."""

    reason: str
    was_killed: bool  # its controller, so that another run may succeed


@dataclass(frozen=True)
class Started:
    """A fit has opened its data, and knows the steps of an epoch if they can be known."""

    steps: int | None


@dataclass(kw_only=True)
class Progress:
    """How far an epoch or an evaluation has come."""

    epoch: int | None  # `None` outside `fit`
    step: int = 0
    steps: int | None
    rows: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # seconds of those, for data
    committing: float = 0.0  # seconds, inside the epoch and after it
    logs: Logs
    first_step: int = 0  # where `rows` and `seconds` count from
    finished: bool = False
    split: TimeSplit | None = None  # of a finished epoch


@dataclass(frozen=True)
class Commit:
    """A good state of the model's variables, which the driver keeps from now on."""

    state: ModelState | None  # `None` if they are those of the commit before
    position: TrainingPosition | None


@dataclass(frozen=True)
class CommitPart:
    """One worker's share of a large commit's arrays: lists of offsets with their bytes."""

    chunks: list[ray.ObjectRef]


@dataclass(frozen=True)
class CommitOutline:
    """A large commit, pickled without its arrays. It follows all of its parts."""

    pickled: bytes
    sizes: list[int]  # of the arrays


@dataclass(frozen=True)
class VariablesWanted:
    """A worker lacks the variables of a large state."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A fit between two steps, from which it can go on exactly. Every worker holds the same.

    Attributes:
        fit: The id of its task.
        position: `None` for that of the last commit.
        state: The variables, under the version of the last commit.
        logs: Those of the last step, which may turn out to be the epoch's last.
        statistics: What each rank has filled from its own rows, and the number of those rows.
    """

    fit: str
    position: TrainingPosition | None
    state: ModelState
    logs: Logs | None = None
    statistics: list[tuple[list[np.ndarray], int]] = field(default_factory=list)


@dataclass(frozen=True)
class TookSnapshot:
    """The workers hold a snapshot. A small one comes along, for the loss of all of them."""

    place: str
    snapshot: Snapshot | None


@dataclass(frozen=True)
class Paused:
    """The result of a fit that has committed and ended early, as the driver wished."""


@dataclass(frozen=True)
class WroteFile:
    """A callback's file, which the driver writes to where the user meant it."""

    location: str
    content: bytes


@dataclass(frozen=True)
class Output:
    """What user code has printed on rank 0, or warned of."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Traced:
    """One worker's timeline of a command."""

    events: list[TraceEvent]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A worker's last word on a command. A cancelled command has no result and no error."""

    rank: int
    succeeded: bool = False
    result: Any = None
    error: OrcalikeError | None = None
    out_of_memory: bool = False
    broke_collectives: bool = False
    has_renewed_runtime: bool = False  # see `tf_runtime`


GroupEvent = Joined | StartFailed | RunEnded
StateEvent = Commit | CommitPart | CommitOutline | VariablesWanted | TookSnapshot
Event = GroupEvent | StateEvent | Started | Progress | WroteFile | Output | Traced | Outcome
