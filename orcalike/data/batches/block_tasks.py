"""Computes something of each block of a table, in tasks on the nodes that hold them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from more_itertools import split_into

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.tensors import to_dense
from orcalike.data.blocks import BlockStore, OnNode
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.mapping import ColumnMapping, merged_mappings
from orcalike.data.columns.pack_task import packed_or_blamed
from orcalike.data.columns.packing import Packed, pack
from orcalike.data.columns.row_hashes import mixed, row_hashes
from orcalike.data.sources.transform import seeds_by_value
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.references import Ref

_TASK_BYTES = 128 * 2**20


def map_blocks(
    table: Manifest, store: BlockStore, function: Callable[[pa.Table], Any]
) -> list[Ref]:
    """Each reference is to a list with the results for some consecutive blocks."""
    return map_sections([table], store, function)[0]


def map_sections(
    sections: list[Manifest], store: BlockStore, function: Callable[[pa.Table], Any]
) -> list[list[Ref]]:
    """Like `map_blocks` for each, but within one limit on the tasks that run at once."""
    shared = store.put(function)
    calls = [list(_calls_for(section, shared)) for section in sections]
    tasks = store.submit_on(_scan, list(itertools.chain(*calls)))
    return list(split_into(tasks, map(len, calls)))


def _calls_for(table: Manifest, function: Ref) -> Iterator[OnNode]:
    for node, of_node in itertools.groupby(table.entries, lambda entry: entry.node):
        for entries in grouped_by_size(of_node, _TASK_BYTES, lambda x: table.bytes_of(x.rows)):
            yield node, (function, entries)


def results_of(tasks: list[Ref]) -> list[Any]:
    """Of `map_blocks`, one for each block."""
    return [result for task in tasks for result in task.get()]


def _scan(function: Callable[[pa.Table], Any], entries: tuple[Entry, ...]) -> list[Any]:
    return [function(entry.load()) for entry in entries]


def packed_reader(
    table: Manifest, numbers: Sequence[int], *, training: bool = False
) -> Callable[[pa.Table], Iterator[Packed]]:
    """Returns a function that gives some tensors of a block, packed, in consecutive parts."""
    mappings = [table.binding.mappings[number] for number in numbers]
    transform = table.transform
    columns = table.binding.with_mappings(mappings).columns

    def transformed(rows: pa.Table) -> Packed:
        assert transform is not None
        return pack(transform.apply(rows, seeds_by_value(rows) if training else None), mappings)

    def read(block: pa.Table) -> Iterator[Packed]:
        if transform is None:
            yield block.select(numbers), mappings
        elif transform.makes.isdisjoint(columns):
            yield packed_or_blamed(functools.partial(pack, mappings=mappings), block, None)
        else:
            for rows in transform.slices_of(block):
                yield packed_or_blamed(transformed, rows, None)

    return read


def tensor_reader(table: Manifest, number: int) -> Callable[[pa.Table], Iterator[np.ndarray]]:
    """The same for one tensor, whose rows have one shape."""
    read = packed_reader(table, [number])
    mapping = table.binding.mappings[number]
    return lambda block: (to_dense(as_one_array(x.column(0)), mapping) for x, _ in read(block))


def with_lengths_seen(table: Manifest, store: BlockStore, *, training: bool) -> Manifest:
    """Only a pass over a transform's rows shows how long they are. Images are spared it."""
    mappings = list(table.binding.mappings)
    numbers = [n for n, x in enumerate(mappings) if x.varies and None not in x.spec.shape[1:]]
    if table.transform is None or not numbers:
        return table
    read = packed_reader(table, numbers, training=training)

    def seen(block: pa.Table) -> list[ColumnMapping]:
        return functools.reduce(merged_mappings, (own for _, own in read(block)))

    with explaining_task_failures("measuring the rows that `transform` makes"):
        found = functools.reduce(merged_mappings, results_of(map_blocks(table, store, seen)))
    for number, mapping in zip(numbers, found, strict=True):
        mappings[number] = mapping.aligned()
    return replace(table, binding=table.binding.with_mappings(mappings))


def digest_in_any_order(table: Manifest, store: BlockStore) -> int:
    with explaining_task_failures("comparing the rows with the checkpoint's"):
        tasks = map_blocks(table, store, lambda block: int(mixed(row_hashes(block) + 1).sum()))
        return sum(results_of(tasks)) % 2**64
