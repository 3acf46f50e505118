"""Hands a Spark DataFrame to Ray through RayDP.

This takes the place of `ray.data.from_spark`, which fetches all partitions at once, retries for
ever, never frees Spark's copy, and leaves Ray's workers unable to run other tasks. It makes the
same two calls into RayDP's JVM code.
"""

import contextlib
import functools
import itertools
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray

from orcalike.cluster import raydp_executors
from orcalike.cluster.raydp_executors import EXECUTOR
from orcalike.cluster.raydp_session import needs_restart
from orcalike.cluster.spark import with_plain_names
from orcalike.data.sources.ray_data import ReadFunction, object_store_bytes
from orcalike.errors import DataLost
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.timeouts import FETCH_TIMEOUT_S

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
# Spark 3.5 bounds an Arrow batch by rows alone, and one of over 2 GB is fatal.
_ROWS_A_BATCH_OF_ANY_WIDTH = 128
_MAX_PARTITION_BYTES = 512 * 2**20
_COPIES_ON_HEAP = 5  # that an executor makes of a partition while it hands it over
_ASSUMED_COMPRESSION = 8
_MAX_SPLITS = 3
_CHECK_EVERY_S = 1
_MERGED_BYTES = 4 * 2**20

_converting = threading.Lock()  # a conversion changes a setting of the whole session


@dataclass(frozen=True)
class _Partition:
    """Where one of Spark's cached partitions is, and how to ask for it."""

    executor: str
    request: tuple[int, int, str, str]
    size: int


@dataclass(frozen=True)
class _Cache:
    """A DataFrame as Arrow batches on the executors' disks."""

    rdd: int
    partitions: list[_Partition]


@contextlib.contextmanager
def spark_to_ray(df: "DataFrame") -> Iterator[list[tuple[ReadFunction, int]]]:
    """Computes `df` once, and gives a reader and a size for each partition, in their order.

    Spark keeps a copy until the block ends.
    """
    limit = _partition_limit(df)
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(_cached_as_arrow(df))
        for attempt in range(_MAX_SPLITS):
            sizes = [partition.size for partition in cache.partitions]
            if max(sizes, default=0) <= limit:
                break
            # Ranges hold equal numbers of rows, not of bytes, so one split may not be enough.
            count = (4 * sum(sizes) // limit + 1) * 4**attempt
            cache = stack.enter_context(_cached_as_arrow(_split(df, cache, count)))
        yield [(functools.partial(_fetch, part), part.size) for part in cache.partitions]


def _partition_limit(df: "DataFrame") -> int:
    """A partition crosses in one piece, which the heap and the object store must both hold."""
    context = df.sparkSession.sparkContext
    heap = context._jsc.sc().executorMemory() * 2**20
    cores = int(context.getConf().get("spark.executor.cores", "1"))
    limit = min(_MAX_PARTITION_BYTES, heap // (cores * _COPIES_ON_HEAP), object_store_bytes() // 4)
    compressed = context.getConf().get("spark.rdd.compress", "false").lower() == "true"
    return limit // _ASSUMED_COMPRESSION if compressed else limit


def _split(df: "DataFrame", cache: _Cache, count: int) -> "DataFrame":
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
def _cached_as_arrow(df: "DataFrame") -> Iterator[_Cache]:
    from pyspark import StorageLevel

    context = df.sparkSession.sparkContext
    writer = context._jvm.org.apache.spark.sql.raydp.ObjectStoreWriter
    # On disk, because a copy on the heap competes with the conversion itself.
    level = context._getJavaStorageLevel(StorageLevel.DISK_ONLY)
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
    number, schema, agent = info.rddId(), info.schemaJson(), info.driverAgentUrl()
    try:
        first_ids = raydp_executors.first_ids(context)
        partitions = []
        for index, executor in enumerate(info.locations()):
            actor, size = first_ids.get(executor, executor), _cached_size(context, number, index)
            partitions.append(_Partition(actor, (number, index, schema, agent), size))
        yield _Cache(number, partitions)
    finally:
        if not needs_restart(context):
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


def _fetch(partition: _Partition) -> Iterator[pa.Table]:
    """Any executor can hand a partition over. If that is lost, Spark computes it again first."""
    with _calling_java():
        own = EXECUTOR + partition.executor
        streams = (_ask(name, partition) for name in itertools.chain([own], _other_executors(own)))
        stream = next((stream for stream in streams if stream is not None), None)
    if stream is None:
        raise DataLost(f"Spark's executor-{partition.executor}")
    batches = pa.ipc.open_stream(stream)
    for group in grouped_by_size(batches, _MERGED_BYTES, lambda batch: batch.nbytes):
        yield pa.Table.from_batches(group).replace_schema_metadata().combine_chunks()


def _ask(name: str, partition: _Partition) -> bytes | None:
    """Returns `None` if that executor is dead. Ray would wait for ever for room to restart it."""
    try:
        executor, deadline = ray.get_actor(name), time.monotonic() + FETCH_TIMEOUT_S
        reply = executor.getRDDPartition.remote(*partition.request)
        while not ray.wait([reply], timeout=_CHECK_EVERY_S)[0] and time.monotonic() < deadline:
            if ray._private.state.actors(executor._actor_id.hex())["State"] != "ALIVE":
                return None
        return ray.get(reply, timeout=_CHECK_EVERY_S)
    except (ValueError, ray.exceptions.RayActorError):
        return None
    except ray.exceptions.CrossLanguageError as error:  # which Ray cannot unpickle
        cause = str(error).partition("Caused by: ")[2][:200]
        raise DataLost(f"a partition of Spark's ({cause})") from None


def _other_executors(own: str) -> Iterator[str]:
    names = [x for x in ray.util.list_named_actors() if x.startswith(EXECUTOR) and x != own]
    yield from random.sample(names, len(names))


@contextlib.contextmanager
def _calling_java() -> Iterator[None]:
    """Ray calls a Java actor only in this mode. Left on, it breaks the worker's next tasks."""
    worker = ray._private.worker.global_worker
    before = worker.load_code_from_local
    worker.set_load_code_from_local(True)
    try:
        yield
    finally:
        worker.set_load_code_from_local(before)
