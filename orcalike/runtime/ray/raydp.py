"""Hands a Spark DataFrame to Ray through RayDP.

This takes the place of `ray.data.from_spark`, which fetches all partitions at once, retries for
ever, never frees Spark's copy, and leaves Ray's workers unable to run other tasks. It makes the
same two calls into RayDP's JVM code.
"""

import contextlib
import functools
import itertools
import random
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import ray

from orcalike.cluster.ray.raydp_session import needs_restart
from orcalike.data.blocks import Readers
from orcalike.data.sources.ray.reading import object_store_bytes
from orcalike.errors import DataLost
from orcalike.patches.ray import calling_java, is_alive
from orcalike.patches.raydp import (
    EXECUTOR,
    Partition,
    cached_as_arrow,
    executor_heap,
    in_more_partitions,
)
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.timeouts import FETCH_TIMEOUT_S

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_MAX_PARTITION_BYTES = 512 * 2**20
_COPIES_ON_HEAP = 5  # that an executor makes of a partition while it hands it over
_ASSUMED_COMPRESSION = 8
_MAX_SPLITS = 3
_CHECK_EVERY_S = 1
_MERGED_BYTES = 4 * 2**20


@contextlib.contextmanager
def spark_to_ray(df: "DataFrame") -> Iterator[Readers]:
    """Computes `df` once, and gives a reader and a size for each partition, in their order.

    Spark keeps a copy until the block ends.
    """
    limit = _partition_limit(df)
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(cached_as_arrow(df, needs_restart))
        for attempt in range(_MAX_SPLITS):
            sizes = [partition.size for partition in cache.partitions]
            if max(sizes, default=0) <= limit:
                break
            # Ranges hold equal numbers of rows, not of bytes, so one split may not be enough.
            count = (4 * sum(sizes) // limit + 1) * 4**attempt
            finer = in_more_partitions(df, cache, count)
            cache = stack.enter_context(cached_as_arrow(finer, needs_restart))
        yield [(functools.partial(_fetch, part), part.size) for part in cache.partitions]


def _partition_limit(df: "DataFrame") -> int:
    """A partition crosses in one piece, which the heap and the object store must both hold."""
    context = df.sparkSession.sparkContext
    heap = executor_heap(context)
    cores = int(context.getConf().get("spark.executor.cores", "1"))
    limit = min(_MAX_PARTITION_BYTES, heap // (cores * _COPIES_ON_HEAP), object_store_bytes() // 4)
    compressed = context.getConf().get("spark.rdd.compress", "false").lower() == "true"
    return limit // _ASSUMED_COMPRESSION if compressed else limit


def _fetch(partition: Partition) -> Iterator[pa.Table]:
    """Any executor can hand a partition over. If that is lost, Spark computes it again first."""
    with calling_java():
        own = EXECUTOR + partition.executor
        streams = (_ask(name, partition) for name in itertools.chain([own], _other_executors(own)))
        stream = next((stream for stream in streams if stream is not None), None)
    if stream is None:
        raise DataLost(f"Spark's executor-{partition.executor}")
    batches = pa.ipc.open_stream(stream)
    for group in grouped_by_size(batches, _MERGED_BYTES, lambda batch: batch.nbytes):
        yield pa.Table.from_batches(group).replace_schema_metadata().combine_chunks()


def _ask(name: str, partition: Partition) -> bytes | None:
    """Returns `None` if that executor is dead. Ray would wait for ever for room to restart it."""
    try:
        executor = ray.get_actor(name)
        deadline = time.monotonic() + FETCH_TIMEOUT_S
        reply = executor.getRDDPartition.remote(*partition.request)
        while not ray.wait([reply], timeout=_CHECK_EVERY_S)[0] and time.monotonic() < deadline:
            if not is_alive(executor):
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
