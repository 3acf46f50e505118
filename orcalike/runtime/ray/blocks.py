"""Blocks in Ray's object store, and Ray's tasks on them."""

import collections
import contextlib
import functools
import pickle
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray

from orcalike.cluster.budget import usable_cores
from orcalike.cluster.context import Context
from orcalike.cluster.ray import tasks
from orcalike.cluster.ray.nodes import live_node_ids, live_nodes, this_node_id
from orcalike.cluster.ray.raydp_session import runs_on_raydp
from orcalike.cluster.scratch import Scratch
from orcalike.cluster.settings import Settings
from orcalike.data.blocks import Block, BlockStore, Locality, OnNode, Readers, ReadFunction
from orcalike.data.sources.ray.reading import blocks_of, dataset_from_readers, object_store_bytes
from orcalike.data.sources.ray.sorting import sorted_blocks
from orcalike.data.sources.spark.staging import staged
from orcalike.patches.ray import pickled_untracked
from orcalike.patches.spark import is_connect
from orcalike.runtime.ray.flight import sent_to_ray
from orcalike.runtime.ray.raydp import spark_to_ray
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.references import Ref

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_SMALL_BYTES = 2**20
_EXACTLY_SMALL_BYTES = 2**30
_TASK_BYTES = 16 * 2**20
_MAX_TASK_BYTES = 256 * 2**20
_BLOCKS_IN_FLIGHT = 8
_FETCHES_AT_ONCE = 4  # or a node would start a process for every worker that asks
_SPILL_BURST_BYTES = 2**30


class RayLocality(Locality):
    """A task's result belongs to the process that asks for it, so the driver has no part in it."""

    def here(self) -> str:
        return this_node_id()

    def run_on(self, node: str, function: Callable[..., Any], *arguments: Any) -> Any:
        task = tasks.submit_on(node, function, *arguments, queue="fetch", at_once=_FETCHES_AT_ONCE)
        return task.get()


class RayBlocks(BlockStore):
    """The object store of one context's cluster."""

    locality = RayLocality()
    put = staticmethod(tasks.put)
    submit = staticmethod(tasks.submit)  # type: ignore[assignment]
    nodes = staticmethod(live_node_ids)
    sorted = staticmethod(sorted_blocks)

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def settings(self) -> Settings:
        return self._context.settings

    @property
    def scratch(self) -> Scratch:
        return self._context.scratch

    def capacity(self) -> tuple[float, int]:
        resources = ray.cluster_resources()
        return resources.get("object_store_memory", 0), int(resources.get("CPU", 1))

    def read(self, readers: Readers, *, exact: bool = False) -> Iterator[Block]:
        """A small table is read by plain tasks, which saves the seconds of starting Ray Data.

        It may be far larger if the sizes are exact, and each task's output is therefore bounded.
        """
        sizes = [size for _, size in readers]
        limit = min(_EXACTLY_SMALL_BYTES, object_store_bytes() // 8) if exact else _SMALL_BYTES
        if sum(sizes) > limit or max(sizes, default=0) > _MAX_TASK_BYTES:
            yield from blocks_of(dataset_from_readers(readers))
            return
        pending = collections.deque(
            tasks.submit(_read, [read for read, _ in group], results=2)
            for group in grouped_by_size(readers, _TASK_BYTES, lambda reader: reader[1])
        )
        try:
            while pending:
                table, measures = pending.popleft()
                yield Block(table, *measures.get())
        finally:
            for table, _ in pending:
                table.cancel()

    def readers_of(self, df: "DataFrame") -> contextlib.AbstractContextManager[Readers]:
        if runs_on_raydp(df.sparkSession):
            return spark_to_ray(df)
        if self._context.is_on_executors and not is_connect(df.sparkSession):
            return sent_to_ray(df)
        return staged(df, self.settings, self.scratch)

    def submit_on(self, function: Callable[..., Any], calls: list[OnNode]) -> list[Ref]:
        # A queue of their own, since they may wait for the rebuilding of another call's results.
        queue = uuid.uuid4().hex
        cores = max(max(map(usable_cores, live_nodes())), 1)
        return [
            tasks.submit_on(node, function, *arguments, queue=queue, at_once=cores)
            for node, arguments in calls
        ]

    def for_workers(self, references: list[Any]) -> list[Ref]:
        together = _PickledTogether(references.copy())
        return [_Untracked(together, number) for number in range(len(references))]

    def check_room(self, block: Block, argument: str) -> None:
        """Well ahead, because Ray spills in bursts, and leaves a half-written file for good."""
        if self._context.started_ray:
            needed = (
                int(min(self.capacity()[0], _SPILL_BURST_BYTES)) + _BLOCKS_IN_FLIGHT * block.size
            )
            self.scratch.check_room(needed, f"the rest of `{argument}`")

    def on_shutdown(self, close: Callable[[], None]) -> None:
        self._context.on_shutdown(close)


@dataclass
class _PickledTogether:
    """References that are pickled once, however often they are sent."""

    references: list[Ref]

    @functools.cached_property
    def pickled(self) -> list[bytes]:
        return pickled_untracked(self.references)


@dataclass(frozen=True, eq=False)
class _Untracked(Ref):
    """A reference that travels as bytes, which Ray does not track."""

    together: _PickledTogether
    number: int

    def get(self) -> Any:
        return self.together.references[self.number].get()

    def __reduce__(self) -> tuple[Any, ...]:
        return _PickledRef, (self.together.pickled[self.number],)


@dataclass(frozen=True)
class _PickledRef(Ref):
    """It is opened only if the block is needed."""

    content: bytes

    def get(self) -> Any:
        return pickle.loads(self.content).get()


def _read(readers: list[ReadFunction]) -> tuple[pa.Table, tuple[int, int]]:
    tables = [table for read in readers for table in read()]
    whole = pa.concat_tables(tables) if tables else pa.table({})
    return whole, (whole.num_rows, whole.nbytes)
