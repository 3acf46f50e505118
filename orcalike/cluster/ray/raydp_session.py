"""Starts and stops a Spark session whose executors are Ray actors, through RayDP."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import uuid
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

import ray
from packaging.requirements import Requirement

from orcalike.cluster.ray.nodes import live_nodes, nodes_with_cpus, this_node
from orcalike.cluster.spark import java
from orcalike.cluster.spark import sessions as spark
from orcalike.cluster.spark.sessions import given_up, is_on_ray
from orcalike.errors import ClusterError
from orcalike.patches.raydp import EXECUTOR, ask_for_missing, replace_when_frozen
from orcalike.patches.spark import (
    active_context,
    end_driver_jvm,
    has_jvm_ended,
    has_stopped,
    mark_as_stopped,
    starting_jvm,
)

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession
    from ray.util.placement_group import PlacementGroup


# The master does next to nothing, so the quick compiler is all it needs. It also counts each
# restart against the number of executors and would refuse to replace one; 0 lifts that limit.
_MASTER_OPTIONS = "-XX:TieredStopAtLevel=1 -Dspark.executor.instances=0"
# A conversion makes much short-lived garbage, and takes two thirds of the time with these.
_EXECUTOR_OPTIONS = "-XX:+UseParallelGC -XX:+UseTransparentHugePages"
# On one machine the driver plans few tasks, and optimising its code costs more than it saves.
_LOCAL_DRIVER_OPTIONS = "-XX:TieredStopAtLevel=1"
_MASTER_ACTOR = "RAY_APP_MASTER"
_MASTER = "spark.ray.raydp_spark_master"
_JAVA_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_DEFAULTS = {
    "spark.ray.raydp_spark_executor.actor.resource.cpu": "0",  # see `budget`
    # PySpark turns this on, and a partition's size on disk would say nothing of its real size.
    "spark.rdd.compress": "false",
}
_OWN_PLACEMENT = ("spark.ray.raydp_spark_executor", "spark.ray.placement", "spark.dynamicAlloc")
_PLACEMENT_TIMEOUT_S = 10

_reservations: list["PlacementGroup"] = []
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
_JVMS = ("driver", "executor", "ray.raydp_app_master")
_JAVA_OPTION_KEYS = [f"spark.{jvm}.extraJavaOptions" for jvm in _JVMS]


def is_usable() -> bool:
    """Whether RayDP is installed, and made for the Spark that is installed."""
    version = spark.installed_version()
    if version is None or importlib.util.find_spec("raydp") is None:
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
    with starting_jvm(settings, log) as public, contextlib.ExitStack() as on_failure:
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


def has_master_died() -> bool:
    actors = ray.util.list_named_actors() if ray.is_initialized() else []
    return _MASTER_ACTOR not in actors


def replace_lost_executors(context: "SparkContext") -> None:
    """RayDP drops its handle on an executor that has been restarted.

    Ray then ends that executor at some later garbage collection, and nobody replaces it.
    """
    if EXECUTOR not in str(ray.util.list_named_actors()):
        ask_for_missing(context)


def needs_restart(context: "SparkContext") -> bool:
    is_broken = has_stopped(context) or context in given_up or has_jvm_ended(context)
    return is_broken or (context.master.startswith("ray") and has_master_died())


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

    context = active_context()
    if context is None or not needs_restart(context):
        try:
            raydp.stop_spark()
        finally:
            end_driver_jvm()
        return
    end_driver_jvm()  # first, or stopping would wait for the parts that have died
    mark_as_stopped(context)
    with contextlib.suppress(Exception):
        raydp.stop_spark()
    for name in ray.util.list_named_actors():  # the next session needs these names
        if name.startswith((context.appName, _MASTER_ACTOR, EXECUTOR)):
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name))


def runs_on_raydp(session: "SparkSession") -> bool:
    """Whether RayDP can convert this session's DataFrames without crashing."""
    return is_on_ray(session) and all(
        _JAVA_OPTIONS in session.sparkContext.getConf().get(key, "") for key in _JAVA_OPTION_KEYS
    )


def check_cluster_java() -> None:
    """Ray launches executors with the `java` on its own PATH, which we cannot change."""
    probe = ray.remote(num_cpus=0)(java.java_version).options(name="orcalike.java_version")
    version = ray.get(probe.remote(), timeout=120)
    if version not in java.supported_versions():
        raise ClusterError(
            f"Ray was started with {f'Java {version}' if version else 'no Java'} on its PATH, and "
            f"Spark needs {java.wanted()} there. {java.INSTALL_HINT} Then start Ray again with "
            "that Java first on PATH, or let `orcalike.init()` start it."
        )
