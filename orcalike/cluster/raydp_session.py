"""Starts and stops a Spark session whose executors are Ray actors, through RayDP."""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import uuid
import weakref
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

import ray
from packaging.requirements import Requirement

from orcalike.cluster import spark
from orcalike.cluster.ray_session import live_nodes, nodes_with_cpus, this_node
from orcalike.cluster.raydp_executors import EXECUTOR, replace_when_frozen

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession
    from ray.util.placement_group import PlacementGroup

# Java 17 hides these packages from Spark and Arrow. spark-submit opens them for its own JVM,
# but RayDP launches the master and the executors itself, and they crash at the first conversion.
_OPENED_PACKAGES = (
    *(f"java.{name}" for name in ("io", "math", "net", "nio", "text")),
    *(f"java.lang{name}" for name in ("", ".invoke", ".reflect")),
    *(f"java.util{name}" for name in ("", ".concurrent", ".concurrent.atomic")),
    "jdk.internal.ref",
    *(f"sun.{name}" for name in ("nio.ch", "nio.cs", "security.action", "util.calendar")),
)
_JAVA_OPTIONS = " ".join(
    ["-XX:+IgnoreUnrecognizedVMOptions"]
    + [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES]
)
# The master does next to nothing, so the quick compiler is all it needs. It also counts each
# restart against the number of executors and would refuse to replace one; 0 lifts that limit.
_MASTER_OPTIONS = "-XX:TieredStopAtLevel=1 -Dspark.executor.instances=0"
# A conversion makes much short-lived garbage, and takes two thirds of the time with these.
_EXECUTOR_OPTIONS = "-XX:+UseParallelGC -XX:+UseTransparentHugePages"
# On one machine the driver plans few tasks, and optimising its code costs more than it saves.
_LOCAL_DRIVER_OPTIONS = "-XX:TieredStopAtLevel=1"
_MASTER_ACTOR = "RAY_APP_MASTER"
_MASTER = "spark.ray.raydp_spark_master"
_JVMS = ("driver", "executor", "ray.raydp_app_master")
_JAVA_OPTION_KEYS = [f"spark.{jvm}.extraJavaOptions" for jvm in _JVMS]
_JAVA_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_DEFAULTS = {
    "spark.ray.raydp_spark_executor.actor.resource.cpu": "0",  # see `budget`
    # PySpark turns this on, and a partition's size on disk would say nothing of its real size.
    "spark.rdd.compress": "false",
}
_OWN_PLACEMENT = ("spark.ray.raydp_spark_executor", "spark.ray.placement", "spark.dynamicAlloc")
_PLACEMENT_TIMEOUT_S = 10

given_up: "weakref.WeakSet[SparkContext]" = weakref.WeakSet()  # for lack of executors
_reservations: list["PlacementGroup"] = []


def is_usable() -> bool:
    """Whether RayDP is installed, and made for the Spark that is installed."""
    if importlib.util.find_spec("raydp") is None or not (version := spark.installed_version()):
        return False
    needs = map(Requirement, importlib.metadata.requires("raydp") or ())
    return all(one.specifier.contains(version, True) for one in needs if one.name == "pyspark")


def spark_settings(user_conf: Mapping[str, Any]) -> dict[str, str]:
    """Our defaults under the user's settings. Java options are added to, not replaced."""
    settings = _DEFAULTS | spark.with_defaults(user_conf)
    for key in _JAVA_OPTION_KEYS:
        settings[key] = f"{_JAVA_OPTIONS} {settings.get(key, '')}".strip()
    settings[_JAVA_OPTION_KEYS[-1]] = f"{_MASTER_OPTIONS} {settings[_JAVA_OPTION_KEYS[-1]]}"
    return settings


def tuned_jvms(user_conf: Mapping[str, Any], *, is_local: bool) -> dict[str, str]:
    """Returns the driver's and the executors' Java options. The user's come last, and win."""
    driver, executor = (str(user_conf.get(key, "")) for key in _JAVA_OPTION_KEYS[:2])
    given = [executor, *(os.environ.get(name, "") for name in _JAVA_VARIABLES)]
    if not re.search(r"\+Use\w+GC", " ".join(given)):  # Java refuses to start with two collectors
        executor = f"{_EXECUTOR_OPTIONS} {executor}"
    if is_local:
        driver = f"{_LOCAL_DRIVER_OPTIONS} {driver}"
    return dict(zip(_JAVA_OPTION_KEYS, (driver, executor), strict=False))


def master_beside_driver(user_conf: Mapping[str, Any]) -> dict[str, str]:
    """RayDP puts its master on any node, and Spark waits for ever once that node is lost."""
    if any(key.startswith(_MASTER) and ".resource." in key for key in user_conf):
        return {}
    needs = {this_node(): "0.001", "CPU": "0"}
    return {f"{_MASTER}.actor.resource.{name}": amount for name, amount in needs.items()}


def start_spark(
    executors: int, cores: int, memory: int, conf: Mapping[str, Any], log: IO[str]
) -> "SparkSession":
    import raydp

    settings = spark_settings(conf)
    count = int(settings.get("spark.executor.instances", executors))
    heap = settings.get("spark.executor.memory", f"{memory // 2**20}m")
    is_ours_to_place = len(live_nodes()) > 1 and not any(x.startswith(_OWN_PLACEMENT) for x in conf)
    with spark.starting_jvm(settings, log) as public, contextlib.ExitStack() as on_failure:
        on_failure.callback(_free_reservations)
        session = raydp.init_spark(
            # RayDP names an actor after the app, and a stopped one lingers for a moment.
            app_name=f"orcalike-{uuid.uuid4().hex[:8]}",
            num_executors=count,
            executor_cores=int(settings.get("spark.executor.cores", cores)),
            executor_memory=heap,
            placement_group=_spread_over_nodes(count, heap) if is_ours_to_place else None,
            configs=public,
        )
        on_failure.pop_all()
    replace_when_frozen(session.sparkContext)
    return session


def _spread_over_nodes(count: int, heap: str) -> "PlacementGroup | None":
    """Ray packs actors that hold no CPU on one node. `None` where they do not all fit now."""
    from raydp.utils import parse_memory_size

    bundles = [{"memory": parse_memory_size(heap)}] * count
    labels = [nodes_with_cpus()] * count
    _reservations.append(ray.util.placement_group(bundles, "SPREAD", bundle_label_selector=labels))
    if _reservations[-1].wait(_PLACEMENT_TIMEOUT_S):
        return _reservations[-1]
    _free_reservations()
    return None


def has_started(session: "SparkSession") -> bool:
    return not spark.is_connect(session) and session.sparkContext.master.startswith("ray")


def runs_on_raydp(session: "SparkSession") -> bool:
    """Whether RayDP can convert this session's DataFrames without crashing."""
    return has_started(session) and all(
        _JAVA_OPTIONS in session.sparkContext.getConf().get(key, "") for key in _JAVA_OPTION_KEYS
    )


def loss_of(context: "SparkContext") -> str | None:
    """Says why a session can run no more jobs, or returns `None` if it can."""
    process = context._gateway and context._gateway.proc
    if process is not None and process.poll() is not None:
        return "its Java process has ended"
    actors = ray.util.list_named_actors if ray.is_initialized() else list
    if context.master.startswith("ray") and _MASTER_ACTOR not in actors():
        return "RayDP's master has died"
    return None


def needs_restart(context: "SparkContext") -> bool:
    return context._jsc is None or context in given_up or loss_of(context) is not None


def stop_spark() -> None:
    try:
        _stop_session()
    finally:
        _free_reservations()


def _free_reservations() -> None:
    while _reservations:
        ray.util.remove_placement_group(_reservations.pop())


def _stop_session() -> None:
    import raydp
    from pyspark import SparkContext

    context = SparkContext._active_spark_context
    if context is None or not needs_restart(context):
        try:
            raydp.stop_spark()
        finally:
            spark.end_driver_jvm()
        return
    spark.end_driver_jvm()  # first, or stopping would wait for the parts that have died
    context._jsc = None  # by which its DataFrames know that it has been stopped
    with contextlib.suppress(Exception):
        raydp.stop_spark()
    for name in ray.util.list_named_actors():  # the next session needs these names
        if name.startswith((context.appName, _MASTER_ACTOR, EXECUTOR)):
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name))
