"""Runs a call on a worker group, and goes on when workers or data are lost."""

import contextlib
import itertools
from typing import Any

from orcalike.cluster.failures import cluster_failure
from orcalike.data.batches.kept_tables import kept_tables
from orcalike.driver.calls.call import Call
from orcalike.driver.sigterm import Sigterm
from orcalike.errors import DataLost
from orcalike.protocol.commands import Paused, Task
from orcalike.reporting.progress import tell_user
from orcalike.runtime.base import Dispatch, WorkerLost, WorkersInDoubt
from orcalike.utils.checks import counted
from orcalike.utils.phases import logger, phase

_KEPT = "The estimator keeps its last good state."


class RecoveryLoop:
    """Tries a call until it has finished. Whatever happens, the store keeps the last good state."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._workers = call.workers
        self._sigterm = Sigterm()
        self._failures = 0
        self._has_restarted_all = False
        self._nodes_with_data: set[str] = set()
        self._has_lost_worker = False  # since the data was read
        self._out_of_memory_after: set[str] = set()

    def run(self) -> None:
        """A failure, a pause or a change of the nodes leads to another attempt."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._workers.runtime.end_call)
            for attempt in itertools.count():
                try:
                    if self._attempt(is_recovering=attempt > 0):
                        return
                except (WorkerLost, DataLost) as lost:
                    self._recover(lost)
                except WorkersInDoubt as doubt:
                    self._note_restart(doubt)
                finally:
                    self._heed_sigterm()

    def _attempt(self, *, is_recovering: bool) -> bool:
        """Returns whether the call has finished."""
        call = self._call
        logger.info("%s is choosing its workers", type(call).__name__)
        # This comes first, because a group that no longer fits would hold the CPUs for reading.
        call.lease = self._workers.lease(is_recovering=is_recovering)
        call.blocks = self._workers.runtime.blocks()
        call.inputs.most_workers = call.inputs.most_workers or self._workers.most
        if not call.inputs.feeds:
            self._nodes_with_data = call.blocks.nodes()
            self._has_lost_worker = False
        with phase("preparing the data"):
            call.prepare_data()
        with call.lease.reserved() as nodes, contextlib.closing(call.display):
            if nodes is None:
                return False
            call.nodes = nodes
            if self._workers.count != len(nodes):
                self._workers.count = len(nodes)
                where = f", from {call.place}" if call.position else ""
                tell_user(f"Going on with {counted(len(nodes), 'worker')}{where}")
            task = call.task()
            while task is not None:
                results = self._execute(task)
                call.store.shipped_id = call.store.model_id
                if isinstance(results[0], Paused):
                    return False
                task = call.finish(results)
        return True

    def _execute(self, task: Task) -> list[Any]:
        """Returns each worker's result."""
        call = self._call
        wants_pause = self._sigterm.wants_pause if call.can_pause else None
        dispatch = Dispatch(call.command(task), call.store.state, call.on_event, wants_pause)
        with self._sigterm.deferred() if call.can_pause else contextlib.nullcontext():
            return call.lease.run(dispatch)
        return [Paused()]  # without a commit, since there was no time for one

    def _heed_sigterm(self) -> None:
        if self._sigterm.came_at is not None:
            self._call.make_durable()
            tell_user(f"Got SIGTERM; the estimator keeps its state from {self._call.committed}")
            self._sigterm.deliver()

    def _note_restart(self, doubt: WorkersInDoubt) -> None:
        if self._has_restarted_all:
            raise doubt.error from None
        self._has_restarted_all = True
        headline = str(doubt.error).partition("\n")[0]
        tell_user(f"Restarting all workers, in case a change of the group caused this: {headline}")

    def _recover(self, lost: WorkerLost | DataLost) -> None:
        nodes = self._workers.runtime.blocks().nodes()
        # A node that takes both a worker and rows along is one failure.
        went_with_node = isinstance(lost, DataLost) and not self._nodes_with_data <= nodes
        self._failures += not (went_with_node and self._has_lost_worker)
        self._has_lost_worker = isinstance(lost, WorkerLost)
        call = self._call
        limit = self._workers.max_failures
        place = call.committed
        if isinstance(lost, DataLost):
            call.inputs.close()
            kept_tables(self._workers.runtime.blocks()).clear()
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
