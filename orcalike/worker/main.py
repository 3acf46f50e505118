"""What each Ray Train worker runs: it takes commands until its group is closed."""

import collections
import contextlib
import gc
import io
import itertools
import json
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.serialization import is_user_file
from orcalike.cluster.worker_context import acting_as
from orcalike.distributed.collectives import Collectives
from orcalike.distributed.coordinator_client import Cancelled, CoordinatorClient
from orcalike.distributed.messages import (
    Adapt,
    Command,
    Evaluate,
    Fit,
    Joined,
    Outcome,
    Printed,
    StartFailed,
    WarmUpTrace,
    Warned,
)
from orcalike.errors import OrcalikeError, UserCodeError
from orcalike.model.keras_api import keras_apis_in_use
from orcalike.model.lazy_tf import tf
from orcalike.worker import eval_loop
from orcalike.worker.adapt_loop import adapt
from orcalike.worker.fit_loop import FitLoop
from orcalike.worker.replica import Replica

_MODELS_KEPT = 3


def serve(coordinator: Any, plan: WorkerPlan) -> None:
    import ray.train

    place = ray.train.get_context()
    rank, size = place.get_world_rank(), place.get_world_size()
    attempt = ",".join(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"])
    try:
        has_gpu = _configure_tensorflow(plan)
    except Exception:
        ray.get(coordinator.post.remote(None, StartFailed(traceback.format_exc())))
        raise
    collectives = Collectives(rank, size, gpu=has_gpu)
    actor = ray.get_runtime_context().current_actor
    ray.get(
        coordinator.post.remote(
            None, Joined(attempt, rank, actor, ray.util.get_node_ip_address(), has_gpu)
        )
    )

    replicas: collections.OrderedDict[str, Replica] = collections.OrderedDict()
    seen = {"command": 0, "rehearsal": 0}
    with acting_as(rank, size):
        while True:
            if work := ray.get(coordinator.next_work.remote(attempt, *seen.values())):
                kind, seen[kind], references = work
                if kind == "rehearsal":
                    _trace_ahead(references.pop(), replicas, collectives)
                else:
                    peers = CoordinatorClient(coordinator, seen[kind], collectives)
                    peers.tell(_attempt(references.pop(), replicas, peers))


def _configure_tensorflow(plan: WorkerPlan) -> bool:
    """Returns whether this worker computes on a GPU."""
    tf.config.threading.set_intra_op_parallelism_threads(plan.threads)
    tf.config.threading.set_inter_op_parallelism_threads(max(plan.threads, 2))
    # Ray shows a worker only the GPU that it holds, but shows all to one that holds none.
    gpus = tf.config.list_physical_devices("GPU")[: int(plan.resources.get("GPU", 0))]
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    for api in keras_apis_in_use():
        api.keras  # noqa: B018  (imported now, while the driver is still converting data)
    gc.freeze()  # or each full collection would go through all that was imported, for a second
    return bool(gpus)


def _trace_ahead(
    reference: Any, replicas: collections.OrderedDict[str, Replica], collectives: Collectives
) -> None:
    try:
        warm_up_trace: WarmUpTrace = ray.get(reference)
        replica = _replica_for(warm_up_trace, replicas, collectives.rank)
        del replicas[warm_up_trace.model_id]  # after a failure it may be half built
        reader = warm_up_trace.feed.open(collectives.rank, collectives.size, 0, 0)
        replica.signature_for(reader)
        replica.step_function(
            reader,
            collectives,
            training=warm_up_trace.training,
            class_weight=warm_up_trace.class_weight,
        )
        replicas[warm_up_trace.model_id] = replica
    except (Exception, SystemExit):
        pass  # the command will meet it again, and report it


def _attempt(
    reference: Any, replicas: collections.OrderedDict[str, Replica], peers: CoordinatorClient
) -> Outcome:
    try:
        command: Command = ray.get(reference)
        with contextlib.suppress(OSError):  # relative paths mean what they do on the driver
            os.chdir(command.folder)
        with _relaying_output(peers):
            replica = _replica_for(command, replicas, peers.rank)
            replica.version = None
            result: Any = None
            if isinstance(command.task, Fit):
                FitLoop(command.task, replica, peers).run()
            elif isinstance(command.task, Evaluate):
                result = eval_loop.evaluate(command.task, replica, peers)
            elif isinstance(command.task, Adapt):
                result = adapt(command.task, replica, peers)
            else:
                result = eval_loop.predict(command.task, replica, peers)
        replica.version = command.next_version
        return Outcome(rank=peers.rank, succeeded=True, result=result)
    except Cancelled:
        return Outcome(rank=peers.rank)
    except BaseException as error:  # also `sys.exit()` in user code
        broken = peers.in_collectives and peers.size > 1
        return Outcome(
            rank=peers.rank,
            error=_for_driver(error, peers.rank),
            caused_by_peer=broken and _is_connection_failure(error),
            out_of_memory=_is_out_of_memory(error),
            broke_collectives=broken,
        )


def _replica_for(
    command: Command | WarmUpTrace, replicas: collections.OrderedDict[str, Replica], rank: int
) -> Replica:
    replica = replicas.pop(command.model_id, None)
    if replica is None or replica.version != command.version:
        snapshot = ray.get(command.snapshot)
        if replica is None or not replica.catch_up(snapshot):
            replica = Replica(snapshot, rank)
    replicas[command.model_id] = replica
    while len(replicas) > _MODELS_KEPT:
        replicas.popitem(last=False)
    return replica


def _is_connection_failure(error: BaseException) -> bool:
    kinds = (tf.errors.UnavailableError, tf.errors.CancelledError, tf.errors.AbortedError)
    return isinstance(error, kinds) or "Collective ops is aborted" in str(error)


def _is_out_of_memory(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, UserCodeError) else error
    return isinstance(cause, MemoryError | tf.errors.ResourceExhaustedError)


def _for_driver(error: BaseException, rank: int) -> OrcalikeError:
    if isinstance(error, UserCodeError):  # a creator's or the model's, caught by shared code
        return _for_driver(error.__cause__, rank) if error.__cause__ else error
    if isinstance(error, OrcalikeError):
        return error.with_traceback(None)
    report = traceback.TracebackException.from_exception(error)
    frames = itertools.dropwhile(lambda frame: not is_user_file(frame.filename), report.stack)
    report.stack = traceback.StackSummary.from_list(list(frames) or report.stack)
    text = "".join(report.format())
    headline = str(error).strip().partition("\n")[0]
    return UserCodeError(
        f"Worker {rank} raised {type(error).__name__}: {headline}\n\n{text}", rank, text
    )


class _LineRelay(io.TextIOBase):
    def __init__(self, peers: CoordinatorClient) -> None:
        self._peers = peers
        self._pending = ""

    def write(self, text: str) -> int:
        lines, newline, self._pending = (self._pending + text).rpartition("\n")
        if newline:
            self._peers.tell(Printed(lines))
        return len(text)


@contextlib.contextmanager
def _relaying_output(peers: CoordinatorClient) -> Iterator[None]:
    """What user code prints and warns of on rank 0 appears on the driver, once."""
    if peers.rank != 0:
        yield
        return

    def relay(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, UserWarning):
            peers.tell(Warned(str(message)))

    with warnings.catch_warnings(), contextlib.redirect_stdout(_LineRelay(peers)):
        warnings.showwarning = relay
        yield
