"""The start of a worker process: it sets TensorFlow up, and joins the other workers."""

import gc
import logging
import traceback

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.logs import log_handler
from orcalike.cluster.worker_context import set_process_context
from orcalike.distributed import rendezvous
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Joined, StartFailed
from orcalike.model.keras_api import keras_apis_in_use
from orcalike.model.lazy_tf import tf
from orcalike.utils.phases import logger
from orcalike.worker import executor
from orcalike.worker.commands import Worker


def serve(coordinator: "ray.actor.ActorHandle", plan: WorkerPlan) -> None:
    rank, layout = rendezvous.seat.rank, rendezvous.seat.layout
    node, actor = ray.util.get_node_ip_address(), ray.get_runtime_context().current_actor
    client = CoordinatorClient(coordinator, None, rank)
    set_process_context(rank, plan.count)
    # Ray relays a worker's stderr to the driver, which writes it to the context's log.
    logger.handlers, logger.propagate = [log_handler(None)], False
    logger.setLevel(logging.INFO)
    try:
        has_gpu = _configure_tensorflow(plan)
    except Exception:
        client.post(StartFailed(traceback.format_exc()))
        raise
    communicator = rendezvous.connect(node, has_gpu=has_gpu, compression=plan.compression)
    client.post(Joined(layout.attempt, rank, actor, node, has_gpu, layout.notice))
    # If another worker lacks a GPU, this one must not use its own, or their weights would drift.
    with tf.device("/CPU:0" if has_gpu and "CPU" in communicator.device else None):
        Worker(coordinator, communicator).serve(layout.attempt)


def _configure_tensorflow(plan: WorkerPlan) -> bool:
    """Returns whether this worker has a GPU."""
    tf.config.threading.set_intra_op_parallelism_threads(plan.threads)
    held = executor.THREADS_HELD * (plan.threads == 1 and plan.count > 1 and plan.shares_memory)
    tf.config.threading.set_inter_op_parallelism_threads(max(plan.threads, 2) + held)
    # Ray shows a worker only the GPU that it holds, but shows all to one that holds none.
    gpus = tf.config.list_physical_devices("GPU")[: int(plan.resources.get("GPU", 0))]
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    for api in keras_apis_in_use():
        api.keras  # noqa: B018  (imported now, while the driver is still converting data)
    gc.freeze()  # or each full collection would go through all that was imported, for a second
    return bool(gpus)
