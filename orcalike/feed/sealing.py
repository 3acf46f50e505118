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
from orcalike.errors import DataError, DataLost
from orcalike.feed.binding import no_rows
from orcalike.feed.cells import offsets_of
from orcalike.feed.checksum import Checksum, checksums_of, joined
from orcalike.feed.interleaving import interleave
from orcalike.feed.order import MIN_LANES, WINDOW_BYTES
from orcalike.feed.packing import pack
from orcalike.feed.slots import Binding, Slot, label_shape, merged_slots
from orcalike.feed.source import Block, Pieces, TableSource, as_arrow
from orcalike.feed.transforming import Transform
from orcalike.timeouts import FETCH_TIMEOUT_S

_MIN_CHUNK_BYTES = 256 * 2**10  # Ray keeps much smaller objects on the driver, where none spill
_STORE_SHARE = 0.5  # of the object store, that a table may fill and still be sure to stay in memory
_BLOCKS_IN_FLIGHT = 8
_SPILL_BURST_BYTES = 2**30
_SURVEY_BYTES = 32 * 2**20

Packer = Callable[[pa.Table], tuple[pa.Table, list[Slot]]]


@dataclass(frozen=True, kw_only=True)
class SealedTable:
    binding: Binding
    load: Callable[[int], pa.Table]  # a chunk, by its number
    offsets: np.ndarray  # the first row of each chunk, and then the number of rows
    size: int
    checksums: list[int]  # of each slot's values
    largest_piece: int = 0  # in bytes, of what can only be read whole
    transform: Transform | None = None  # with one, chunks hold its input and are not packed

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    def take(self, row_numbers: np.ndarray, threads: int = 1) -> pa.Table:
        """Copies the rows out, holding one chunk a thread at a time."""
        homes = np.searchsorted(self.offsets, row_numbers, side="right") - 1
        by_chunk = np.argsort(homes.astype(np.min_scalar_type(len(self.offsets))), kind="stable")
        numbers, starts = np.unique(homes[by_chunk], return_index=True)
        places = np.split(by_chunk, starts[1:])

        def part(number: int, wanted: np.ndarray) -> pa.Table:
            chunk = self.load(int(number))
            if chunk.num_rows != self.offsets[number + 1] - self.offsets[number]:
                raise DataError("A file gives other rows than when this call began. Keep it as is.")
            return chunk.take(row_numbers[wanted] - self.offsets[number])

        with ThreadPoolExecutor(threads) as pool:
            parts = pool.map(part, numbers, places) if threads > 1 else map(part, numbers, places)
            return interleave(parts, places, packed=self.transform is None)

    def packed(self, rows: pa.Table) -> tuple[pa.Table, Binding]:
        """Rows of its chunks, ready to become tensors."""
        if self.transform is None:
            return rows, self.binding
        packed, slots = pack(self.transform.apply(rows), self.binding.slots)
        return packed, self.binding.covering(map(_with_label_shape, slots))


@dataclass(frozen=True)
class _Report:
    slots: list[Slot] | None  # `None` where there was no row
    rows: list[int]
    size: int
    checksums: list[Checksum]


@contextlib.contextmanager
def sealed(
    source: TableSource, binding: Binding, context: Context, argument: str
) -> Iterator[SealedTable]:
    """Checks every row on the way, so that bad data is found before the first step.

    Pieces too large for memory are not stored: workers read them again as they train.
    """
    pieces = source.pieces(binding.columns)
    packer: Packer = functools.partial(pack, slots=binding.slots)
    if source.transform is not None:  # its rows are checked as they are read
        packer = functools.partial(
            _as_it_is, pack(source.head(binding.columns, 1), binding.slots)[1]
        )
    chunks: list[ray.ObjectRef] = []
    with contextlib.ExitStack() as stack:
        stack.callback(chunks.clear)  # a traceback may keep this frame, and with it the data
        with explaining_ray_failures(context, f"reading `{argument}`"):
            if pieces is not None and pieces.size > _total_store() * _STORE_SHARE:
                load: Callable[[int], pa.Table] = functools.partial(_reread, pieces, packer)
                reports = list(_in_turn(_survey_tasks(pieces, packer)))
            else:
                blocks = stack.enter_context(source.blocks(binding.columns))
                if isinstance(blocks, Generator):  # stops Ray Data when a row is refused
                    stack.callback(blocks.close)
                load = functools.partial(_fetch, chunks)
                reports = list(_in_turn(_pack_tasks(blocks, packer, context, chunks, argument)))
        seen = [report.slots for report in reports if report.slots is not None]
        if not seen:
            raise no_rows(argument)
        slots = map(_with_label_shape, functools.reduce(merged_slots, seen))
        yield SealedTable(
            binding=Binding(tuple(slots), binding.layout),
            load=load,
            offsets=offsets_of(np.array([rows for report in reports for rows in report.rows])),
            size=sum(report.size for report in reports),
            checksums=[
                one.value for one in functools.reduce(joined, (r.checksums for r in reports))
            ],
            largest_piece=pieces.largest if pieces else 0,
            transform=source.transform,
        )


def _as_it_is(slots: list[Slot], table: pa.Table) -> tuple[pa.Table, list[Slot]]:
    return table.take(np.arange(table.num_rows)), slots  # a slice would be stored with its whole


def _total_store() -> float:
    return ray.cluster_resources().get("object_store_memory", 0)


def _in_turn(tasks: Iterator["ray.ObjectRef"]) -> Iterator[_Report]:
    """Starts tasks only as earlier ones end, so that unpacked blocks do not pile up."""
    pending: collections.deque[ray.ObjectRef] = collections.deque()
    most_pending = int(ray.cluster_resources().get("CPU", 1))
    for task in tasks:
        pending.append(task)
        if len(pending) > most_pending:
            yield ray.get(pending.popleft(), timeout=FETCH_TIMEOUT_S)
    yield from ray.get(list(pending), timeout=FETCH_TIMEOUT_S)


def _pack_tasks(
    blocks: Iterator[Block],
    packer: Packer,
    context: Context,
    chunks: list["ray.ObjectRef"],
    argument: str,
) -> Iterator["ray.ObjectRef"]:
    memory = context.settings.shuffle_memory
    chunk_bytes = min(max(memory // MIN_LANES, _MIN_CHUNK_BYTES), WINDOW_BYTES)
    unspilled = _total_store() * _STORE_SHARE
    for block in blocks:
        if block.rows == 0:
            continue
        unspilled -= block.size
        if unspilled < 0 and context.started_ray:
            # Well ahead, because Ray spills in bursts, and leaves a half-written file for good.
            needed = int(min(_total_store(), _SPILL_BURST_BYTES)) + _BLOCKS_IN_FLIGHT * block.size
            context.scratch.check_room(needed, f"the rest of `{argument}`")
        count = min(max(-(-block.size // chunk_bytes), 1), block.rows)
        task = _pack_block.options(num_returns=count + 1, name="orcalike.pack")
        report, *packed = task.remote(block.ref, packer, count)
        chunks += packed
        yield report


def _survey_tasks(pieces: Pieces, packer: Packer) -> Iterator["ray.ObjectRef"]:
    shared = ray.put(pieces)
    a_task = max(pieces.count * _SURVEY_BYTES // max(pieces.size, 1), 1)
    for first in range(0, pieces.count, a_task):
        numbers = range(first, min(first + a_task, pieces.count))
        yield _survey.options(name="orcalike.survey").remote(shared, packer, numbers)


# No retries: rebuilding one chunk could mix rows of two runs of a query. All is read again.
@ray.remote(max_retries=0, **ANYWHERE)
def _pack_block(block: Any, packer: Packer, count: int) -> list[Any]:
    table = as_arrow(block)
    bounds = [table.num_rows * number // count for number in range(count + 1)]
    packed = [packer(table[bounds[n] : bounds[n + 1]]) for n in range(count)]
    return [_report(packed), *(chunk for chunk, _ in packed)]


@ray.remote(**ANYWHERE)
def _survey(pieces: Pieces, packer: Packer, numbers: range) -> _Report:
    tables = map(pieces.read, numbers)
    return _report(packer(table) if table.num_rows else (table, None) for table in tables)


def _report(packed: Iterable[tuple[pa.Table, list[Slot] | None]]) -> _Report:
    seen, rows, size = None, [], 0
    checksums: list[Checksum] = []
    for chunk, slots in packed:
        seen = merged_slots(seen, slots) if seen and slots else seen or slots
        rows.append(chunk.num_rows)
        size += chunk.nbytes
        checksums = joined(checksums, checksums_of(chunk))
    return _Report(seen, rows, size, checksums)


def _fetch(chunks: list["ray.ObjectRef"], number: int) -> pa.Table:
    try:
        return ray.get(chunks[number], timeout=FETCH_TIMEOUT_S)
    except ray.exceptions.RayError as error:
        raise DataLost(f"rows that a node held ({type(error).__name__})") from None


def _reread(pieces: Pieces, packer: Packer, number: int) -> pa.Table:
    table = pieces.read(number)
    return packer(table)[0] if table.num_rows else table


def _with_label_shape(slot: Slot) -> Slot:
    if slot.role != "label":
        return slot
    shape = label_shape(slot.subject, slot.shape, slot.port, integer=slot.dtype == "int64")
    return slot.shaped(tuple(size or 0 for size in shape))
