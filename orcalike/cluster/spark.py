"""What is common to all Spark sessions: RayDP's, a platform's own, and those of Spark Connect."""

import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any
from unittest.mock import patch

from packaging.version import Version

from orcalike.utils.checks import is_instance
from orcalike.utils.redaction import holds_secret

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# Connect has classes of its own, which in Spark 3.5 share no base with the classic ones.
SESSION_MODULES = ("pyspark.sql", "pyspark.sql.connect.session")
DATAFRAME_MODULES = ("pyspark.sql", "pyspark.sql.connect.dataframe")

_TIME_ZONE = "spark.sql.session.timeZone"
_DEFAULTS = {
    "spark.sql.execution.arrow.pyspark.enabled": "true",
    # Spark's 10,000 rows a batch pass Arrow's 2 GB with rows as small as a photograph.
    "spark.sql.execution.arrow.maxRecordsPerBatch": "1000",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
# A JVM reads only the system properties that start with "spark.", and these too late.
_NEEDED_TO_LAUNCH = re.compile(r"(?!spark\.).*|spark\.(master|jars.*|files|.*\.extraJavaOptions)")


def installed_version() -> Version | None:
    """A platform's PySpark is often just a directory on the path, with no package metadata."""
    if importlib.util.find_spec("pyspark") is None:
        return None
    import pyspark

    return Version(pyspark.__version__)


def is_dataframe(value: object) -> bool:
    return any(is_instance(value, module, "DataFrame") for module in DATAFRAME_MODULES)


def is_session(value: object) -> bool:
    return any(is_instance(value, module, "SparkSession") for module in SESSION_MODULES)


def is_connect(session: "SparkSession") -> bool:
    """A Connect session has no SparkContext, no RDDs and no JVM in this process."""
    return is_instance(session, SESSION_MODULES[1], "SparkSession")


def is_stopped(session: "SparkSession") -> bool:
    return session.is_stopped if is_connect(session) else session.sparkContext._jsc is None


def running_session() -> "SparkSession | None":
    """The Spark session of this process, whoever started it."""
    if (connect := sys.modules.get(SESSION_MODULES[1])) is not None:
        session = connect.SparkSession.getActiveSession() or connect.SparkSession._default_session
        if session is not None and not session.is_stopped:
            return session
    # Connect's own client package has no such class.
    kind = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    if kind is None or (context := kind._active_spark_context) is None:
        return None
    from pyspark.sql import SparkSession

    return SparkSession._instantiatedSession or SparkSession(context)


def time_zone_of(session: "SparkSession") -> str:
    return session.conf.get(_TIME_ZONE)


def time_zone_of_this_task() -> str | None:
    """In a task of Spark's, that of its session. One that was never set is the machine's."""
    task = getattr(sys.modules.get("pyspark"), "TaskContext", None)
    context = task and task.get()
    return context and (context.getLocalProperty(_TIME_ZONE) or "tzlocal()")


def with_defaults(conf: Mapping[str, Any]) -> dict[str, str]:
    as_text = {key: str(x).lower() if isinstance(x, bool) else str(x) for key, x in conf.items()}
    # A Python process that is used again would keep the GPU of its first task.
    has_gpus = float(as_text.get("spark.task.resource.gpu.amount", 0)) > 0
    return _DEFAULTS | ({"spark.python.worker.reuse": "false"} if has_gpus else {}) | as_text


def start_plain(conf: Mapping[str, Any], log: IO[str]) -> "SparkSession":
    """Starts the session that PySpark itself would: on the platform's master, or else locally."""
    from pyspark.sql import SparkSession

    with starting_jvm(with_defaults(conf), log) as settings:
        return SparkSession.Builder().config(map=settings).getOrCreate()


def stop_plain(session: "SparkSession") -> None:
    if is_connect(session):
        session.stop()
    elif running_session() in (session, None):  # or the JVM is a later session's
        try:
            session.stop()
        finally:
            end_driver_jvm()


@contextlib.contextmanager
def starting_jvm(settings: Mapping[str, str], log: IO[str]) -> Iterator[dict[str, str]]:
    """Gives the settings to start a session with, and hands the others to the JVM itself.

    PySpark and RayDP put all that they get on command lines, which every user can read. PySpark
    also lets its JVM write to our terminal, and a session builder has no way to say no.
    """
    module = _context_module()
    if module is None or "spark.remote" in settings or "SPARK_REMOTE" in os.environ:
        yield dict(settings)
        return
    secrets = {
        key: value
        for key, value in settings.items()
        if holds_secret(key, value) and not _NEEDED_TO_LAUNCH.fullmatch(key)
    }
    launch_gateway = module.launch_gateway

    def with_secrets(gateway: Any) -> Any:
        for key, value in secrets.items():  # where a new SparkConf finds them
            gateway.jvm.System.setProperty(key, value)
        return gateway

    def launch(conf: Any) -> Any:
        return with_secrets(launch_gateway(conf, popen_kwargs={"stdout": log, "stderr": log}))

    if module.SparkContext._gateway is not None:
        with_secrets(module.SparkContext._gateway)
    with patch.object(module, "launch_gateway", launch):
        yield {key: value for key, value in settings.items() if key not in secrets}


def with_plain_names(df: "DataFrame") -> "DataFrame":
    """Spark reads a dot in a name as a path into a struct, and cannot tell equal names apart."""
    return df.toDF(*(f"_orcalike_{index}" for index in range(len(df.columns))))


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def end_driver_jvm() -> None:
    """PySpark keeps its JVM for the next session, but it may be tied to a Ray that has gone."""
    from pyspark.sql import SparkSession

    if (module := _context_module()) is None:
        return
    if getattr(signal.getsignal(signal.SIGINT), "__module__", "") == module.__name__:
        with contextlib.suppress(ValueError):  # outside the main thread
            signal.signal(signal.SIGINT, signal.default_int_handler)  # PySpark's needs the JVM
    context = module.SparkContext
    gateway = context._gateway
    context._gateway = context._jvm = context._active_spark_context = None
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


def _context_module() -> Any:
    """Spark 4 has moved it, and Connect's own client package has none."""
    import pyspark

    return (
        sys.modules[pyspark.SparkContext.__module__] if hasattr(pyspark, "SparkContext") else None
    )
