"""Reads a table once into small, ordered, packed blocks."""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.interleaving import interleave
from orcalike.data.batches.shuffle import MIN_WINDOWS, WINDOW_BYTES
from orcalike.data.blocks import Block, BlockStore, fetch
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.checksum import as_text, joined
from orcalike.data.columns.flat_values import offsets_of
from orcalike.data.columns.mapping import Binding, ColumnMapping, merged_mappings
from orcalike.data.columns.pack_task import Packer, PackReport, as_it_is, pack_block, report_on
from orcalike.data.columns.packing import concatenate, pack
from orcalike.data.sources.base import LazyBlocks, TableSource
from orcalike.data.sources.transform import Transform
from orcalike.errors import DataError, DataLost
from orcalike.utils.references import Ref

_MIN_PACKED_BYTES = 256 * 2**10  # Ray keeps much smaller objects on the driver, where none spill
_STORE_FRACTION = 0.5  # of the store, that a table may fill and be sure to stay in memory
_REBUILDS = 16  # of one block, each after the death of its node
_HELD_ROWS = "rows that a node held"
_SURVEY_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class MaterializedTable:
    """A table that has been read and checked once, from which any worker can take any rows."""

    binding: Binding
    offsets: np.ndarray  # the first row of each block, and then the number of rows
    load: Callable[[int], pa.Table] = ().__getitem__  # a block, by its number
    size: int = 0
    checksums: str = ""  # of the tensors
    largest_block: int = 0  # in bytes, of what can only be read whole
    transform: Transform | None = None  # with one, blocks hold its input and are not packed

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    def take(self, row_numbers: np.ndarray, threads: int = 1) -> pa.Table:
        """Copies the rows out, holding one block a thread at a time."""
        if len(self.offsets) == 2:
            return self.checked_block(0).take(row_numbers)
        homes = np.searchsorted(self.offsets, row_numbers, side="right") - 1
        by_block = np.argsort(homes.astype(np.min_scalar_type(len(self.offsets))), kind="stable")
        numbers, starts = np.unique(homes[by_block], return_index=True)
        places = np.split(by_block, starts[1:])

        def part(number: int, wanted: np.ndarray) -> pa.Table:
            return self.checked_block(int(number)).take(row_numbers[wanted] - self.offsets[number])

        with ThreadPoolExecutor(threads) as pool:
            parts = pool.map(part, numbers, places) if threads > 1 else map(part, numbers, places)
            return interleave(parts, places, packed=self.transform is None)

    def in_one_block(self) -> "MaterializedTable":
        """A copy in this process's memory, from which rows are taken in a third of the time."""
        whole = concatenate(list(map(self.load, range(len(self.offsets) - 1)))).combine_chunks()
        return replace(self, load=[whole].__getitem__, offsets=np.array([0, self.rows]))

    def lasting(self) -> "MaterializedTable":
        """A copy that holds its blocks beyond the end of `materialize`."""
        assert isinstance(self.load, StoredBlocks)
        return replace(self, load=replace(self.load))

    def packed(self, rows: pa.Table, seeds: np.ndarray | None = None) -> tuple[pa.Table, Binding]:
        """Rows of its blocks, ready to become tensors. Those to train on come with seeds."""
        if self.transform is None:
            return rows, self.binding
        packed, mappings = pack(self.transform.apply(rows, seeds), self.binding.mappings)
        return packed, self.binding.covering(map(ColumnMapping.aligned, mappings))

    def checked_block(self, number: int) -> pa.Table:
        block = self.load(number)
        if block.num_rows != self.offsets[number + 1] - self.offsets[number]:
            raise DataError("A file has changed during this call. Leave it unchanged.")
        return block


@dataclass
class StoredBlocks:
    """Calling it fetches the block of that number. The blocks last as long as it has them."""

    references: Sequence[Ref] = ()
    digests: Sequence[int] = ()  # from the first reading

    def __call__(self, number: int) -> pa.Table:
        digest, block = fetch(self.references[number], _HELD_ROWS)
        if digest != self.digests[number]:
            raise DataLost(f"{_HELD_ROWS}, for which their source now gives others")
        return block


@contextlib.contextmanager
def materialize(
    source: TableSource, binding: Binding, store: BlockStore, argument: str
) -> Iterator[MaterializedTable]:
    """Checks every row on the way, so that bad data is found before the first step.

    Files that are too large for memory are not stored. Workers read them again as they train.
    """
    lazy_blocks = source.lazy_blocks(binding.columns)
    packer: Packer = functools.partial(pack, mappings=binding.mappings)
    if source.transform is not None:  # its rows are checked as they are read
        packer = functools.partial(as_it_is, packer(source.head(binding.columns, 1))[1])
    memory, cores = store.capacity()
    packed: list[Ref] = []
    stored = StoredBlocks()
    with contextlib.ExitStack() as stack:
        # A traceback may keep this frame, and with it the data.
        stack.callback(packed.clear)
        stack.callback(setattr, stored, "references", ())
        with explaining_task_failures(f"reading `{argument}`"):
            if lazy_blocks is not None and lazy_blocks.size > memory * _STORE_FRACTION:
                load: Callable[[int], pa.Table] = functools.partial(_reread, lazy_blocks, packer)
                tasks = _survey_tasks(lazy_blocks, packer, store)
            else:
                blocks = stack.enter_context(source.blocks(binding.columns, store))
                if isinstance(blocks, Generator):  # stops Ray Data when a row is refused
                    stack.callback(blocks.close)
                load = stored
                tasks = _pack_tasks(blocks, packer, store, packed, argument)
            reports = list(_in_turn(tasks, cores))
        stored.references = store.for_workers(packed.copy())
        stored.digests = [report.digest for report in reports for _ in report.rows]
        seen = [report.mappings for report in reports if report.mappings is not None]
        if not seen:
            raise no_rows(argument)
        mappings = map(ColumnMapping.aligned, functools.reduce(merged_mappings, seen))
        checksums = functools.reduce(joined, (report.checksums for report in reports))
        yield MaterializedTable(
            binding=Binding(tuple(mappings), binding.layout),
            load=load,
            offsets=offsets_of(np.array([rows for report in reports for rows in report.rows])),
            size=sum(report.size for report in reports),
            checksums=as_text(checksums),
            largest_block=lazy_blocks.largest if lazy_blocks else 0,
            transform=source.transform,
        )


def _in_turn(tasks: Iterator[Ref], at_once: int) -> Iterator[PackReport]:
    """Starts tasks only as earlier ones end, so that unpacked blocks do not pile up."""
    pending: collections.deque[Ref] = collections.deque()
    for task in tasks:
        pending.append(task)
        if len(pending) > at_once:
            yield pending.popleft().get()
    yield from (task.get() for task in pending)


def _pack_tasks(
    blocks: Iterator[Block], packer: Packer, store: BlockStore, outputs: list[Ref], argument: str
) -> Iterator[Ref]:
    window_bytes = store.settings.shuffle_memory // MIN_WINDOWS
    packed_bytes = min(max(window_bytes, _MIN_PACKED_BYTES), WINDOW_BYTES)
    unspilled = store.capacity()[0] * _STORE_FRACTION
    for block in blocks:
        if block.rows == 0:
            continue
        unspilled -= block.size
        if unspilled < 0:
            store.check_room(block, argument)
        count = min(max(-(-block.size // packed_bytes), 1), block.rows)
        report, *packed = store.submit(
            pack_block, block.ref, packer, count, results=count + 1, rebuilds=_REBUILDS
        )
        outputs += packed
        yield report


def _survey_tasks(lazy_blocks: LazyBlocks, packer: Packer, store: BlockStore) -> Iterator[Ref]:
    shared = store.put(lazy_blocks)
    a_task = max(lazy_blocks.count * _SURVEY_BYTES // max(lazy_blocks.size, 1), 1)
    for first in range(0, lazy_blocks.count, a_task):
        numbers = range(first, min(first + a_task, lazy_blocks.count))
        yield from store.submit(_survey, shared, packer, numbers)


def _survey(lazy_blocks: LazyBlocks, packer: Packer, numbers: range) -> PackReport:
    tables = map(lazy_blocks.read, numbers)
    return report_on(packer(table) if table.num_rows else (table, None) for table in tables)


def _reread(lazy_blocks: LazyBlocks, packer: Packer, number: int) -> pa.Table:
    table = lazy_blocks.read(number)
    return packer(table)[0] if table.num_rows else table
