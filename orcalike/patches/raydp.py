"""The calls into RayDP's JVM code, and into Spark's for it. Holds for raydp>=1.6.5,<1.8."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray

from orcalike.patches.spark import has_stopped, with_plain_names
from orcalike.utils.phases import logger

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame


EXECUTOR = "raydp-executor-"  # and its id, as the name of its actor

_CHECK_EVERY_S = 2
_SILENT = "heartbeat timed out"  # Spark's words
_BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
# Spark 3.5 bounds an Arrow batch by rows alone, and one of over 2 GB is fatal.
_ROWS_A_BATCH_OF_ANY_WIDTH = 128
_converting = threading.Lock()  # a conversion changes a setting of the whole session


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
        if has_stopped(context) or not ray.is_initialized():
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


@dataclass(frozen=True)
class Partition:
    """Where one of Spark's cached partitions is, and how to ask for it."""

    executor: str
    request: tuple[int, int, str, str]
    size: int


@dataclass(frozen=True)
class Cache:
    """A DataFrame as Arrow batches on the executors' disks."""

    rdd: int
    partitions: list[Partition]


def in_more_partitions(df: "DataFrame", cache: Cache, count: int) -> "DataFrame":
    """The cached rows, in their order, in more partitions. `df` is not computed again."""
    from pyspark.sql import DataFrame, functions

    session = df.sparkSession
    batches = session.sparkContext._jsc.getPersistentRDDs().get(cache.rdd)
    plain = with_plain_names(df)
    # Of Spark's bridges, only that to R makes a DataFrame from an RDD of Arrow batches.
    utilities = session._jvm.org.apache.spark.sql.api.r.SQLUtils
    rows = utilities.toDataFrame(batches, plain._jdf.schema(), session._jsparkSession)
    numbered = DataFrame(rows, session).withColumn("n", functions.monotonically_increasing_id())
    ordered = numbered.repartitionByRange(count, "n").sortWithinPartitions("n")
    return ordered.drop("n").toDF(*df.columns)


@contextlib.contextmanager
def cached_as_arrow(df: "DataFrame", is_broken: Callable[[Any], bool]) -> Iterator[Cache]:
    context = df.sparkSession.sparkContext
    writer = context._jvm.org.apache.spark.sql.raydp.ObjectStoreWriter
    # On disk, because a copy on the heap competes with the conversion itself.
    level = context._jvm.org.apache.spark.storage.StorageLevel.DISK_ONLY()
    with _converting:
        known = set(context._jsc.getPersistentRDDs().keys())
        try:
            with _bounded_batches(df):
                info = writer.prepareRecoverableRDD(df._jdf, level)
        except BaseException:
            # RayDP forgets the blocks of a job that failed half way.
            for number, rdd in context._jsc.getPersistentRDDs().items():
                if number not in known and rdd.name() is None:
                    rdd.unpersist(True)
            raise
    number = info.rddId()
    schema = info.schemaJson()
    agent = info.driverAgentUrl()
    try:
        actors = first_ids(context)
        partitions = []
        for index, executor in enumerate(info.locations()):
            actor = actors.get(executor, executor)
            size = _cached_size(context, number, index)
            partitions.append(Partition(actor, (number, index, schema, agent), size))
        yield Cache(number, partitions)
    finally:
        if not is_broken(context):
            writer.releaseRecoverableRDD(number)


@contextlib.contextmanager
def _bounded_batches(df: "DataFrame") -> Iterator[None]:
    from pyspark.sql.types import BooleanType, NumericType

    conf = df.sparkSession.conf
    before = conf.get(_BATCH_ROWS)
    if not all(isinstance(field.dataType, NumericType | BooleanType) for field in df.schema):
        rows = int(before) if int(before) > 0 else _ROWS_A_BATCH_OF_ANY_WIDTH
        conf.set(_BATCH_ROWS, min(rows, _ROWS_A_BATCH_OF_ANY_WIDTH))
    try:
        yield
    finally:
        conf.set(_BATCH_ROWS, before)


def _cached_size(context: Any, rdd: int, index: int) -> int:
    block = context._jvm.org.apache.spark.storage.RDDBlockId(rdd, index)
    found = context._jsc.sc().env().blockManager().master().getLocationsAndStatus(block, "")
    return found.get().status().diskSize() if found.isDefined() else 0


def executor_heap(context: "SparkContext") -> int:
    """In bytes, from whichever of its settings Spark has taken it."""
    return context._jsc.sc().executorMemory() * 2**20
