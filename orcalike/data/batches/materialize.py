"""Reads a table once into small, ordered, packed blocks, and gives their manifest."""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.blocks import Block, BlockStore, fetch
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.checksum import as_text, joined
from orcalike.data.columns.mapping import Binding, ColumnMapping, merged_mappings
from orcalike.data.columns.pack_task import (
    Packer,
    PackReport,
    as_it_is,
    pack_block,
    packed_or_blamed,
    report_on,
)
from orcalike.data.columns.packing import pack
from orcalike.data.sources.base import LazyBlocks, TableSource
from orcalike.errors import DataLost
from orcalike.utils.references import Ref

_PACKED_BYTES = 4 * 2**20
_STORE_FRACTION = 0.5  # of the store, that a table may fill and be sure to stay in memory
_REBUILDS = 16  # of one block, each after the death of its node
_HELD_ROWS = "rows that a node held"
_SURVEY_BYTES = 32 * 2**20

T = TypeVar("T")
_Read = Callable[[], pa.Table]


@dataclass
class StoredBlock:
    """Calling it gets the block, which lasts as long as it has the reference."""

    reference: Ref | None
    digest: int  # from the first reading

    def __call__(self) -> pa.Table:
        assert self.reference is not None, "the table has been closed"
        digest, block = fetch(self.reference, _HELD_ROWS)
        if digest != self.digest:
            raise DataLost(f"{_HELD_ROWS}, for which their source now gives others")
        return block


@contextlib.contextmanager
def materialize(
    source: TableSource, binding: Binding, store: BlockStore, argument: str
) -> Iterator[Manifest]:
    """Checks every row on the way, so that bad data is found before the first step.

    Small files that are too many for memory are not stored. Each worker reads its own again.
    """
    packer: Packer = functools.partial(pack, mappings=binding.mappings)
    if source.transform is not None:  # its rows are checked as they are read
        packer = functools.partial(as_it_is, packer(source.head(binding.columns, 1))[1])
    files = source.lazy_blocks(binding.columns)
    if files is not None and are_too_many(files, store):
        packer = functools.partial(packed_or_blamed, packer, argument=argument)
        with explaining_task_failures(f"reading `{argument}`"):
            reports = list(surveyed(files, _survey, packer, store))
        reads = [functools.partial(_reread, read, packer) for read in files.reads]
        table = _manifest(reads, reports, binding, store, argument)
        yield replace(table, transform=source.transform, is_in_files=True)
        return
    with (
        open_blocks(source, binding, store, argument) as blocks,
        stored(blocks, packer, binding, store, argument) as table,
    ):
        yield replace(table, transform=source.transform)


def are_too_many(files: LazyBlocks, store: BlockStore) -> bool:
    return files.size > store.capacity()[0] * _STORE_FRACTION


@contextlib.contextmanager
def open_blocks(
    source: TableSource, binding: Binding, store: BlockStore, argument: str
) -> Iterator[Iterator[Block]]:
    with contextlib.ExitStack() as stack:
        with explaining_task_failures(f"reading `{argument}`"):
            blocks = stack.enter_context(closing_blocks(source, binding.columns, store))
        yield blocks


@contextlib.contextmanager
def closing_blocks(
    source: TableSource, columns: Sequence[str], store: BlockStore
) -> Iterator[Iterator[Block]]:
    """Stops Ray Data if they are not read to the end, as when a row is refused."""
    with source.blocks(columns, store) as blocks, contextlib.ExitStack() as stack:
        if isinstance(blocks, Generator):
            stack.callback(blocks.close)
        yield blocks


@contextlib.contextmanager
def stored(
    blocks: Iterator[Block], packer: Packer, binding: Binding, store: BlockStore, argument: str
) -> Iterator[Manifest]:
    """Packs the blocks into small ones, which it holds while the context lasts."""
    packed: list[Ref] = []
    reads: list[StoredBlock] = []
    try:
        with explaining_task_failures(f"reading `{argument}`"):
            tasks = _pack_tasks(blocks, packer, store, packed, argument)
            reports = list(in_turn(tasks, store))
        digests = [report.digest for report in reports for _ in report.rows]
        reads += map(StoredBlock, store.for_workers(packed), digests)
        yield _manifest(reads, reports, binding, store, argument)
    finally:
        _release(packed, reads)


def _manifest(
    reads: Sequence[_Read],
    reports: list[PackReport],
    binding: Binding,
    store: BlockStore,
    argument: str,
) -> Manifest:
    seen = [report.mappings for report in reports if report.mappings is not None]
    if not seen:
        raise no_rows(argument)
    mappings = map(ColumnMapping.aligned, functools.reduce(merged_mappings, seen))
    return Manifest(
        binding=binding.with_mappings(mappings),
        entries=_entries(reads, reports),
        size=sum(report.size for report in reports),
        checksums=as_text(functools.reduce(joined, (report.checksums for report in reports))),
        locality=store.locality,
    )


def _release(packed: list[Ref], reads: list[StoredBlock]) -> None:
    """A traceback may keep the manifest, which must not keep the data."""
    packed.clear()
    for block in reads:
        block.reference = None


def _entries(reads: Sequence[_Read], reports: list[PackReport]) -> list[Entry]:
    facts = [(rows, report.node) for report in reports for rows in report.rows]
    return [Entry(read, *own) for read, own in zip(reads, facts, strict=True) if own[0]]


def in_turn(tasks: Iterator[Ref], store: BlockStore) -> Iterator[Any]:
    return (task.get() for task in started_ahead(tasks, store))


def started_ahead(tasks: Iterator[T], store: BlockStore) -> Iterator[T]:
    """Starts tasks only as earlier ones are taken, so that unpacked blocks do not pile up."""
    at_once = store.capacity()[1]
    pending: collections.deque[T] = collections.deque()
    for task in tasks:
        pending.append(task)
        if len(pending) > at_once:
            yield pending.popleft()
    yield from pending


def _pack_tasks(
    blocks: Iterator[Block], packer: Packer, store: BlockStore, outputs: list[Ref], argument: str
) -> Iterator[Ref]:
    unspilled = store.capacity()[0] * _STORE_FRACTION
    here = store.locality.here
    for block in blocks:
        if block.rows == 0:
            continue
        unspilled -= block.size
        if unspilled < 0:
            store.check_room(block, argument)
        count = min(max(-(-block.size // _PACKED_BYTES), 1), block.rows)
        arguments = block.ref, packer, count, argument, here
        report, *packed = store.submit(
            pack_block, *arguments, results=count + 1, rebuilds=_REBUILDS
        )
        outputs += packed
        yield report


def surveyed(
    files: LazyBlocks, survey: Callable[[T, Sequence[_Read]], Any], check: T, store: BlockStore
) -> Iterator[Any]:
    """The results of tasks that each get `check` and some of the files, in their order."""
    a_task = max(len(files.reads) * _SURVEY_BYTES // max(files.size, 1), 1)
    groups = (files.reads[first : first + a_task] for first in range(0, len(files.reads), a_task))
    return in_turn((store.submit(survey, check, reads)[0] for reads in groups), store)


def _survey(packer: Packer, reads: Sequence[_Read]) -> PackReport:
    tables = (read() for read in reads)
    return report_on(packer(table) if table.num_rows else (table, None) for table in tables)


def _reread(read: _Read, packer: Packer) -> pa.Table:
    table = read()
    return packer(table)[0] if table.num_rows else table
