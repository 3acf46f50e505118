"""PySpark's private names, and the JVM behind it. Holds for pyspark>=3.5,<4.4."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from orcalike.patches.tools import replacing
from orcalike.utils.checks import is_instance
from orcalike.utils.redaction import holds_secret

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession


T = TypeVar("T")
_MOST_UNCOLLECTED = 32 * 2**20  # bytes
# Connect has classes of its own, which in Spark 3.5 share no base with the classic ones.
SESSION_MODULES = ("pyspark.sql", "pyspark.sql.connect.session")
# A JVM reads only the system properties that start with "spark.", and these too late.
_NEEDED_TO_LAUNCH = re.compile(r"(?!spark\.).*|spark\.(master|jars.*|files|.*\.extraJavaOptions)")
DATAFRAME_MODULES = ("pyspark.sql", "pyspark.sql.connect.dataframe")


@dataclass(frozen=True)
class CacheEntry:
    """Spark gives the rows a new `rdd` when it refreshes them, as after a write to their table."""

    context: "SparkContext"
    rdd: int
    columns: tuple[str, ...]  # since queries that differ only in their names share an entry

    def exists(self) -> bool:
        with contextlib.suppress(Exception):  # the session may have stopped or died
            return self.context._jsc.sc().persistentRdds().contains(self.rdd)
        return False


def cache_entry(df: "DataFrame") -> CacheEntry | None:
    """`None` unless all its rows are in the cache. Spark Connect does not show its entries."""
    session = df.sparkSession
    # Where these calls are missing or forbidden, the DataFrame is simply converted again.
    with contextlib.suppress(Exception):
        found = session._jsparkSession.sharedState().cacheManager().lookupCachedData(df._jdf)
        builder = found.get().cachedRepresentation().cacheBuilder() if found.isDefined() else None
        if builder is not None and builder.isCachedColumnBuffersLoaded():
            rdd = builder.cachedColumnBuffers().id()
            return CacheEntry(session.sparkContext, rdd, tuple(df.columns))
    return None


class _BroadcastFiles:
    """The driver's files of one context's broadcasts, which Spark keeps until it stops."""

    def __init__(self) -> None:
        self._references: dict[str, Any] = {}  # weak ones in Java, by the path
        self._uncollected = 0

    def add(self, context: "SparkContext", variable: Any) -> None:
        self._uncollected += os.path.getsize(variable._path)
        weak = context._jvm.java.lang.ref.WeakReference(variable._jbroadcast)
        self._references[variable._path] = weak

    def free_unused(self, context: "SparkContext") -> None:
        """Spark frees its own copies after a collection, which may be half an hour away."""
        if self._uncollected < _MOST_UNCOLLECTED:
            return
        self._uncollected = 0
        gc.collect()  # a DataFrame in a cycle keeps its plan
        context._jvm.System.gc()
        for path, weak in list(self._references.items()):
            if weak.get() is None:
                del self._references[path]
                Path(path).unlink(missing_ok=True)


_files: "weakref.WeakKeyDictionary[SparkContext, _BroadcastFiles]" = weakref.WeakKeyDictionary()


_lock = threading.Lock()


def broadcast(context: "SparkContext", value: T) -> Callable[[], T]:
    """It is freed at a later call, once no plan uses it."""
    with _lock:
        files = _files.setdefault(context, _BroadcastFiles())
        files.free_unused(context)
        variable = context.broadcast(value)
        files.add(context, variable)
    return lambda: variable.value


def is_connect(session: "SparkSession") -> bool:
    """A Connect session has no SparkContext, no RDDs and no JVM in this process."""
    return is_instance(session, SESSION_MODULES[1], "SparkSession")


def is_stopped(session: "SparkSession") -> bool:
    return session.is_stopped if is_connect(session) else has_stopped(session.sparkContext)


def running_session() -> "SparkSession | None":
    """The Spark session of this process, whoever started it."""
    connect = sys.modules.get(SESSION_MODULES[1])
    if connect is not None:
        session = connect.SparkSession.getActiveSession() or connect.SparkSession._default_session
        if session is not None and not session.is_stopped:
            return session
    context = active_context()
    if context is None:
        return None
    from pyspark.sql import SparkSession

    return SparkSession._instantiatedSession or SparkSession(context)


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
    with replacing(module, "launch_gateway", launch):
        yield {key: value for key, value in settings.items() if key not in secrets}


def end_driver_jvm() -> None:
    """PySpark keeps its JVM for the next session, but it may be tied to a Ray that has gone."""
    from pyspark.sql import SparkSession

    module = _context_module()
    if module is None:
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


def collect(df: "DataFrame") -> list[pa.RecordBatch]:
    """Spark 3.5 has no public way to collect Arrow batches."""
    if hasattr(type(df), "toArrow"):  # from Spark 4
        return df.toArrow().to_batches()
    if is_connect(df.sparkSession):
        client = df.sparkSession.client
        return client.to_table(df._plan.to_proto(client))[0].to_batches()
    return df._collect_as_arrow()


@contextlib.contextmanager
def without_pandas_conversions() -> Iterator[None]:
    """Before Spark 4.1. A function of this kind has its Python process to itself."""
    from pyspark.sql.pandas.serializers import ArrowStreamPandasUDFSerializer as Serializer

    with (
        replacing(Serializer, "arrow_to_pandas", lambda _, column, *args, **kwargs: column),
        replacing(Serializer, "_create_array", lambda _, x, *args, **kwargs: pa.array(x.array)),
    ):
        yield


def cores_of_executors(context: "SparkContext") -> list[int]:
    listed = context._jsc.sc().statusStore().executorList(True)
    found = map(listed.apply, range(listed.size()))
    return [one.totalCores() for one in found if one.id() != "driver"]


def running_tasks(context: "SparkContext") -> int:
    return sum(
        one.numRunningTasks() for one in context._jsc.sc().statusTracker().getExecutorInfos()
    )


def has_executor(context: "SparkContext") -> bool:
    driver = context._jsc.sc()
    return driver.isLocal() or driver.getExecutorMemoryStatus().size() > 1  # it lists itself too


def has_stopped(context: "SparkContext") -> bool:
    return context._jsc is None


def has_jvm_ended(context: "SparkContext", wait: float = 0) -> bool:
    """PySpark would wait for ever for its answer."""
    process = context._gateway and context._gateway.proc
    if process is None:
        return False
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(wait)
    return process.returncode is not None


def active_context() -> "SparkContext | None":
    """`getActiveSession` knows only that of its thread. Connect's own client has no contexts."""
    kind = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return kind and kind._active_spark_context


def mark_as_stopped(context: "SparkContext") -> None:
    """For a context whose JVM has gone, and whose `stop` would wait for it."""
    context._jsc = None


def properties_carrier(context: "SparkContext") -> Callable[[], None]:
    """Returns a function that gives another thread this one's properties, such as a job group."""
    properties = context._jsc.sc().getLocalProperties().clone()
    return lambda: context._jsc.sc().setLocalProperties(properties)


def plan_of(df: "DataFrame") -> str:
    """`explain` would print it."""
    if is_connect(df.sparkSession):
        return df._explain_string(extended=True)
    return df._jdf.queryExecution().analyzed().toString()


def with_plain_names(df: "DataFrame") -> "DataFrame":
    """Spark reads a dot in a name as a path into a struct, and cannot tell equal names apart."""
    return df.toDF(*(f"_orcalike_{index}" for index in range(len(df.columns))))
