"""Hands a Spark DataFrame to Ray through RayDP.

This takes the place of `ray.data.from_spark`, which fetches all partitions at once, retries for
ever, never frees Spark's copy, and leaves Ray's workers unable to run other tasks. It makes the
same two calls into RayDP's JVM code.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray

from orcalike.cluster.ray_data import dataset_from_readers

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_BYTES_PER_TASK = 32 * 2**20  # a Ray Data task costs about 0.1 s, so small partitions share one
_FETCH_TIMEOUT_S = 1800


@dataclass(frozen=True)
class _Partition:
    executor: str
    request: tuple[int, int, str, str]
    size: int


@contextlib.contextmanager
def spark_to_ray(df: "DataFrame") -> Iterator["ray.data.Dataset"]:
    """Computes `df` once, and gives its rows in order. Spark keeps a copy until the block ends."""
    with _cached_as_arrow(df) as partitions:
        yield dataset_from_readers(
            [functools.partial(_fetch, group) for group in _grouped(partitions)]
        )


@contextlib.contextmanager
def _cached_as_arrow(df: "DataFrame") -> Iterator[list[_Partition]]:
    from pyspark import StorageLevel

    context = df.sparkSession.sparkContext
    writer = context._jvm.org.apache.spark.sql.raydp.ObjectStoreWriter
    # On disk, because a copy on the heap competes with the conversion itself.
    level = context._getJavaStorageLevel(StorageLevel.DISK_ONLY)
    info = writer.prepareRecoverableRDD(df._jdf, level)
    rdd, schema, agent = info.rddId(), info.schemaJson(), info.driverAgentUrl()
    try:
        yield [
            _Partition(
                f"raydp-executor-{executor}",
                (rdd, index, schema, agent),
                _cached_size(context, rdd, index),
            )
            for index, executor in enumerate(info.locations())
        ]
    finally:
        if context._jsc is not None:
            writer.releaseRecoverableRDD(rdd)


def _cached_size(context: Any, rdd: int, index: int) -> int:
    block = context._jvm.org.apache.spark.storage.RDDBlockId(rdd, index)
    found = context._jsc.sc().env().blockManager().master().getLocationsAndStatus(block, "")
    return found.get().status().diskSize() if found.isDefined() else _BYTES_PER_TASK


def _grouped(partitions: list[_Partition]) -> list[list[_Partition]]:
    groups: list[list[_Partition]] = []
    size = 0
    for partition in partitions:
        if not groups or size + partition.size > _BYTES_PER_TASK:
            groups.append([])
            size = 0
        groups[-1].append(partition)
        size += partition.size
    return groups


def _fetch(partitions: list[_Partition]) -> Iterator[pa.Table]:
    tables = []
    with _calling_java():
        for partition in partitions:
            reply = ray.get_actor(partition.executor).getRDDPartition.remote(*partition.request)
            stream = ray.get(reply, timeout=_FETCH_TIMEOUT_S)
            tables.append(pa.ipc.open_stream(stream).read_all().replace_schema_metadata())
    yield pa.concat_tables(tables)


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
