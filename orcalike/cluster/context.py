"""The one context of a process: its Ray cluster, its Spark session and its log."""

import atexit
import contextlib
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orcalike.cluster import budget
from orcalike.cluster.logs import EngineLog
from orcalike.cluster.ray import lifecycle, on_spark, raydp_session
from orcalike.cluster.ray.nodes import is_connected, live_nodes
from orcalike.cluster.scratch import Scratch
from orcalike.cluster.settings import MEMORY_FRACTION, Settings, last_context, running_context
from orcalike.cluster.spark import java
from orcalike.cluster.spark.launcher import SparkLauncher
from orcalike.errors import ArgumentError, ClusterError, warn
from orcalike.io.locations import Location, absolute
from orcalike.patches.ray import check_ray, machine_cores
from orcalike.patches.spark import running_session
from orcalike.utils import checks, markup
from orcalike.utils.environment import environment

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_lock = threading.RLock()


class Context:
    """A Ray cluster, and the Spark session that goes with it. Get it from `orcalike.init()`.

    Attributes:
        log_path: The file that holds the output of Ray, Spark and the workers.
    """

    def __init__(self, settings: Settings) -> None:
        check_ray()
        self.settings = settings
        self.closed = False
        self._log = EngineLog()
        self.log_path: Path = self._log.path
        self.started_ray = False  # on this machine alone
        self.is_on_executors = bool(settings.spark and on_spark.can_host_ray(settings.spark))
        with contextlib.ExitStack() as undo:
            undo.callback(self._log.close)
            self.scratch = undo.enter_context(Scratch(settings.scratch_dir))
            undo.enter_context(environment(**engine_environment()))
            reused = is_connected()
            self._log.capture_ray_output(engines_only=reused)
            self._log.capture_loggers()
            if self.is_on_executors:
                undo.enter_context(on_spark.ray_on_executors(settings.spark, settings, self._log))
            elif not reused:
                undo.enter_context(self._ray())
            self._undo = undo.pop_all()
        self._spark = SparkLauncher(settings, self._log, self.scratch if self.started_ray else None)

    @property
    def spark(self) -> "SparkSession":
        """The Spark session, which starts at first use and starts again if it has died.

        A session that is already running in this process is reused. A new one runs on Ray, through
        RayDP. Without RayDP, it is the session that the installed PySpark starts by itself.

        Raises:
            ClusterError: Spark is not installed or did not start, no supported Java was found, or
                the context has been shut down.
        """
        with _lock:
            self.check_open()
            return self._spark.session(self._before_spark_starts)

    def check_open(self) -> None:
        """Raises a `ClusterError` if the context has been shut down."""
        if self.closed:
            raise ClusterError("This context was shut down. Call `orcalike.init()` for a new one.")

    def on_shutdown(self, close: Callable[[], None]) -> None:
        """Registers work for `shutdown`, to be done while Ray is still up."""
        self._undo.callback(self._attempt, close)

    def shutdown(self) -> None:
        """Stops the workers, Spark, and Ray if this context started it."""
        with _lock:
            if not self.closed:
                self.closed = True
                atexit.unregister(self.shutdown)
                self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        if self.closed:
            return "<orcalike.Context: shut down>"
        nodes = live_nodes()
        cores = sum(map(budget.usable_cores, nodes))
        return f"<orcalike.Context: nodes={len(nodes)}, cores={cores}, log={self.log_path}>"

    def _repr_html_(self) -> str:
        if self.closed:
            return markup.card("orcalike.Context", {"State": "shut down"})
        nodes = live_nodes()
        session = running_session()
        total = budget.capacity(nodes)
        kind = "local" if self.started_ray else "joined"
        kind = "on Spark's executors" if self.is_on_executors else kind
        facts = {
            "Ray": f"{kind}, {checks.counted(len(nodes), 'node')}",
            "Cores": sum(map(budget.usable_cores, nodes)),
            "GPUs": int(total.get("GPU", 0)),
            "Object store": checks.format_bytes(total.get("object_store_memory", 0)),
            "Spark": session.version if session else "starts at the first use of .spark",
            "Log": self.log_path,
        }
        return markup.card("orcalike.Context", facts)

    def _ray(self) -> contextlib.AbstractContextManager[None]:
        address = self.settings.address or os.environ.get("RAY_ADDRESS") or "local"
        given = dict(self.settings.ray_options or {})
        if address != "local" and self.settings.spark is None:
            return lifecycle.joined_ray(address, log=self._log.file, **given)
        self.started_ray = True
        memory = self.settings.memory
        store = self.settings.object_store_memory
        ours = {
            "object_store_memory": store or (memory and int(memory * MEMORY_FRACTION)),
            "object_spilling_directory": str(self.scratch.new_folder("spill")),
        }
        cores = self.settings.cores or machine_cores()
        # Another Spark may belong to a cluster, whose executors must reach this machine.
        private = {"SPARK_LOCAL_IP": "127.0.0.1"} if raydp_session.is_usable() else {}
        return lifecycle.local_ray(cores, self._log.file, private, **ours | given)

    def _before_spark_starts(self) -> None:
        self.on_shutdown(self._spark.stop)
        atexit.unregister(self.shutdown)  # so that it runs ahead of RayDP's exit hook
        atexit.register(self.shutdown)

    @staticmethod
    def _attempt(close: Callable[[], None]) -> None:
        try:
            close()
        except Exception:
            logging.getLogger("ray").exception("Ignored an error during shutdown")


def init(
    address: str | None = None,
    *,
    spark: "SparkSession | None" = None,
    cores: int | None = None,
    memory: int | str | None = None,
    num_executors: int | None = None,
    spark_conf: Mapping[str, Any] | None = None,
    shuffle_memory: int | str | None = None,
    object_store_memory: int | str | None = None,
    scratch_dir: Location | None = None,
    staging_dir: Location | None = None,
    ray_options: Mapping[str, Any] | None = None,
) -> Context:
    """Starts Ray on this machine or on Spark's executors, or joins a Ray that is running.

    Args:
        address: `"auto"` or the head node's `"host:port"`. The default is `RAY_ADDRESS` if it is
            set, and otherwise a new local cluster.
        spark: A session on a standalone or YARN cluster, on whose executors Ray is started. It
            keeps running after `shutdown`. With a local session, Ray starts on this machine.
        cores: The number of cores to use on each node. The default is all of them. With `spark`,
            the default leaves Spark a quarter of each executor's cores.
        memory: The memory to use on each node, such as `"16g"`. Spark's executors get 30% of it,
            and so does the object store of a local cluster. With `spark`, it is all for Ray.
        num_executors: The number of Spark executors. The default is one for each node. With
            `spark`, it is the number of executors that get a Ray node.
        spark_conf: Settings for a Spark session that orcalike starts, which override its own.
        shuffle_memory: How much of its part of a table a worker keeps in memory. A larger part goes
            to a file. The default is 256 MiB. The order of the rows does not depend on it.
        object_store_memory: The memory in which each node that `init` starts keeps tables. What
            does not fit spills to disk.
        scratch_dir: A directory on each node for the workers' parts of a table, for spilled data
            and for Spark's own files. The default is the system's temporary directory.
        staging_dir: A directory or URI that both Spark and Ray can reach. A DataFrame of a Spark
            session outside Ray is written there. On one machine, the default is `scratch_dir`.
        ray_options: Arguments for `ray.init`, which override orcalike's own.

    Returns:
        The context. A second call returns the same one.

    Raises:
        ArgumentError: An argument has a value or a type that cannot be used.
        ClusterError: Ray did not start, or no cluster answers at `address`.
        StorageError: `scratch_dir` cannot be written.
    """
    if address is not None and not isinstance(address, str):
        raise ArgumentError(f"`address` must be 'auto' or 'host:port', got {address!r}.")
    if spark is not None:
        on_spark.check_session(spark)
        if address is not None or spark_conf:
            raise ArgumentError(
                "`spark` starts Ray on a session that is already running, so it goes with neither "
                "`address` nor `spark_conf`. Leave out one of them."
            )
    sizes = {"memory": memory, "shuffle_memory": shuffle_memory}
    sizes["object_store_memory"] = object_store_memory
    given = {name: size for name, size in sizes.items() if size is not None}
    settings = Settings(
        address=address,
        spark=spark,
        cores=checks.check_optional_int("cores", cores),
        num_executors=checks.check_optional_int("num_executors", num_executors),
        spark_conf=checks.check_mapping("spark_conf", spark_conf) or None,
        ray_options=checks.check_mapping("ray_options", ray_options) or None,
        scratch_dir=None if scratch_dir is None else absolute(scratch_dir, "scratch_dir"),
        staging_dir=None if staging_dir is None else absolute(staging_dir, "staging_dir"),
        **{name: checks.check_bytes(name, size) for name, size in given.items()},
    )
    with _lock:
        if not is_connected():
            shutdown()  # in case somebody has stopped Ray under it
        context = running_context()
        if context is None:
            context = Context(settings)
            last_context[:] = [context]
            atexit.register(context.shutdown)
        elif settings not in (Settings(), context.settings):
            warn(
                "orcalike is already running, so these arguments of `init` have no effect. "
                "Call `orcalike.shutdown()` first to change them."
            )
        return context


def quiet_imports() -> None:
    """Call after importing a Ray library, which puts its own handlers on the screen."""
    context = running_context()
    if context is not None:
        context._log.capture_loggers()


def shutdown() -> None:
    """Stops everything that `init` started. It also runs when Python exits.

    Estimators keep their models, and start Ray again when they next need workers.
    """
    for context in last_context:
        context.shutdown()


def engine_environment() -> dict[str, str]:
    """What Ray and Spark need to find Java and this Python, in an environment not activated."""
    folders = [os.path.dirname(sys.executable)]
    variables = {"PYSPARK_PYTHON": os.environ.get("PYSPARK_PYTHON", sys.executable)}
    with contextlib.suppress(ClusterError):  # only Spark needs Java, and it asks again
        java_home = java.find_java_home()
        variables["JAVA_HOME"] = str(java_home)
        folders.insert(0, str(java_home / "bin"))
    pyspark = importlib.util.find_spec("pyspark")
    if pyspark is not None and pyspark.origin and "SPARK_HOME" not in os.environ:
        variables["SPARK_HOME"] = os.path.dirname(pyspark.origin)
    variables["PATH"] = os.pathsep.join([*folders, os.environ.get("PATH", os.defpath)])
    return variables
