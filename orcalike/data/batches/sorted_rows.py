"""Packs a table's single rows and has them sorted by their keys, for groups and windows."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.materialize import open_blocks, stored
from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.lists import check_has_no_null, packed_groups, packed_rows
from orcalike.data.columns.mapping import Binding, ColumnMapping, merged_mappings
from orcalike.data.columns.pack_task import as_arrow, as_it_is, packed_or_blamed
from orcalike.data.columns.packing import Packed
from orcalike.data.sources import sorting
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.transform import Transform
from orcalike.utils.references import Ref


@contextlib.contextmanager
def sorted_rows(
    source: TableSource, binding: Binding, keys: int, store: BlockStore, argument: str
) -> Iterator[tuple[Iterator[Block], list[ColumnMapping]]]:
    """The last so many mappings are the keys. A transform is applied once, on the way."""
    with open_blocks(source, binding, store, argument) as blocks:
        with explaining_task_failures(f"reading `{argument}`"):
            packed, mappings = _packed_blocks(blocks, source.transform, binding, keys, store)
        if not packed:
            raise no_rows(argument)
        names = [str(number) for number in range(len(mappings))[-keys:]]
        with explaining_task_failures(f"sorting `{argument}`"):
            in_order = store.sorted(packed, names)
        del packed
        yield in_order, mappings


def _packed_blocks(
    blocks: Iterator[Block],
    transform: Transform | None,
    binding: Binding,
    keys: int,
    store: BlockStore,
) -> tuple[list[Block], list[ColumnMapping]]:
    tasks = []
    first_row = 0
    ahead = store.capacity()[1]
    for block in (block for block in blocks if block.rows):
        tasks.append(store.submit(_pack, block.ref, transform, binding, keys, first_row, results=2))
        first_row += block.rows
        if len(tasks) > ahead:  # so that a bad row ends the reading
            tasks[-ahead - 1][1].get()
    return _results_of(tasks)


def _pack(
    block: Any, transform: Transform | None, binding: Binding, keys: int, first_row: int
) -> list[Any]:
    packer = functools.partial(packed_with_keys, transform=transform, binding=binding, keys=keys)
    packed, mappings = packed_or_blamed(packer, as_arrow(block), None)
    packed = sorting.numbered(packed, first_row)
    return [packed, (packed.num_rows, packed.nbytes, mappings)]


def packed_with_keys(
    table: pa.Table, transform: Transform | None, binding: Binding, keys: int
) -> Packed:
    """Single rows after the transform. The last so many columns are keys, which have no null."""
    raw = table
    if transform is not None:
        table = pa.concat_tables(transform.applied_in_slices(table), promote_options="permissive")
    packed, mappings = packed_rows(table, binding, raw)
    for column, mapping in zip(packed.columns[-keys:], mappings[-keys:], strict=True):
        check_has_no_null(column, mapping.spec.name)
    return packed, mappings


@contextlib.contextmanager
def materialize_groups(
    source: TableSource, binding: Binding, key: ColumnMapping, store: BlockStore, argument: str
) -> Iterator[Manifest]:
    """A table with a row for each group, in the order of their keys."""
    with sorted_rows(source, binding.with_keys([key]), 1, store, argument) as (blocks, mappings):
        with explaining_task_failures(f"grouping `{argument}`"):
            groups, mappings = _grouped(list(blocks), mappings, binding, store)
        packer = functools.partial(as_it_is, mappings)
        with stored(iter(groups), packer, binding, store, argument) as table:
            groups.clear()
            yield table


def _grouped(
    blocks: list[Block], mappings: list[ColumnMapping], binding: Binding, store: BlockStore
) -> tuple[list[Block], list[ColumnMapping]]:
    key = str(len(binding.mappings))
    whole = sorting.with_whole_keys(blocks, key, store.submit)
    return _results_of(
        [store.submit(_as_groups, x.ref, key, mappings, binding, results=2) for x in whole]
    )


def _results_of(tasks: list[list[Ref]]) -> tuple[list[Block], list[ColumnMapping]]:
    """Each task gives a table, and then its rows, its size and the mappings that have seen it."""
    reports = [report.get() for _, report in tasks]
    blocks = [Block(task[0], *report[:2]) for task, report in zip(tasks, reports, strict=True)]
    seen = [mappings for *_, mappings in reports]
    return blocks, functools.reduce(merged_mappings, seen) if seen else []


def _as_groups(
    rows: pa.Table, key: str, mappings: Sequence[ColumnMapping], binding: Binding
) -> list[Any]:
    keys, _, sizes = sorting.equal_runs(rows[key])
    groups, seen = packed_groups((rows, list(mappings)), binding, sizes, keys)
    return [groups, (groups.num_rows, groups.nbytes, seen)]
