"""Reads a table once into small, ordered, packed chunks in Ray's object store."""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from orcalike.cluster.context import Context
from orcalike.cluster.failures import explaining_ray_failures
from orcalike.cluster.ray_session import ANYWHERE
from orcalike.data.batches.interleaving import interleave
from orcalike.data.batches.shuffle import MIN_LANES, WINDOW_BYTES
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.checksum import Checksum, checksums_of, joined
from orcalike.data.columns.flat_values import offsets_of
from orcalike.data.columns.mapping import Binding, ColumnMapping, label_shape, merged_mappings
from orcalike.data.columns.packing import pack
from orcalike.data.sources.base import Block, LazyBlocks, TableSource, as_arrow
from orcalike.data.sources.transform import Transform
from orcalike.errors import DataError, DataLost
from orcalike.utils.timeouts import FETCH_TIMEOUT_S

_MIN_PACKED_BYTES = 256 * 2**10  # Ray keeps much smaller objects on the driver, where none spill
_STORE_SHARE = 0.5  # of the object store, that a table may fill and still be sure to stay in memory
_BLOCKS_IN_FLIGHT = 8
_SPILL_BURST_BYTES = 2**30
_SURVEY_BYTES = 32 * 2**20

Packer = Callable[[pa.Table], tuple[pa.Table, list[ColumnMapping]]]


@dataclass(frozen=True, kw_only=True)
class MaterializedTable:
    binding: Binding
    load: Callable[[int], pa.Table]  # a chunk, by its number
    offsets: np.ndarray  # the first row of each chunk, and then the number of rows
    size: int
    checksums: list[int]  # of each slot's values
    largest_block: int = 0  # in bytes, of what can only be read whole
    transform: Transform | None = None  # with one, chunks hold its input and are not packed

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    def take(self, row_numbers: np.ndarray, threads: int = 1) -> pa.Table:
        """Copies the rows out, holding one chunk a thread at a time."""
        homes = np.searchsorted(self.offsets, row_numbers, side="right") - 1
        by_block = np.argsort(homes.astype(np.min_scalar_type(len(self.offsets))), kind="stable")
        numbers, starts = np.unique(homes[by_block], return_index=True)
        places = np.split(by_block, starts[1:])

        def part(number: int, wanted: np.ndarray) -> pa.Table:
            packed_block = self.load(int(number))
            if packed_block.num_rows != self.offsets[number + 1] - self.offsets[number]:
                raise DataError("A file gives other rows than when this call began. Keep it as is.")
            return packed_block.take(row_numbers[wanted] - self.offsets[number])

        with ThreadPoolExecutor(threads) as pool:
            parts = pool.map(part, numbers, places) if threads > 1 else map(part, numbers, places)
            return interleave(parts, places, packed=self.transform is None)

    def packed(self, rows: pa.Table) -> tuple[pa.Table, Binding]:
        """Rows of its chunks, ready to become tensors."""
        if self.transform is None:
            return rows, self.binding
        packed, mappings = pack(self.transform.apply(rows), self.binding.mappings)
        return packed, self.binding.covering(map(_with_label_shape, mappings))


@dataclass(frozen=True)
class _Report:
    mappings: list[ColumnMapping] | None  # `None` where there was no row
    rows: list[int]
    size: int
    checksums: list[Checksum]


@contextlib.contextmanager
def materialize(
    source: TableSource, binding: Binding, context: Context, argument: str
) -> Iterator[MaterializedTable]:
    """Checks every row on the way, so that bad data is found before the first step.

    Pieces too large for memory are not stored: workers read them again as they train.
    """
    lazy_blocks = source.lazy_blocks(binding.columns)
    packer: Packer = functools.partial(pack, mappings=binding.mappings)
    if source.transform is not None:  # its rows are checked as they are read
        packer = functools.partial(
            _as_it_is, pack(source.head(binding.columns, 1), binding.mappings)[1]
        )
    packed_blocks: list[ray.ObjectRef] = []
    with contextlib.ExitStack() as stack:
        stack.callback(packed_blocks.clear)  # a traceback may keep this frame, and with it the data
        with explaining_ray_failures(context, f"reading `{argument}`"):
            if lazy_blocks is not None and lazy_blocks.size > _total_store() * _STORE_SHARE:
                load: Callable[[int], pa.Table] = functools.partial(_reread, lazy_blocks, packer)
                reports = list(_in_turn(_survey_tasks(lazy_blocks, packer)))
            else:
                blocks = stack.enter_context(source.blocks(binding.columns))
                if isinstance(blocks, Generator):  # stops Ray Data when a row is refused
                    stack.callback(blocks.close)
                load = functools.partial(_fetch, packed_blocks)
                reports = list(
                    _in_turn(_pack_tasks(blocks, packer, context, packed_blocks, argument))
                )
        seen = [report.mappings for report in reports if report.mappings is not None]
        if not seen:
            raise no_rows(argument)
        mappings = map(_with_label_shape, functools.reduce(merged_mappings, seen))
        yield MaterializedTable(
            binding=Binding(tuple(mappings), binding.layout),
            load=load,
            offsets=offsets_of(np.array([rows for report in reports for rows in report.rows])),
            size=sum(report.size for report in reports),
            checksums=[
                one.value for one in functools.reduce(joined, (r.checksums for r in reports))
            ],
            largest_block=lazy_blocks.largest if lazy_blocks else 0,
            transform=source.transform,
        )


def _as_it_is(
    mappings: list[ColumnMapping], table: pa.Table
) -> tuple[pa.Table, list[ColumnMapping]]:
    return table.take(np.arange(table.num_rows)), mappings  # a slice would be stored with its whole


def _total_store() -> float:
    return ray.cluster_resources().get("object_store_memory", 0)


def _in_turn(tasks: Iterator["ray.ObjectRef"]) -> Iterator[_Report]:
    """Starts tasks only as earlier ones end, so that unpacked blocks do not pile up."""
    pending: collections.deque[ray.ObjectRef] = collections.deque()
    max_pending = int(ray.cluster_resources().get("CPU", 1))
    for task in tasks:
        pending.append(task)
        if len(pending) > max_pending:
            yield ray.get(pending.popleft(), timeout=FETCH_TIMEOUT_S)
    yield from ray.get(list(pending), timeout=FETCH_TIMEOUT_S)


def _pack_tasks(
    blocks: Iterator[Block],
    packer: Packer,
    context: Context,
    packed_blocks: list["ray.ObjectRef"],
    argument: str,
) -> Iterator["ray.ObjectRef"]:
    memory = context.settings.shuffle_memory
    packed_bytes = min(max(memory // MIN_LANES, _MIN_PACKED_BYTES), WINDOW_BYTES)
    unspilled = _total_store() * _STORE_SHARE
    for block in blocks:
        if block.rows == 0:
            continue
        unspilled -= block.size
        if unspilled < 0 and context.started_ray:
            # Well ahead, because Ray spills in bursts, and leaves a half-written file for good.
            needed = int(min(_total_store(), _SPILL_BURST_BYTES)) + _BLOCKS_IN_FLIGHT * block.size
            context.scratch.check_room(needed, f"the rest of `{argument}`")
        count = min(max(-(-block.size // packed_bytes), 1), block.rows)
        task = _pack_block.options(num_returns=count + 1, name="orcalike.pack")
        report, *packed = task.remote(block.ref, packer, count)
        packed_blocks += packed
        yield report


def _survey_tasks(lazy_blocks: LazyBlocks, packer: Packer) -> Iterator["ray.ObjectRef"]:
    shared = ray.put(lazy_blocks)
    a_task = max(lazy_blocks.count * _SURVEY_BYTES // max(lazy_blocks.size, 1), 1)
    for first in range(0, lazy_blocks.count, a_task):
        numbers = range(first, min(first + a_task, lazy_blocks.count))
        yield _survey.options(name="orcalike.survey").remote(shared, packer, numbers)


# No retries: rebuilding one chunk could mix rows of two runs of a query. All is read again.
@ray.remote(max_retries=0, **ANYWHERE)
def _pack_block(block: Any, packer: Packer, count: int) -> list[Any]:
    table = as_arrow(block)
    bounds = [table.num_rows * number // count for number in range(count + 1)]
    packed = [packer(table[bounds[n] : bounds[n + 1]]) for n in range(count)]
    return [_report(packed), *(packed_block for packed_block, _ in packed)]


@ray.remote(**ANYWHERE)
def _survey(lazy_blocks: LazyBlocks, packer: Packer, numbers: range) -> _Report:
    tables = map(lazy_blocks.read, numbers)
    return _report(packer(table) if table.num_rows else (table, None) for table in tables)


def _report(packed: Iterable[tuple[pa.Table, list[ColumnMapping] | None]]) -> _Report:
    seen, rows, size = None, [], 0
    checksums: list[Checksum] = []
    for packed_block, mappings in packed:
        seen = merged_mappings(seen, mappings) if seen and mappings else seen or mappings
        rows.append(packed_block.num_rows)
        size += packed_block.nbytes
        checksums = joined(checksums, checksums_of(packed_block))
    return _Report(seen, rows, size, checksums)


def _fetch(packed_blocks: list["ray.ObjectRef"], number: int) -> pa.Table:
    try:
        return ray.get(packed_blocks[number], timeout=FETCH_TIMEOUT_S)
    except ray.exceptions.RayError as error:
        raise DataLost(f"rows that a node held ({type(error).__name__})") from None


def _reread(lazy_blocks: LazyBlocks, packer: Packer, number: int) -> pa.Table:
    table = lazy_blocks.read(number)
    return packer(table)[0] if table.num_rows else table


def _with_label_shape(mapping: ColumnMapping) -> ColumnMapping:
    if mapping.role != "label":
        return mapping
    shape = label_shape(
        mapping.subject, mapping.shape, mapping.spec, integer=mapping.dtype == "int64"
    )
    return mapping.shaped(tuple(size or 0 for size in shape))
