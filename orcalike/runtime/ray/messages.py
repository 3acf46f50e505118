"""What passes through the coordinator besides the events of a command."""

from dataclasses import dataclass
from typing import Any

import ray

from orcalike.errors import OrcalikeError
from orcalike.protocol.events import Event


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


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A worker's last word on a command. A cancelled command has no result and no error."""

    rank: int
    succeeded: bool = False
    result: Any = None
    error: OrcalikeError | None = None
    out_of_memory: bool = False
    broke_collectives: bool = False
    has_renewed_runtime: bool = False  # TensorFlow's


@dataclass(frozen=True)
class ArraysWanted:
    """A worker lacks the arrays of the command's state."""


Message = Event | Joined | StartFailed | RunEnded | ArraysWanted | Outcome
