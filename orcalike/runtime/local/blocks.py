"""Blocks in this process. Beyond a limit they are in files, which the kernel pages in and out."""

import atexit
import contextlib
import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.cluster.scratch import Scratch
from orcalike.cluster.settings import MEMORY_FRACTION, Settings, running_context
from orcalike.data.batches.interleaving import interleave
from orcalike.data.blocks import Block, BlockStore, Readers
from orcalike.data.columns.flat_values import offsets_of
from orcalike.data.sources.sorting import ROW_NUMBER
from orcalike.data.sources.spark.staging import is_on_this_machine, staged
from orcalike.patches.spark import collect
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.references import Ref

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_IN_MEMORY_BYTES = 2**30
_BLOCK_BYTES = 16 * 2**20


@dataclass(frozen=True, eq=False)
class LocalRef(Ref):
    """A value in this process."""

    value: Any

    def get(self) -> Any:
        return self.value


class LocalBlocks(BlockStore):
    """It follows the settings of `orcalike.init`, if that has been called."""

    def __init__(self) -> None:
        self._in_memory: weakref.WeakKeyDictionary[Ref, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    @property
    def settings(self) -> Settings:
        context = running_context()
        return context.settings if context else Settings()

    @property
    def scratch(self) -> Scratch:
        context = running_context()
        return context.scratch if context else _own_scratch()

    def capacity(self) -> tuple[float, int]:
        return psutil.virtual_memory().total * MEMORY_FRACTION, 1

    def put(self, value: Any) -> Ref:
        """Tables count towards the limit, also inside a tuple."""
        parts = value if type(value) is tuple else (value,)
        size = sum(part.nbytes for part in parts if isinstance(part, pa.Table))
        with self._lock:
            if not size or size + sum(self._in_memory.values()) <= _IN_MEMORY_BYTES:
                reference = LocalRef(value)
                self._in_memory[reference] = size
                return reference
        mapped = tuple(self._mapped(x) if isinstance(x, pa.Table) else x for x in parts)
        return LocalRef(mapped if parts is value else mapped[0])

    def submit(
        self, function: Callable[..., Any], *arguments: Any, results: int = 1, rebuilds: int = 3
    ) -> list[Ref]:
        result = function(*(one.get() if isinstance(one, Ref) else one for one in arguments))
        return list(map(self.put, result if results > 1 else [result]))

    def read(self, readers: Readers, *, exact: bool = False) -> Iterator[Block]:
        tables = (table for read, _ in readers for table in read())
        for group in grouped_by_size(tables, _BLOCK_BYTES, lambda table: table.nbytes):
            table = pa.concat_tables(group)
            yield Block(LocalRef(table), table.num_rows, table.nbytes)

    def sorted(self, blocks: Sequence[Block], keys: Sequence[str]) -> Iterator[Block]:
        """Only the keys must fit in memory. Arrow's own `take` would first join all blocks.

        Each block is made when it is asked for, so the sorted table need never be whole.
        """
        # Arrow's sort is stable, so the row numbers can make room.
        tables = [block.ref.get().drop_columns(ROW_NUMBER) for block in blocks]
        del blocks
        firsts = offsets_of(np.array([len(table) for table in tables])).tolist()
        order = _order_of(tables, keys)
        pa.default_memory_pool().release_unused()  # the joined keys
        count = min(-(-sum(table.nbytes for table in tables) // _BLOCK_BYTES), len(order))
        for rows in np.array_split(order, max(count, 1)):
            by_block = np.argsort(rows)
            places = np.split(by_block, np.searchsorted(rows[by_block], firsts[1:-1]))
            sources = zip(tables, places, firsts, strict=False)
            parts = (source.take(rows[own] - first) for source, own, first in sources)
            table = interleave(parts, places, packed=False)
            yield Block(self.put(table), table.num_rows, table.nbytes)

    def readers_of(self, df: "DataFrame") -> contextlib.AbstractContextManager[Readers]:
        """Through files where Spark has a place for them, since it limits what it collects."""
        if self.settings.staging_dir or is_on_this_machine(df.sparkSession):
            return staged(df, self.settings, self.scratch)
        tables = [pa.Table.from_batches([batch]) for batch in collect(df)]
        return contextlib.nullcontext([(lambda: tables, sum(x.nbytes for x in tables))])

    def _mapped(self, table: pa.Table) -> pa.Table:
        self.scratch.check_room(table.nbytes, "the rest of the table")
        with tempfile.NamedTemporaryFile(dir=self.scratch.path) as file:
            with pa.ipc.new_stream(file.name, table.schema) as writer:
                writer.write_table(table)
            with pa.memory_map(file.name) as content:
                return pa.ipc.open_stream(content).read_all()


def _order_of(tables: list[pa.Table], keys: Sequence[str]) -> np.ndarray:
    columns = pa.concat_tables(table.select(keys) for table in tables).combine_chunks()
    order = pc.sort_indices(columns, [(key, "ascending") for key in keys])
    del columns
    return order.cast(pa.from_numpy_dtype(np.min_scalar_type(len(order)))).to_numpy()


@functools.cache
def _own_scratch() -> Scratch:
    scratch = Scratch(None)
    atexit.register(scratch.__exit__)
    return scratch
