"""Starts Ray on the executors of a Spark session, through `ray.util.spark`."""

import contextlib
import functools
import os
import secrets
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any

import psutil
import ray

from orcalike.cluster.budget import FIXED_SIZE
from orcalike.cluster.logs import EngineLog
from orcalike.cluster.ray.executor_split import ExecutorSplit, split_executors
from orcalike.cluster.ray.lifecycle import ending_descendants_of, joined_ray
from orcalike.cluster.ray.nodes import live_node_ids
from orcalike.cluster.ray.tasks import run_on
from orcalike.cluster.settings import Settings
from orcalike.cluster.spark import sessions as spark
from orcalike.cluster.spark.sessions import check_spark
from orcalike.errors import ArgumentError, ClusterError, warn
from orcalike.patches.ray import asking_for_token
from orcalike.patches.spark import (
    cores_of_executors,
    has_stopped,
    is_connect,
    is_stopped,
    running_tasks,
)
from orcalike.utils.checks import type_name
from orcalike.utils.environment import environment
from orcalike.utils.phases import phase
from orcalike.utils.timeouts import CALL_TIMEOUT_S, START_TIMEOUT, timeout

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

_MASTERS = ("spark://", "yarn", "local-cluster[")
_POLL_S = 0.25
_SETTLED_S = 5  # without a new executor, since Spark does not always say how many will come
_LATE_S = 60  # the same, while some are known to be missing
_EXIT_S = 10
_LONGEST_ROOT = 25  # bytes; the path of a socket in it may have 107
_IDLE_MINUTES = "DATABRICKS_RAY_ON_SPARK_AUTOSHUTDOWN_MINUTES"
_AGENTS_EXIT_S = 8  # from the end of a node's task; Ray's own timers take about 4 s


def check_session(session: object) -> None:
    """For the `spark` argument of `init`."""
    if not spark.is_session(session):
        raise ArgumentError(f"`spark` must be a SparkSession, got a {type_name(session)}.")
    if is_stopped(session):
        raise ArgumentError("`spark` is a session that has been stopped. Start a new one.")
    if is_connect(session):
        raise ArgumentError(
            "Ray cannot start on the executors of a Spark Connect session. Leave out `spark`, and "
            "pass a `staging_dir` that both Spark and Ray can reach."
        )
    if not (can_host_ray(session) or _is_local(session)):
        raise ArgumentError(
            "Ray starts on Spark's executors only on a standalone cluster or on YARN. On "
            "Kubernetes, start Ray with KubeRay, and pass its `address` and a `staging_dir`."
        )


def can_host_ray(session: "SparkSession") -> bool:
    return not is_connect(session) and session.sparkContext.master.startswith(_MASTERS)


def _is_local(session: "SparkSession") -> bool:
    """Then this machine is the only executor, and a local Ray does the same with less."""
    return session.sparkContext.master.partition("[")[0] == "local"


def holds_every_core(context: "SparkContext") -> bool:
    """That happens if Ray replaces a lost node in the room that was left for Spark's tasks."""
    resources = ray.cluster_resources() if ray.is_initialized() else {}
    return FIXED_SIZE in resources and resources.get("CPU", 0) >= sum(cores_of_executors(context))


@contextlib.contextmanager
def ray_on_executors(session: "SparkSession", settings: Settings, log: EngineLog) -> Iterator[None]:
    """Starts the cluster, and joins it."""
    if ray.is_initialized():
        raise ClusterError(
            "This process is already connected to a Ray cluster. Call `ray.shutdown()` first, or "
            "leave out `spark` to use that cluster."
        )
    check_spark()
    from ray.util.spark import setup_ray_cluster

    from orcalike.patches import ray_on_spark as patches

    patches.check_ray_on_spark()
    context = session.sparkContext
    conf = context.getConf()
    if float(conf.get("spark.task.resource.gpu.amount", "0")):
        raise ArgumentError(
            "Each of Spark's tasks needs a GPU, and Ray would hold them all. Start the session "
            "with `spark.task.resource.gpu.amount` set to 0."
        )
    split, idle_tasks = _plan(context, settings.num_executors, settings.cores)
    options = {
        "memory_worker_node": settings.memory,
        "object_store_memory_worker_node": settings.object_store_memory,
        "max_worker_nodes": split.nodes,
        "num_cpus_worker_node": split.cores,
        "num_gpus_worker_node": int(conf.get("spark.executor.resource.gpu.amount", "0")),
        # The dashboard would listen on every interface.
        "head_node_options": {"include_dashboard": False, "resources": {FIXED_SIZE: 1}},
    }
    parent = settings.scratch_dir or patches.default_root()
    with (
        asking_for_token(),
        _private_root(parent) as root,
        patches.hosted_by(session, log),
        # Databricks would end Ray after 30 minutes without a command, under a living context.
        environment(**{_IDLE_MINUTES: os.environ.get(_IDLE_MINUTES, "0")}),
        environment(RAY_ADDRESS="auto"),  # which Ray sets and then removes, whatever it was
    ):
        variables = _node_variables(context, patches.cluster_token())
        start = functools.partial(setup_ray_cluster, ray_temp_root_dir=root, **options)
        try:
            with patches.giving_nodes(variables), _keeping_sparks_room(context, idle_tasks):
                address = _set_up(lambda: start()[0], log)
            with joined_ray(address, log=log.file, **(settings.ray_options or {})):
                _close_to_others(root)
                _warn_of_missing_nodes(split.nodes, log)
                yield
        finally:
            cluster = patches.active_cluster()
            if cluster:
                _shut_down(cluster, context, patches.forget_cluster)


@contextlib.contextmanager
def _private_root(parent: str) -> Iterator[str]:
    """For Ray's directory on each node, which Ray opens to every user."""
    root = os.path.join(parent, secrets.token_hex(3))
    if len(os.fsencode(root)) > _LONGEST_ROOT:
        raise ArgumentError(
            f"`scratch_dir={parent!r}` is too long for the paths of Ray's sockets. With `spark`, "
            f"it may have {_LONGEST_ROOT - len(root) + len(parent)} characters."
        )
    os.makedirs(root, 0o700)
    try:
        yield root
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _warn_of_missing_nodes(wanted: int, log: EngineLog) -> None:
    nodes = len(live_node_ids()) - 1  # without the head
    if nodes < wanted:
        warn(f"Ray has started on only {nodes} of {wanted} executors; see {log.path}.")


def _close_to_others(root: str) -> None:
    """On the executors, where Ray has made it."""
    done = [run_on(node, lambda: os.chmod(root, 0o700)).reference for node in live_node_ids()]
    ray.wait(done, num_returns=len(done), timeout=CALL_TIMEOUT_S)


def _plan(
    context: "SparkContext", nodes: int | None, cores: int | None
) -> tuple[ExecutorSplit, int]:
    """Returns the split, and the number of tasks that fill the room which Spark keeps."""
    conf = context.getConf()
    task_cores = int(conf.get("spark.task.cpus", "1"))
    if conf.get("spark.dynamicAllocation.enabled", "false").lower() == "true":
        # Spark then starts further executors for Ray, and runs no task of its own on them.
        found = _await_executors(context, 1)
        nodes = nodes or max(len(found), int(conf.get("spark.executor.instances", "1")))
        return split_executors(nodes + 1, min(found), task_cores, nodes, cores or min(found)), 1
    found = _await_executors(context, max(nodes or 1, _promised_executors(context)))
    split = split_executors(len(found), min(found), task_cores, nodes, cores)
    return split, split.tasks_beside * len(found)


def _await_executors(context: "SparkContext", wanted: int) -> list[int]:
    """Returns the cores of each. A new session has none yet."""
    cores: list[int] = []
    began = changed = time.monotonic()
    # Under dynamic allocation, only waiting tasks bring executors.
    with phase("waiting for Spark's executors"), _idle_tasks(context, 1):
        while True:
            now = cores_of_executors(context)
            changed = changed if now == cores else time.monotonic()
            cores = now
            patience = _SETTLED_S if len(cores) >= wanted else _LATE_S
            if cores and time.monotonic() - changed > patience:
                return cores
            if time.monotonic() - began > timeout(START_TIMEOUT):
                raise ClusterError(
                    f"Spark has had no executor for {timeout(START_TIMEOUT):.0f} s. Free resources "
                    f"for one, or set {START_TIMEOUT} to wait longer."
                )
            time.sleep(_POLL_S)


def _promised_executors(context: "SparkContext") -> int:
    conf = context.getConf()
    if context.master == "yarn":
        return int(conf.get("spark.executor.instances", "2"))
    total = conf.get("spark.cores.max")
    each = conf.get("spark.executor.cores")
    return int(total) // int(each) if total and each else 0


@contextlib.contextmanager
def _keeping_sparks_room(context: "SparkContext", tasks: int) -> Iterator[None]:
    """Fills that room while Ray starts, or Spark might put two nodes on one executor.

    Spark deals the tasks of one job evenly to its executors, if these have nothing else to do.
    """
    _await_running_tasks(context, 0)
    with _idle_tasks(context, tasks):
        _await_running_tasks(context, tasks)
        yield


@contextlib.contextmanager
def _idle_tasks(context: "SparkContext", count: int) -> Iterator[None]:
    tag = f"orcalike-{uuid.uuid4().hex}"
    limit = timeout(START_TIMEOUT)

    def run() -> None:
        context.addJobTag(tag)
        context.parallelize(range(count), max(count, 1)).foreach(lambda _: time.sleep(limit))

    with ThreadPool(1) as pool:
        job = pool.apply_async(run)
        try:
            yield
        finally:
            while not job.ready():  # it may not have been submitted yet
                context.cancelJobsWithTag(tag)
                job.wait(_POLL_S)


def _await_running_tasks(context: "SparkContext", count: int) -> None:
    """Only for a while, since the user may have jobs of their own."""
    deadline = time.monotonic() + _EXIT_S
    while running_tasks(context) != count:
        if time.monotonic() > deadline:
            return
        time.sleep(_POLL_S)


def _node_variables(context: "SparkContext", token: str | None) -> dict[str, str]:
    """Ray expects its command on each executor's PATH."""

    def inspect(_: int) -> tuple[str, str, list[str]]:
        from importlib.util import find_spec

        missing = [name for name in ("orcalike", "ray") if find_spec(name) is None]
        return sys.executable, os.environ.get("PATH", os.defpath), missing

    python, path, missing = context.parallelize([0], 1).map(inspect).collect()[0]
    if missing:
        raise ClusterError(
            f"Spark's executors run {python}, which has no {' and no '.join(missing)}. Install "
            "orcalike there, or set PYSPARK_PYTHON to a Python that has it."
        )
    folders = [os.path.dirname(one) for one in (context.pythonExec, python)]
    variables = {
        "PATH": os.pathsep.join(filter(None, [*folders, path, os.environ["PATH"]])),
        "RAY_USAGE_STATS_ENABLED": os.environ.get("RAY_USAGE_STATS_ENABLED", "0"),
        "RAY_AUTH_MODE": "disabled",
    }
    if token:
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    return variables


def _set_up(start: Callable[[], str], log: EngineLog) -> str:
    """In a daemon thread, or the threads that Ray starts would keep Python from exiting."""
    try:
        with ThreadPool(1) as pool, phase("waiting for Ray to start on Spark's executors"):
            return pool.apply_async(start).get(timeout(START_TIMEOUT))
    except Exception as error:
        reason = str(error.__cause__ or error)[-1500:] or f"Set {START_TIMEOUT} to wait longer."
        raise ClusterError(
            f"Ray did not start on Spark's executors: {reason} The log is in {log.path}."
        ) from error
    finally:
        log.capture_loggers()


def _shut_down(cluster: Any, context: "SparkContext", forget: Callable[[], None]) -> None:
    """Ray only signals its processes, and leaves its head running if Spark has stopped first."""
    head = cluster.head_proc
    with ending_descendants_of([psutil.Process(head.pid)] if head.poll() is None else [], _EXIT_S):
        try:
            # The nodes end first, or their agents would look for the head for a minute.
            if not has_stopped(context):
                cluster.spark_job_server.shutdown()
                _await_running_tasks(context, 0)
                time.sleep(_AGENTS_EXIT_S)
        finally:
            forget()
            head.terminate()
