"""The start of a worker process: it loads TensorFlow, and tells the driver that it is up."""

import gc
import logging
import traceback
import uuid

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.logs import log_handler
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Joined, StartFailed
from orcalike.utils.phases import logger
from orcalike.worker.commands import Worker
from orcalike.worker.connection import Connection
from orcalike.worker.quick_import import import_keras


def serve(coordinator: "ray.actor.ActorHandle", plan: WorkerPlan, slot: tuple[str, int]) -> None:
    node, process = ray.util.get_node_ip_address(), ray.get_runtime_context()
    client = CoordinatorClient(coordinator, None, 0)
    # Ray relays a worker's stderr to the driver, which writes it to the context's log.
    logger.handlers, logger.propagate = [log_handler(None)], False
    logger.setLevel(logging.INFO)
    try:
        import_keras()  # now, while the driver is still converting data
        connection = Connection(plan, node)
    except Exception:
        client.post(StartFailed(traceback.format_exc()))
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
    client.post(me)
    Worker(coordinator, connection).serve(me.id)
