"""A worker's life: it runs one command after another until its group is closed."""

import contextlib
import os
import threading
from typing import Any

import cachetools
import ray

from orcalike.cluster.worker_context import acting_as
from orcalike.distributed import messages
from orcalike.distributed.communicator import Cancelled, Communicator
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Command, Outcome, WarmUpTrace
from orcalike.model.settings import settings_of, using_settings
from orcalike.utils.phases import logger, phase
from orcalike.worker import adapt_loop, eval_loop, relay, timing
from orcalike.worker.fit_loop import FitLoop
from orcalike.worker.replica import Replica

_MODELS_KEPT = 3


class Worker:
    """Serves any estimator's commands, and keeps the latest few models built and traced."""

    def __init__(self, coordinator: "ray.actor.ActorHandle", communicator: Communicator) -> None:
        self._coordinator, self._communicator = coordinator, communicator
        self._replicas: cachetools.LRUCache[str, Replica] = cachetools.LRUCache(_MODELS_KEPT)

    def serve(self, attempt: str) -> None:
        rank, number = self._communicator.rank, 0
        threading.current_thread().name = f"Worker {rank} on {self._communicator.node}"
        with acting_as(rank, self._communicator.size):
            while True:
                number, offered = ray.get(self._coordinator.next_command.remote(attempt, number))
                if offered:  # popped, so that an idle worker holds no reference to the data
                    self._take(offered.pop(), CoordinatorClient(self._coordinator, number, rank))

    def _take(self, reference: ray.ObjectRef, driver: CoordinatorClient) -> None:
        communicator = self._communicator
        try:
            command: Command = ray.get(reference)
            logger.info("Worker %d starts on %s", driver.rank, type(command.task).__name__)
            if isinstance(command.task, WarmUpTrace):
                with contextlib.suppress(Exception, SystemExit):  # the real task will report it
                    self._trace_ahead(command, command.task)
                return
            outcome = Outcome(rank=driver.rank, succeeded=True, result=self._run(command, driver))
        except Cancelled:
            outcome = Outcome(rank=driver.rank)
        except BaseException as error:  # also `sys.exit()` in user code
            outcome = relay.outcome_of(error, communicator)
        driver.post(outcome)  # first, since the others may be stuck where they cannot hear
        communicator.end_command(succeeded=outcome.succeeded)

    def _run(self, command: Command, driver: CoordinatorClient) -> Any:
        self._communicator.timeout = command.collective_timeout
        with contextlib.suppress(OSError):  # relative paths mean what they do on the driver
            os.chdir(command.working_directory)
        with relay.relaying_output(driver), contextlib.ExitStack() as stack:
            if (elapsed := command.profile_from) is not None:
                stack.enter_context(timing.profiling(self._communicator, driver, elapsed))
            replica = self._replicas[command.model_id] = self._take_replica(command)
            replica.check = command.check
            with replica.running(command.id), using_settings(settings_of(replica.model)):
                result = _run_task(command.task, replica, driver)
                self._communicator.barrier("finish the command")
        return result

    def _trace_ahead(self, command: Command, task: WarmUpTrace) -> None:
        replica = self._take_replica(command)
        with using_settings(settings_of(replica.model)):
            reader = replica.open(task.feed)
            replica.signature_for(reader)
            replica.step_function(reader, training=task.training, class_weight=task.class_weight)
        self._replicas[command.model_id] = replica  # not after a failure: it may be half built

    def _take_replica(self, command: Command) -> Replica:
        replica = self._replicas.pop(command.model_id, None)
        if replica is None or replica.version != command.version:
            with phase("building the model"):
                factory, state = command.fetch_model()
                if replica is None or not replica.catch_up(state):
                    replica = Replica(factory.load(), state, self._communicator)
        return replica


def _run_task(task: messages.Task, replica: Replica, driver: CoordinatorClient) -> Any:
    match task:
        case messages.Fit():
            return FitLoop(task, replica, driver).run()
        case messages.Evaluate():
            return eval_loop.evaluate(task, replica, driver)
        case messages.Predict():
            return eval_loop.predict(task, replica, driver)
        case messages.Adapt():
            return adapt_loop.summarize(task, replica, driver)
        case messages.MergeTerms():
            return adapt_loop.merge_terms(task, replica)
