"""The actors of RayDP's executors: their names, and the replacement of those that are gone."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

import ray

from orcalike.utils.phases import logger

if TYPE_CHECKING:
    from pyspark import SparkContext

EXECUTOR = "raydp-executor-"  # and its id, as the name of its actor

_CHECK_EVERY_S = 2
_SILENT = "heartbeat timed out"  # Spark's words


def first_ids(context: "SparkContext") -> dict[str, str]:
    """A restarted executor gets a new id in Spark, but its actor keeps the name of the first."""
    raydp = context._jvm.org.apache.spark.deploy.raydp
    master = context._jvm.io.ray.api.Ray.getActor(raydp.RayAppMaster.ACTOR_NAME()).get()
    return dict(raydp.RayAppMasterUtils.getRestartedExecutors(master))


def ask_for_missing(context: "SparkContext") -> None:
    wanted = int(context.getConf().get("spark.executor.instances"))
    context._jsc.sc().requestTotalExecutors(wanted, 0, context._jvm.PythonUtils.toScalaMap({}))


def replace_when_frozen(context: "SparkContext") -> None:
    """For the life of the session, since the user's own actions would wait too.

    Spark gives a silent executor up. RayDP then only asks it to stop, and starts no other.
    """
    threading.Thread(target=_watch, args=[context], name="orcalike-executors", daemon=True).start()


def _watch(context: "SparkContext") -> None:
    replaced: set[str] = set()
    while True:
        time.sleep(_CHECK_EVERY_S)
        if context._jsc is None or not ray.is_initialized():
            return
        try:
            for executor in _silent_executors(context) - replaced:
                logger.warning("Replacing Spark's executor %s, which has frozen", executor)
                name = EXECUTOR + first_ids(context).get(executor, executor)
                with contextlib.suppress(ValueError):  # it has died meanwhile
                    ray.kill(ray.get_actor(name))
                ask_for_missing(context)
                replaced.add(executor)
        except Exception as error:  # Spark is ending, or has died, which the next call reports
            logger.info("Stopped watching Spark's executors: %r", error)
            return


def _silent_executors(context: "SparkContext") -> set[str]:
    store = context._jsc.sc().statusStore()
    listed = store.executorList(False)
    if listed.size() == store.executorList(True).size():
        return set()
    executors = map(listed.apply, range(listed.size()))
    return {one.id() for one in executors if _SILENT in one.removeReason().toString()}
