"""Orca's context, over `orcalike.init`."""

import os
import sys
import warnings
from typing import TYPE_CHECKING, Any

import orcalike
from orcalike.cluster import budget, context
from orcalike.cluster.ray import on_spark
from orcalike.cluster.ray.nodes import is_connected, live_nodes
from orcalike.cluster.settings import running_context
from orcalike.errors import ArgumentError, ClusterError, warn
from orcalike.patches.spark import end_driver_jvm, running_session
from orcalike.utils.checks import check_bytes, check_int
from orcalike.utils.environment import environment

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession, SQLContext

_SUBMITTED = ("spark-submit", "bigdl-submit")
_STANDALONE_KEYS = {
    "master": "spark.master",
    "driver_memory": "spark.driver.memory",
    "extra_python_lib": "spark.submit.pyFiles",
    "jars": "spark.jars",
}
_ELSEWHERE = {
    "yarn": "Start the program with `spark-submit --master yarn` and cluster_mode='spark-submit'",
    "k8s": "Start a Ray cluster with KubeRay, and send the program with `orcalike submit`",
}


class OrcaRayContext:
    """The Ray cluster that the estimators use."""

    @classmethod
    def get(cls, initialize: bool = True) -> "OrcaRayContext":
        if initialize:
            orcalike.init()
        return cls()

    @property
    def num_ray_nodes(self) -> int:
        return len(_cores_of_nodes())

    @property
    def ray_node_cpu_cores(self) -> int:
        return min(_cores_of_nodes())

    def stop(self) -> None:
        stop_orca_context()


class _Settings(type):
    """Gives `OrcaContext` a class attribute that is checked when it is set."""

    _backend = "spark"

    @property
    def pandas_read_backend(cls) -> str:
        return _Settings._backend

    @pandas_read_backend.setter
    def pandas_read_backend(cls, value: str) -> None:
        if str(value).lower() not in ("spark", "pandas"):
            raise ArgumentError(f"`pandas_read_backend` is 'spark' or 'pandas', not {value!r}.")
        _Settings._backend = value.lower()


class OrcaContext(metaclass=_Settings):
    """Used as a class. Of its settings, `pandas_read_backend` and `_eager_mode` have an effect."""

    log_output = False
    barrier_mode = True
    serialize_data_creator = False
    train_data_store = "DRAM"
    _eager_mode = True
    _shard_size: int | None = None

    @staticmethod
    def get_spark_session() -> "SparkSession":
        if (session := running_session()) is None:
            raise ClusterError("No SparkContext is active. Call `init_orca_context()` first.")
        _offer_own_modules(session.sparkContext)
        return session

    @staticmethod
    def get_spark_context() -> "SparkContext":
        return OrcaContext.get_spark_session().sparkContext

    @staticmethod
    def get_sql_context() -> "SQLContext":
        from pyspark.sql import SQLContext

        session = OrcaContext.get_spark_session()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return SQLContext(session.sparkContext, session)

    @staticmethod
    def get_ray_context() -> OrcaRayContext:
        return OrcaRayContext.get()


def init_orca_context(
    cluster_mode: str | None = None,
    runtime: str = "spark",
    cores: int | str | None = None,
    memory: str = "2g",
    num_nodes: int = 1,
    init_ray_on_spark: bool = False,
    init_executor_gateway: bool = True,
    **kwargs: Any,
) -> Any:
    """Starts Ray and Spark, or reuses those that are running or that a job was given.

    Returns the SparkContext, or for `runtime="ray"` an `OrcaRayContext`.
    """
    mode = (cluster_mode or "local").lower()
    if runtime not in ("spark", "ray") or (runtime == "ray" and cluster_mode is not None):
        raise ArgumentError(
            "`runtime` must be 'spark', or 'ray' with no `cluster_mode`; got "
            f"runtime={runtime!r} and cluster_mode={cluster_mode!r}."
        )
    cores = int(cores) if isinstance(cores, str) and cores.isdigit() else cores
    count = None if cores in (None, "*") else check_int("cores", cores)
    store = kwargs.pop("object_store_memory", None)
    if runtime == "ray":
        address = kwargs.pop("address", None)
        orcalike.init(address, cores=count, object_store_memory=store, ray_options=kwargs)
        return OrcaRayContext()

    conf = {"spark.executor.memory": f"{check_bytes('memory', memory) // 2**20}m"}
    given = kwargs.get("conf") or {}
    session = running_session()
    if session is None and mode == "standalone":
        session = _platforms_session(_standalone_conf(count or 2, num_nodes, kwargs) | conf | given)
    elif session is None and mode in _SUBMITTED:
        session = _platforms_session({})
    elif session is None and mode != "local":
        raise _not_offered(mode)
    if session is not None and mode in ("standalone", *_SUBMITTED) and _needs_ray(session):
        nodes, node_cores = kwargs.get("num_ray_nodes"), kwargs.get("ray_node_cpu_cores")
        try:
            orcalike.init(
                spark=session, num_executors=nodes, cores=node_cores, object_store_memory=store
            )
        except (ArgumentError, ClusterError) as error:
            if mode == "standalone":
                raise
            warn(f"{error} Until then, Ray runs on this machine alone.")  # as a program may expect
    if running_context() is None:
        orcalike.init(cores=count, object_store_memory=store, spark_conf=conf | given)
    orcalike.init().spark  # noqa: B018  (starts it)
    return OrcaContext.get_spark_context()


def stop_orca_context() -> None:
    """Stops the workers, Spark and Ray. It does nothing when they are down."""
    orcalike.shutdown()
    if (session := running_session()) is not None:
        session.stop()
        end_driver_jvm()


def _standalone_conf(cores: int, nodes: int, given: dict[str, Any]) -> dict[str, Any]:
    if not str(given.get("master")).startswith("spark://"):
        raise ArgumentError(
            "cluster_mode='standalone' needs master='spark://HOST:7077', because orcalike does not "
            "launch Spark's own cluster. On one machine, use cluster_mode='local'."
        )
    total = cores * check_int("num_nodes", nodes)
    conf = {"spark.executor.cores": cores, "spark.cores.max": total}
    return conf | {key: given[name] for name, key in _STANDALONE_KEYS.items() if given.get(name)}


def _platforms_session(conf: dict[str, Any]) -> "SparkSession":
    from pyspark.sql import SparkSession

    with environment(**context.engine_environment()):
        return SparkSession.Builder().config(map=conf).getOrCreate()


def _needs_ray(session: "SparkSession") -> bool:
    """A Ray cluster that the user has provided comes before one on Spark's executors."""
    has_ray = is_connected() or os.environ.get("RAY_ADDRESS")
    return not has_ray and on_spark.can_host_ray(session)


def _not_offered(mode: str) -> ArgumentError:
    advice = next((text for name, text in _ELSEWHERE.items() if mode.startswith(name)), None)
    if advice is None:
        return ArgumentError(
            f"`cluster_mode` must be 'local', 'standalone' or 'spark-submit', got {mode!r}."
        )
    return ArgumentError(
        f"orcalike does not launch clusters, so it has no cluster_mode={mode!r}. {advice}. Any Ray "
        "cluster is joined by setting RAY_ADDRESS, with cluster_mode='local'."
    )


def _cores_of_nodes() -> list[int]:
    if running_context() is None:
        raise ClusterError("Ray is not running. Call `init_orca_context()` first.")
    return [cores for cores in map(budget.usable_cores, live_nodes()) if cores] or [0]


def _offer_own_modules(spark_context: "SparkContext") -> None:
    """Spark's Python workers must import what a function of `transform_shard` refers to."""
    folders = dict.fromkeys([os.path.abspath(sys.path[0]), os.getcwd()])
    spark_context.environment.setdefault("PYTHONPATH", os.pathsep.join(folders))
