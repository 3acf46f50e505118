"""The recent state that each worker holds, so that a failure repeats about a second of training.

Unlike a commit, a snapshot neither checks nor averages anything. A fit that goes on from it
therefore has the same weights, bit for bit, as one that was left alone.
"""

import copy
from dataclasses import dataclass, replace

from orcalike.collectives.communicator import Communicator
from orcalike.state.model_state import ModelState
from orcalike.state.position import Logs, TrainingPosition
from orcalike.state.transport import gathered, is_large

MAX_BYTES = 256 * 2**20  # of variables; a second copy of more would crowd a worker's memory


@dataclass(frozen=True)
class Snapshot:
    """A fit between two steps, from which it can go on exactly. Every worker holds the same.

    Attributes:
        fit: The id of its task.
        state: The variables, under the version of the last commit. Of an embedding table it has
            only the rows that have changed since.
        position: `None` for that of the last commit.
        logs: Those of the last step, which may turn out to be the epoch's last.
    """

    fit: str
    state: ModelState
    position: TrainingPosition | None = None
    logs: Logs | None = None

    @property
    def for_driver(self) -> "Snapshot | None":
        """The driver keeps a small one, in case all workers die."""
        return None if is_large(self.state.nbytes) else self


def is_worth_taking(common_bytes: int, sharded_bytes: int, workers: int) -> bool:
    """A single worker's is of use only if the driver gets it. Each of several gets all shards."""
    nbytes = common_bytes + sharded_bytes
    if workers == 1:
        return not is_large(nbytes)
    return nbytes < MAX_BYTES and not is_large(sharded_bytes)


class Snapshots:
    """One worker's latest snapshot, which outlives its models and its connection."""

    def __init__(self) -> None:
        self._held: Snapshot | None = None

    def take(self, own: Snapshot, group: Communicator) -> Snapshot:
        """A collective. Rank 0's callbacks are those that count."""
        at = own.position and group.broadcast(own.position, "take a snapshot")
        # Copied now, while the clock runs that decides how often snapshots are affordable.
        state = copy.deepcopy(gathered(own.state, group))
        self._held = replace(own, state=state, position=at)
        return self._held

    def keep(self, committed: Snapshot) -> None:
        """For a commit, which a peer can pass on more quickly than the driver."""
        self._held = copy.deepcopy(committed)

    def clear(self) -> None:
        self._held = None

    def agree_on_newest(
        self, fit: str, version: str, offered: Snapshot | None, group: Communicator
    ) -> Snapshot | None:
        """A collective. A worker that lacks the newest snapshot gets it from one that has it."""
        own = [self._held, offered] if group.rank == 0 else [self._held]
        # Only one of this fit counts, and only from after the commit that the driver has.
        usable = [one for one in own if one and (one.fit, one.state.version) == (fit, version)]
        held = max(usable, key=_recency, default=None)
        (oldest, _), (newest, sender) = group.min_max(
            [_recency(held), _recency(held) * group.size + group.rank], "find the newest snapshot"
        )
        if oldest != newest:
            held = group.broadcast(held, "pass the snapshot on", int(sender) % group.size)
        self._held = held
        return held


def _recency(snapshot: Snapshot | None) -> int:
    """All snapshots that follow one commit are from the same epoch."""
    if snapshot is None:
        return 0
    return 1 + (snapshot.position.step_in_epoch if snapshot.position else 0)
