"""Chooses a context's Spark session, and starts one if there is none."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

from orcalike.cluster import budget
from orcalike.cluster.logs import EngineLog
from orcalike.cluster.ray import raydp_session
from orcalike.cluster.ray.nodes import live_nodes
from orcalike.cluster.ray.raydp_session import check_cluster_java
from orcalike.cluster.scratch import Scratch
from orcalike.cluster.settings import MEMORY_FRACTION, Settings
from orcalike.cluster.spark import java
from orcalike.cluster.spark import sessions as spark
from orcalike.cluster.spark.sessions import check_spark, is_on_ray
from orcalike.errors import ClusterError
from orcalike.patches.spark import end_driver_jvm, is_connect, is_stopped, running_session

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_GIB = 2**30
_MIN_EXECUTOR_MEMORY = _GIB // 2


class SparkLauncher:
    """Stops only a session that it has started. `scratch` is `None` unless Ray is local."""

    def __init__(self, settings: Settings, log: EngineLog, scratch: Scratch | None) -> None:
        self._settings = settings
        self._log = log
        self._scratch = scratch
        self._conf = dict(settings.spark_conf or {})
        self._started: SparkSession | None = None

    def session(self, before_start: Callable[[], None]) -> "SparkSession":
        given = self._settings.spark
        if given is not None and not is_stopped(given):
            return given
        if self._started is not None and _has_ended(self._started):
            self.stop()  # RayDP still counts it as running
        running = self._started or running_session()
        if running is not None:
            return running
        start = self._starter()
        self._log.capture_loggers()
        before_start()
        try:
            with self._log.pipe() as log:
                self._started = start(log)
        except Exception as error:
            end_driver_jvm()
            hint = f"Its log is in {self._log.path}."
            raise ClusterError(f"Spark did not start: {error} {hint}") from error
        return self._started

    def stop(self) -> None:
        session = self._started
        self._started = None
        if session is not None and is_on_ray(session):
            raydp_session.stop_spark()
        elif session is not None:
            spark.stop_plain(session)

    def _starter(self) -> Callable[[IO[str]], "SparkSession"]:
        if spark.installed_version() is None:
            raise ClusterError(
                "`context.spark` needs Spark, which is not installed. Run `pip install raydp` for "
                "a Spark that runs on Ray, or `pip install pyspark`. Tables from pandas, Arrow, "
                "Ray and files need neither."
            )
        check_spark()
        if "spark.remote" not in self._conf and "SPARK_REMOTE" not in os.environ:
            java.find_java_home()
            if raydp_session.is_usable():
                return self._raydp_starter()
        return functools.partial(spark.start_plain, self._conf)

    def _raydp_starter(self) -> Callable[[IO[str]], "SparkSession"]:
        nodes = [node for node in live_nodes() if node.get("CPU")] or [{}]
        executors = self._settings.num_executors or len(nodes)
        per_node = -(-executors // len(nodes))
        cores = self._settings.cores or min(map(budget.usable_cores, nodes))
        cores = max(cores // per_node, 1)
        node_memory = self._settings.memory or min(node.get("memory", 4 * _GIB) for node in nodes)
        memory = max(int(node_memory * MEMORY_FRACTION) // per_node, _MIN_EXECUTOR_MEMORY)
        if self._scratch is None:
            check_cluster_java()
            ours = raydp_session.master_beside_driver(self._conf)
        else:
            ours = {"spark.local.dir": str(self._scratch.new_folder("spark"))}
        importlib.import_module("raydp")  # which sets up its loggers and its exit hook
        jvms = raydp_session.tuned_jvms(self._conf, is_local=self._scratch is not None)
        conf = ours | self._conf | jvms
        return functools.partial(raydp_session.start_spark, executors, cores, memory, conf)


def _has_ended(session: "SparkSession") -> bool:
    if is_connect(session):
        return session.is_stopped
    return raydp_session.needs_restart(session.sparkContext)
