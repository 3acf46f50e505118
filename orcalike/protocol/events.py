"""What a worker reports while it runs a command, and its link to the driver."""

import abc
import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.state.position import Logs
from orcalike.state.snapshots import Snapshot
from orcalike.state.transport import Commit, CommitPart, Link
from orcalike.utils.timeline import TraceEvent


def plain_value(value: Any) -> float | np.ndarray | str:
    """Returns a logged tensor or number as a float, or as an array if it has several values."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return str(value)
    return float(array) if array.ndim == 0 else array


class Wish(enum.Enum):
    """What the driver wants of a command that is running."""

    GO_ON = enum.auto()
    PAUSE = enum.auto()  # a fit commits where it is, and ends
    CANCEL = enum.auto()


@dataclass(frozen=True, kw_only=True)
class TimeSplit:
    """Where the seconds of one epoch went, on average over the workers. Validation is left out.

    Attributes:
        computing: In the model's steps and in callbacks.
        communicating: In exchanging gradients and metrics.
        waiting_for_data: In waiting for the worker's own rows.
        waiting_for_slowest: In waiting for other workers to come to an exchange.
        reading_ahead: The CPU time of the thread that makes a table's batches. It overlaps with
            the others, and slows them on a worker that has one core.
        slowest_rank: The worker for which the others waited most.
        slowest_node: The address of that worker's node.
    """

    computing: float
    communicating: float
    waiting_for_data: float
    waiting_for_slowest: float
    reading_ahead: float
    slowest_rank: int
    slowest_node: str = ""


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
class TookSnapshot:
    """The workers hold a snapshot. A small one comes along, for the loss of all of them."""

    place: str
    snapshot: Snapshot | None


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


Event = Commit | CommitPart | TookSnapshot | Started | Progress | WroteFile | Output | Traced


class DriverLink(Link):
    """A worker's way to the driver, for one command. A method may raise `Cancelled`.

    Attributes:
        is_beside_driver: Whether they share a machine, and so its files.
    """

    is_beside_driver: bool

    @property
    @abc.abstractmethod
    def wish(self) -> Wish:
        """The driver's, as last heard."""

    def check_wanted(self) -> None:
        """Raises if the driver has cancelled the command. It may be called often."""
