"""A worker's process: it loads TensorFlow, joins the group, and serves commands until it ends."""

import contextlib
import gc
import logging
import os
import threading
import traceback
import uuid
from dataclasses import dataclass
from typing import Any

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.logs import log_handler
from orcalike.collectives.communicator import Cancelled
from orcalike.patches.keras.quick_import import import_keras
from orcalike.protocol.commands import WarmUpTrace
from orcalike.runtime.ray import relay
from orcalike.runtime.ray.connection import Connection
from orcalike.runtime.ray.coordinator_client import CoordinatorClient
from orcalike.runtime.ray.messages import Joined, Outcome, StartFailed
from orcalike.utils.phases import logger
from orcalike.utils.references import Ref
from orcalike.worker.commands import Worker


def start(coordinator: Any, plan: WorkerPlan, slot: tuple[str, int], drivers_node: str) -> None:
    node = ray.util.get_node_ip_address()
    process = ray.get_runtime_context()
    # Ray relays a worker's stderr to the driver, which writes it to the context's log.
    logger.handlers = [log_handler(None)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        import_keras()  # now, while the driver is still converting data
        connection = Connection(plan, node)
    except Exception:
        ray.get(coordinator.post.remote(None, StartFailed(traceback.format_exc())))
        raise
    gc.freeze()  # or each full collection would go through all that was imported, for a second
    me = Joined(
        id=uuid.uuid4().hex,
        slot=slot,
        actor=process.current_actor,
        node_id=process.get_node_id(),
        node=node,
        has_gpu=connection.has_gpu,
    )
    Server(coordinator, connection, me.node_id == drivers_node).serve(me)


@dataclass
class Server:
    """Hands each command to the worker, and tells the driver how it has ended."""

    _coordinator: Any
    _connection: Connection
    _is_beside_driver: bool

    def serve(self, me: Joined) -> None:
        self._worker = Worker(has_gpu=me.has_gpu)
        self._formation = ""
        ray.get(self._coordinator.post.remote(None, me))
        number = 0
        while True:
            number, offered = ray.get(self._coordinator.next_command.remote(me.id, number))
            if offered:  # popped, so that an idle worker holds no reference to the data
                self._take(offered.pop(), number)

    def _take(self, reference: Ref, number: int) -> None:
        worker = self._worker
        seat = self._connection.seat
        place = seat.rank, len(seat.layout.workers), self._is_beside_driver
        driver = CoordinatorClient(self._coordinator, number, *place)
        group = None
        try:
            formation, directory, command = reference.get()
            if formation != seat.layout.formation:  # a warm-up trace that has come too late
                return
            group = self._connection.communicator_for(seat, worker.drop_replicas)
            if formation != self._formation:
                self._formation = formation
                worker.drop_altered_replicas()
            logger.info("Worker %d starts on %s", seat.rank, type(command.task).__name__)
            threading.current_thread().name = f"Worker {group.rank} on {group.node}"
            if isinstance(command.task, WarmUpTrace):
                with contextlib.suppress(Exception, SystemExit):  # the real task will report it
                    worker.trace_ahead(command, command.task, group)
                return
            with contextlib.suppress(OSError):  # relative paths mean what they do on the driver
                os.chdir(directory)
            with relay.relaying_output(driver):
                result = worker.run(command, group, driver)
            outcome = Outcome(rank=seat.rank, succeeded=True, result=result)
        except Cancelled:
            outcome = Outcome(rank=seat.rank)
        except BaseException as error:  # also `sys.exit()` in user code
            outcome = relay.outcome_of(error, seat.rank, is_broken=not group or group.broken)
        driver.post(outcome)  # first, since the others may be stuck where they cannot hear
        if group is not None:
            group.end_command(succeeded=outcome.succeeded)
