"""The recent state that each worker holds, so that a loss repeats about a second of training.

Unlike a commit, a snapshot neither checks nor averages anything. A fit that goes on from it
therefore has the same weights, bit for bit, as one that was left alone.
"""

import copy
import dataclasses

import numpy as np

from orcalike.distributed import large_state
from orcalike.distributed.communicator import Communicator
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.fit_plan import Logs, TrainingPosition
from orcalike.distributed.messages import Fit, Snapshot, TookSnapshot
from orcalike.model import state
from orcalike.worker.replica import Replica

MAX_BYTES = 256 * 2**20  # of variables; a second copy of more would crowd a worker's memory


def is_worth_taking(replica: Replica) -> bool:
    """A single worker's snapshot is of use only if the driver gets it."""
    limit = MAX_BYTES if replica.communicator.size > 1 else large_state.LARGE_BYTES
    return state.variable_bytes(replica.model) < limit


class Snapshots:
    """One worker's latest snapshot, which outlives its models and its connection."""

    def __init__(self) -> None:
        self._held: Snapshot | None = None

    def take(
        self,
        fit: str,
        at: TrainingPosition,
        logs: Logs,
        replica: Replica,
        driver: CoordinatorClient,
    ) -> None:
        """A collective. `at` is inside an epoch, and rank 0's callbacks are those that count."""
        group, statistics = replica.communicator, []
        callbacks = copy.deepcopy(group.broadcast(at.callbacks, "take a snapshot"))
        at = dataclasses.replace(at, callbacks=callbacks)
        if variables := replica.sync.row_statistics():
            own = state.read(variables), replica.sync.rows
            statistics = group.gather_values(own, "share their statistics")
        self._held = held = Snapshot(
            fit=fit, position=at, logs=logs, state=_variables_of(replica), statistics=statistics
        )
        is_small = not large_state.is_large(held.state)
        driver.report(TookSnapshot(at.describe(), held if is_small else None))

    def note_commit(self, fit: str, replica: Replica) -> None:
        self.clear()
        if replica.communicator.size > 1:
            self._held = Snapshot(fit=fit, position=None, state=_variables_of(replica))

    def clear(self) -> None:
        self._held = None

    def agree_on_newest(self, task: Fit, version: str, group: Communicator) -> Snapshot | None:
        """A collective. A worker that lacks the newest snapshot gets it from one that has it."""
        own = [self._held, task.snapshot] if group.rank == 0 else [self._held]
        # Only one of this fit counts, and only from after the commit that the driver has.
        usable = [one for one in own if one and (one.fit, one.state.version) == (task.id, version)]
        held = max(usable, key=_recency, default=None)
        (oldest, _), (newest, sender) = group.min_max(
            [_recency(held), _recency(held) * group.size + group.rank], "find the newest snapshot"
        )
        if oldest != newest:
            held = group.broadcast(held, "pass the snapshot on", int(sender) % group.size)
        self._held = held
        return held


def restore_statistics(snapshot: Snapshot, replica: Replica) -> None:
    """Gives each rank its own, or with another number of workers the mean that all would reach."""
    group, variables = replica.communicator, replica.sync.row_statistics()
    if len(snapshot.statistics) == group.size:
        values, replica.sync.rows = snapshot.statistics[group.rank]
        state.assign(variables, values)
    elif snapshot.statistics:
        by_rank, rows = zip(*snapshot.statistics, strict=True)
        state.assign(variables, [_mean(values, rows) for values in zip(*by_rank, strict=True)])


def _mean(values: tuple[np.ndarray, ...], rows: tuple[int, ...]) -> np.ndarray:
    first = values[0]
    if first.dtype.kind not in "fV" or all(np.array_equal(first, other) for other in values):
        return first
    return np.asarray(np.average(np.array(values, np.float64), 0, rows)).astype(first.dtype)


def _variables_of(replica: Replica) -> state.ModelState:
    assert replica.version is not None
    variables = state.capture_variables(replica.model, replica.communicator.rank)
    return dataclasses.replace(variables, version=replica.version)


def _recency(snapshot: Snapshot | None) -> int:
    """All snapshots that follow one commit are from the same epoch."""
    if snapshot is None:
        return 0
    return 1 + (snapshot.position.step_in_epoch if snapshot.position else 0)
