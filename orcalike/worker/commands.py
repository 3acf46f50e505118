"""A worker's life: it runs one command after another until its group is closed."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from typing import Any

import cachetools
import ray

from orcalike.cluster.worker_context import acting_as
from orcalike.distributed import large_state, messages
from orcalike.distributed.communicator import Cancelled, Communicator
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Command, Fit, Outcome, Snapshot, WarmUpTrace
from orcalike.model.lazy_tf import tf
from orcalike.model.settings import settings_of, using_settings
from orcalike.utils.phases import logger, phase
from orcalike.worker import adapt_loop, eval_loop, relay, timing
from orcalike.worker.connection import Connection
from orcalike.worker.fit_loop import FitLoop
from orcalike.worker.replica import Replica, Verdicts
from orcalike.worker.rereading import reread
from orcalike.worker.snapshots import Snapshots

_MODELS_KEPT = 3


class Worker:
    """Serves any estimator's commands, and keeps the latest few models built and traced."""

    def __init__(self, coordinator: "ray.actor.ActorHandle", connection: Connection) -> None:
        self._coordinator, self._connection = coordinator, connection
        self._replicas: cachetools.LRUCache[str, Replica] = cachetools.LRUCache(_MODELS_KEPT)
        # These hold nothing of TensorFlow's, so they outlive a new connection.
        self._verdicts: cachetools.LRUCache[str, Verdicts] = cachetools.LRUCache(_MODELS_KEPT)
        self._snapshots, self._formation = Snapshots(), ""

    def serve(self, name: str) -> None:
        number = 0
        while True:
            number, offered = ray.get(self._coordinator.next_command.remote(name, number))
            if offered:  # popped, so that an idle worker holds no reference to the data
                self._take(offered.pop(), number)

    def _take(self, reference: ray.ObjectRef, number: int) -> None:
        seat, group = self._connection.seat, None
        driver = CoordinatorClient(self._coordinator, number, seat.rank)
        try:
            formation, command = ray.get(reference)
            if formation != seat.layout.formation:  # a warm-up trace that has come too late
                return
            group = self._connection.communicator_for(seat, self._replicas.clear)
            if formation != self._formation:
                self._formation = formation
                self._drop_altered_replicas()
            logger.info("Worker %d starts on %s", driver.rank, type(command.task).__name__)
            with self._as_member_of(group):
                if isinstance(command.task, WarmUpTrace):
                    with contextlib.suppress(Exception, SystemExit):  # the real task will report it
                        self._trace_ahead(command, command.task, group)
                    return
                result = self._run(command, group, driver)
            outcome = Outcome(rank=driver.rank, succeeded=True, result=result)
        except Cancelled:
            outcome = Outcome(rank=driver.rank)
        except BaseException as error:  # also `sys.exit()` in user code
            outcome = relay.outcome_of(error, driver.rank, is_broken=not group or group.broken)
        driver.post(outcome)  # first, since the others may be stuck where they cannot hear
        if group is not None:
            group.end_command(succeeded=outcome.succeeded)

    def _drop_altered_replicas(self) -> None:
        """A survivor must trace the same step as a new worker."""
        for model_id, replica in list(self._replicas.items()):
            if replica.has_other_trainable_layers():
                del self._replicas[model_id]

    @contextlib.contextmanager
    def _as_member_of(self, group: Communicator) -> Iterator[None]:
        threading.current_thread().name = f"Worker {group.rank} on {group.node}"
        # If another worker lacks a GPU, this one must not use its own, or weights would drift.
        device = "/CPU:0" if self._connection.has_gpu and "CPU" in group.device else None
        with acting_as(group.rank, group.size), tf.device(device):
            yield

    def _run(self, command: Command, group: Communicator, driver: CoordinatorClient) -> Any:
        group.timeout, task, snapshot = command.collective_timeout, command.task, None
        with contextlib.suppress(OSError):  # relative paths mean what they do on the driver
            os.chdir(command.working_directory)
        with relay.relaying_output(driver), contextlib.ExitStack() as stack:
            if (elapsed := command.profile_from) is not None:
                stack.enter_context(timing.profiling(group, driver, elapsed))
            if isinstance(task, Fit):
                snapshot = self._snapshots.agree_on_newest(task, command.version, group)
                task = dataclasses.replace(task, snapshot=snapshot)
            replica = self._take_replica(command, group, driver, snapshot)
            self._replicas[command.model_id], replica.check = replica, command.check
            if command.is_large:
                group.barrier("get the model's variables")
                driver.release_variables()
            with replica.running(command.id), using_settings(settings_of(replica.model)):
                result = self._run_task(task, replica, driver)
                group.barrier("finish the command")
        return result

    def _trace_ahead(self, command: Command, task: WarmUpTrace, group: Communicator) -> None:
        replica = self._take_replica(command, group, None, None)
        with using_settings(settings_of(replica.model)):
            reader = replica.open(task.feed)
            replica.signature_for(reader)
            replica.step_function(reader, training=task.training, class_weight=task.class_weight)
        self._replicas[command.model_id] = replica  # not after a failure: it may be half built

    def _take_replica(
        self,
        command: Command,
        group: Communicator,
        driver: CoordinatorClient | None,
        snapshot: Snapshot | None,
    ) -> Replica:
        """Without a driver to ask, it leaves a large model with whatever variables it has."""
        replica = self._replicas.pop(command.model_id, None)
        is_outline = command.is_large and driver is None
        if replica and (is_outline or (replica.version == command.version and not snapshot)):
            return replica
        with phase("building the model"):
            factory, state = command.fetch_model()
            if snapshot is not None:
                state = state.with_variables(snapshot.state)
            elif command.is_large and driver is not None:
                state = large_state.with_fetched_variables(state, driver)
            if replica is None or not replica.catch_up(state):
                replica = None  # so that two models are never in memory together
                verdicts = self._verdicts.setdefault(command.model_id, {})
                replica = Replica(factory.load(), state, group, verdicts, is_outline=is_outline)
            if command.answers and not (is_outline or snapshot or replica.is_like_the_drivers):
                command.answers.check_rebuilt(replica.model)
                replica.is_like_the_drivers = True
        return replica

    def _run_task(self, task: messages.Task, replica: Replica, driver: CoordinatorClient) -> Any:
        match task:
            case messages.Fit():
                return FitLoop(task, replica, driver, self._snapshots).run()
            case messages.Reread():
                return reread(task, replica, driver)
            case messages.Evaluate():
                return eval_loop.evaluate(task, replica, driver)
            case messages.Predict():
                return eval_loop.predict(task, replica, driver)
            case messages.Adapt():
                return adapt_loop.summarize(task, replica, driver)
            case messages.MergeTerms():
                return adapt_loop.merge_terms(task, replica)
