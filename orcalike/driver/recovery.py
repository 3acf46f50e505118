"""Runs a call on a worker group, and goes on when workers or data are lost."""

import contextlib
import enum
from typing import Any

from orcalike.cluster.failures import cluster_failure
from orcalike.cluster.ray_session import live_node_ids
from orcalike.data.batches.kept_tables import kept_tables
from orcalike.distributed.messages import Outcome, Paused, Task
from orcalike.driver.call import Call
from orcalike.driver.execution import Execution, RuntimeInDoubt
from orcalike.driver.members import WorkerLost
from orcalike.driver.notices import Notices
from orcalike.errors import DataLost
from orcalike.reporting.progress import tell_user
from orcalike.utils.checks import counted
from orcalike.utils.phases import logger, phase

_KEPT = "The estimator keeps its last good state."


class State(enum.Enum):
    """Where a call stands. A loss, a pause or a change of the nodes leads back to the first."""

    ACQUIRING_WORKERS = "choosing a worker group for the nodes that are up"
    PREPARING_DATA = "preparing the data"
    RUNNING = "running on the workers"
    FINISHED = "finished"


class RecoveryLoop:
    """Takes one call through its states. Whatever happens, the store keeps the last good state."""

    def __init__(self, call: Call) -> None:
        self._call, self._workers, self._scaling = call, call.workers, call.workers.scaling
        self._notices = Notices(call.workers)
        self._failures, self._is_recovering, self._has_restarted_all = 0, False, False
        self._nodes_with_data: set[str] = set()
        self._has_lost_worker = False  # since the data was read
        self._out_of_memory_after: set[str] = set()

    def run(self) -> None:
        steps = {
            State.ACQUIRING_WORKERS: self._acquire_workers,
            State.PREPARING_DATA: self._prepare_data,
            State.RUNNING: self._run_tasks,
        }
        state = State.ACQUIRING_WORKERS
        try:
            while state is not State.FINISHED:
                logger.info("%s is %s", type(self._call).__name__, state.value)
                try:
                    state = steps[state]()
                except (WorkerLost, DataLost) as lost:
                    state = self._recover(lost)
                except RuntimeInDoubt as doubt:
                    state = self._restart_all(doubt)
                finally:
                    self._heed_sigterm()
        finally:
            self._scaling.withdraw()

    def _acquire_workers(self) -> State:
        """This comes first, because a group that no longer fits would hold the CPUs for reading."""
        self._group, self._need = self._workers.acquire(is_recovering=self._is_recovering)
        self._is_recovering = True
        return State.PREPARING_DATA

    def _prepare_data(self) -> State:
        if not self._call.inputs.feeds:
            self._nodes_with_data, self._has_lost_worker = set(self._need.room), False
        with phase(State.PREPARING_DATA.value):
            self._call.prepare_data(self._group)
        return State.RUNNING

    def _run_tasks(self) -> State:
        call, group = self._call, self._group
        with group.reserved(), contextlib.closing(call.display):
            with phase("waiting for the workers to start"):
                if not group.await_workers(self._need, self._nodes_are_unchanged):
                    return State.ACQUIRING_WORKERS
            if self._workers.count != group.size:
                self._workers.count = group.size
                where = f", from {call.place}" if call.position else ""
                tell_user(f"Going on with {counted(group.size, 'worker')}{where}")
            task: Task | None = call.task()
            while task is not None:
                results = self._execute(task)
                call.store.shipped_id = call.store.model_id
                if isinstance(results[0], Paused):
                    return State.ACQUIRING_WORKERS
                task = call.finish(results)
        return State.FINISHED

    def _execute(self, task: Task) -> list[Any]:
        """Returns each worker's result."""
        call, group, notices = self._call, self._group, self._notices
        results: list[Any] = [None] * group.size
        events = Execution(group, call.command(task), call.store.state).events(
            lambda: call.can_pause and notices.want_pause(group)
        )
        deferring = notices.deferring_sigterm() if call.can_pause else contextlib.nullcontext()
        with deferring, contextlib.closing(events):
            for event in events:
                call.on_event(event)
                if isinstance(event, Outcome):
                    results[event.rank] = event.result
            return results
        return [Paused()]  # without a commit, since there was no time for one

    def _nodes_are_unchanged(self) -> bool:
        """A worker's connection breaks at once, but Ray needs seconds to give its node up."""
        return live_node_ids() == self._need.room.keys()

    def _heed_sigterm(self) -> None:
        if self._notices.has_sigterm:
            self._call.make_durable()
            tell_user(f"Got SIGTERM; the estimator keeps its state from {self._call.committed}")
            self._notices.deliver_sigterm()

    def _restart_all(self, doubt: RuntimeInDoubt) -> State:
        if self._has_restarted_all:
            raise doubt.error from None
        self._has_restarted_all = True
        self._group.close()
        headline = str(doubt.error).partition("\n")[0]
        tell_user(f"Restarting all workers, in case a change of the group caused this: {headline}")
        return State.ACQUIRING_WORKERS

    def _recover(self, lost: WorkerLost | DataLost) -> State:
        # A node that takes both a worker and rows along is one failure.
        went_with_node = isinstance(lost, DataLost) and not self._nodes_with_data <= live_node_ids()
        self._failures += not (went_with_node and self._has_lost_worker)
        self._has_lost_worker = isinstance(lost, WorkerLost)
        call, limit = self._call, self._workers.max_failures
        place = call.committed
        if isinstance(lost, DataLost):
            self._call.inputs.close()
            kept_tables(self._group.context).clear()
        elif lost.out_of_memory:
            is_repeated = place in self._out_of_memory_after  # the same steps need the same memory
            if is_repeated or self._failures > limit:
                raise cluster_failure(
                    f"Lost {lost}{', for the second time' * is_repeated}, after {place}. Lower "
                    "`batch_size`, or raise `memory_per_worker` so that fewer workers share a "
                    f"node. {_KEPT}"
                ) from None
            self._out_of_memory_after.add(place)
        if self._failures > limit:
            raise cluster_failure(
                f"Lost {lost}. That makes {counted(self._failures, 'failure')}, more than "
                f"max_failures={limit}. {_KEPT}"
            ) from None
        action = f"resuming from {call.place}" if call.position else "retrying"
        tell_user(f"Lost {lost}; {action} (failure {self._failures} of {limit})")
        return State.ACQUIRING_WORKERS
