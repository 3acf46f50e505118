"""A worker, which runs one command after another, wherever its runtime has put it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import cachetools

from orcalike.cluster.worker_context import acting_as
from orcalike.collectives.communicator import Communicator
from orcalike.data.batches.steps import FailedSteps
from orcalike.data.blocks import fetch
from orcalike.model.building.settings import settings_of, using_settings
from orcalike.protocol import commands
from orcalike.protocol.commands import Command, Fit, WarmUpTrace
from orcalike.protocol.events import DriverLink
from orcalike.state.snapshots import Snapshot, Snapshots
from orcalike.utils.lazy_tf import tf
from orcalike.utils.phases import phase
from orcalike.worker import timing
from orcalike.worker.loops import adapt_loop, eval_loop, score_counting
from orcalike.worker.loops.fit_loop import FitLoop
from orcalike.worker.loops.step_loop import noting_steps
from orcalike.worker.replica import Replica, Verdicts


class Worker:
    """Serves any estimator's commands, and keeps the latest few models built and traced."""

    def __init__(self, *, has_gpu: bool, models_kept: int = 3) -> None:
        self._has_gpu = has_gpu
        self._replicas: cachetools.LRUCache[str, Replica] = cachetools.LRUCache(models_kept)
        # These hold nothing of TensorFlow's, so they outlive a new connection.
        self._verdicts: cachetools.LRUCache[str, Verdicts] = cachetools.LRUCache(models_kept)
        self._snapshots = Snapshots()

    def drop_replicas(self) -> None:
        self._replicas.clear()

    def drop_altered_replicas(self) -> None:
        """A survivor must trace the same step as a new worker."""
        for model_id, replica in list(self._replicas.items()):
            if replica.has_other_trainable_layers():
                del self._replicas[model_id]

    def run(self, command: Command, group: Communicator, driver: DriverLink) -> Any:
        group.timeout = command.collective_timeout
        task = command.task
        snapshot = None
        with self._as_member_of(group), contextlib.ExitStack() as stack:
            if command.profile_from is not None:
                stack.enter_context(timing.profiling(group, driver, command.profile_from))
            if isinstance(task, Fit):
                newest = self._snapshots.agree_on_newest
                snapshot = newest(task.id, command.version, task.snapshot, group)
                task = dataclasses.replace(task, snapshot=snapshot)
            replica = self._take_replica(command, group, driver, snapshot)
            replica.check = command.check
            self._replicas[command.model_id] = replica
            command.transport.release(group, driver)
            with replica.running(command.id), using_settings(settings_of(replica.model)):
                result = self._run_task(task, replica, driver)
                group.barrier("finish the command")
        return result

    def trace_ahead(self, command: Command, task: WarmUpTrace, group: Communicator) -> None:
        with self._as_member_of(group):
            replica = self._take_replica(command, group, None, None)
            with using_settings(settings_of(replica.model)):
                reader = replica.open(task.feed)
                replica.signature_for(reader)
                replica.step_function(reader, task.training, task.class_weight)
        self._replicas[command.model_id] = replica  # not after a failure: it may be half built

    @contextlib.contextmanager
    def _as_member_of(self, group: Communicator) -> Iterator[None]:
        # If another worker lacks a GPU, this one must not use its own, or weights would drift.
        device = "/CPU:0" if self._has_gpu and "CPU" in group.device else None
        with acting_as(group.rank, group.size), tf.device(device):
            yield

    def _take_replica(
        self,
        command: Command,
        group: Communicator,
        driver: DriverLink | None,
        snapshot: Snapshot | None,
    ) -> Replica:
        """Without a driver to ask, it may leave the model with whatever variables it has."""
        replica = self._replicas.pop(command.model_id, None)
        if replica and replica.version == command.version and not snapshot:
            return replica
        with phase("building the model"):
            factory, state = fetch(command.model, "the model")
            if driver is not None and (snapshot is None or snapshot.state.continued):
                state = command.transport.completed(state, driver, group.rank)
            if snapshot is not None:
                state = state.with_variables(snapshot.state)
            if replica is None or not replica.catch_up(state):
                replica = None  # so that two models are never in memory together
                verdicts = self._verdicts.setdefault(command.model_id, {})
                replica = Replica(factory.load(), state, group, verdicts, command.batch_norm)
            if snapshot is not None:  # whose rows the driver lacks
                replica.rewrite_all(apart_from=snapshot.state.frozen)
            is_comparable = replica.version == command.version and not snapshot
            if command.answers and is_comparable and not replica.is_like_the_drivers:
                command.answers.check_rebuilt(replica.model)
                replica.is_like_the_drivers = True
        return replica

    def _run_task(self, task: commands.Task, replica: Replica, driver: DriverLink) -> Any:
        match task:
            case commands.Fit():
                return FitLoop(task, replica, driver, self._snapshots).run()
            case commands.Reread():
                return eval_loop.reread(task, replica, driver)
            case commands.Evaluate():
                return eval_loop.evaluate(task, replica, driver)
            case commands.Predict():
                return eval_loop.predict(task, replica, driver)
            case commands.CountScores():
                return score_counting.count_scores(task, replica, driver)
            case commands.Adapt():
                with noting_steps(FailedSteps("data")):
                    return adapt_loop.summarize(task, replica, driver)
            case commands.MergeTerms():
                return adapt_loop.merge_terms(task, replica)
