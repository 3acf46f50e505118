"""Starts and stops a Spark session whose executors are Ray actors, through RayDP."""

import contextlib
import functools
import signal
import subprocess
import sys
import uuid
import weakref
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any
from unittest.mock import patch

import ray

from orcalike.cluster.ray_session import this_node

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession

# Java 17 hides these packages from Spark and Arrow. spark-submit opens them for its own JVM,
# but RayDP launches the master and the executors itself, and they crash at the first conversion.
_OPENED_PACKAGES = (
    *(f"java.{name}" for name in ("io", "math", "net", "nio", "text")),
    *(f"java.lang{name}" for name in ("", ".invoke", ".reflect")),
    *(f"java.util{name}" for name in ("", ".concurrent", ".concurrent.atomic")),
    *(f"sun.{name}" for name in ("nio.ch", "nio.cs", "security.action", "util.calendar")),
)
_JAVA_OPTIONS = " ".join(
    ["-XX:+IgnoreUnrecognizedVMOptions"]
    + [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES]
)
# The master does next to nothing, so the quick compiler is all it needs. It also counts each
# restart against the number of executors and would refuse to replace one; 0 lifts that limit.
_MASTER_OPTIONS = "-XX:TieredStopAtLevel=1 -Dspark.executor.instances=0"
_MASTER_ACTOR = "RAY_APP_MASTER"
_MASTER = "spark.ray.raydp_spark_master"
_JVMS = ("driver", "executor", "ray.raydp_app_master")
_JAVA_OPTION_KEYS = [f"spark.{jvm}.extraJavaOptions" for jvm in _JVMS]
_DEFAULTS = {
    "spark.ray.raydp_spark_executor.actor.resource.cpu": "0",  # see `budget`
    # PySpark turns this on, and a partition's size on disk would say nothing of its real size.
    "spark.rdd.compress": "false",
    "spark.sql.execution.arrow.pyspark.enabled": "true",
    # Spark's 10,000 rows a batch pass Arrow's 2 GB with rows as small as a photograph.
    "spark.sql.execution.arrow.maxRecordsPerBatch": "1000",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}

given_up: "weakref.WeakSet[SparkContext]" = weakref.WeakSet()  # for lack of executors


def spark_settings(user_conf: Mapping[str, Any]) -> dict[str, str]:
    """Our defaults under the user's settings. Java options are added to, not replaced."""
    settings = dict(_DEFAULTS)
    for key, value in user_conf.items():
        settings[key] = str(value).lower() if isinstance(value, bool) else str(value)
    for key in _JAVA_OPTION_KEYS:
        settings[key] = f"{_JAVA_OPTIONS} {settings.get(key, '')}".strip()
    settings[_JAVA_OPTION_KEYS[-1]] = f"{_MASTER_OPTIONS} {settings[_JAVA_OPTION_KEYS[-1]]}"
    return settings


def master_beside_driver(user_conf: Mapping[str, Any]) -> dict[str, str]:
    """RayDP puts its master on any node, and Spark waits for ever once that node is lost."""
    if any(key.startswith(_MASTER) and ".resource." in key for key in user_conf):
        return {}
    needs = {this_node(): "0.001", "CPU": "0"}
    return {f"{_MASTER}.actor.resource.{name}": amount for name, amount in needs.items()}


def start_spark(
    executors: int, cores: int, memory: int, conf: Mapping[str, Any], log: IO[str]
) -> "SparkSession":
    import pyspark.context
    import raydp

    settings = spark_settings(conf)
    # PySpark lets its JVM write to our terminal, and a session builder has no way to say no.
    launch = functools.partial(
        pyspark.context.launch_gateway, popen_kwargs={"stdout": log, "stderr": log}
    )
    with patch.object(pyspark.context, "launch_gateway", launch):
        return raydp.init_spark(
            # RayDP names an actor after the app, and a stopped one lingers for a moment.
            app_name=f"orcalike-{uuid.uuid4().hex[:8]}",
            num_executors=int(settings.get("spark.executor.instances", executors)),
            executor_cores=int(settings.get("spark.executor.cores", cores)),
            executor_memory=settings.get("spark.executor.memory", f"{memory // 2**20}m"),
            configs=settings,
        )


def running_session() -> "SparkSession | None":
    """The Spark session of this process, whoever started it."""
    if "pyspark" not in sys.modules:
        return None
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    if (context := SparkContext._active_spark_context) is None:
        return None
    return SparkSession._instantiatedSession or SparkSession(context)


def runs_on_raydp(session: "SparkSession") -> bool:
    """Whether RayDP can convert this session's DataFrames without crashing."""
    conf = session.sparkContext.getConf()
    return conf.get("spark.master").startswith("ray") and all(
        _JAVA_OPTIONS in conf.get(key, "") for key in _JAVA_OPTION_KEYS
    )


def with_plain_names(df: "DataFrame") -> "DataFrame":
    """Spark reads a dot in a name as a path into a struct, and cannot tell equal names apart."""
    return df.toDF(*(f"_orcalike_{index}" for index in range(len(df.columns))))


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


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
    import raydp
    from pyspark import SparkContext

    context = SparkContext._active_spark_context
    if context is None or not needs_restart(context):
        try:
            raydp.stop_spark()
        finally:
            end_driver_jvm()
        return
    end_driver_jvm()  # first, or stopping would wait for the parts that have died
    context._jsc = None  # by which its DataFrames know that it has been stopped
    with contextlib.suppress(Exception):
        raydp.stop_spark()
    for name in ray.util.list_named_actors():  # the next session needs these names
        if name.startswith((context.appName, _MASTER_ACTOR, "raydp-executor")):
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name))


def end_driver_jvm() -> None:
    """PySpark keeps its JVM for the next session, but this one is tied to a Ray that has gone."""
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    if getattr(signal.getsignal(signal.SIGINT), "__module__", "") == "pyspark.context":
        with contextlib.suppress(ValueError):  # outside the main thread
            signal.signal(signal.SIGINT, signal.default_int_handler)  # PySpark's needs the JVM
    gateway = SparkContext._gateway
    SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None
    SparkSession._instantiatedSession = SparkSession._activeSession = None
    if gateway is None or gateway.proc is None:
        return
    with contextlib.suppress(Exception):
        gateway.shutdown()
    gateway.proc.stdin.close()  # its signal to exit
    try:
        gateway.proc.wait(timeout=10)
    except subprocess.TimeoutExpired:
        gateway.proc.kill()
        gateway.proc.wait()
