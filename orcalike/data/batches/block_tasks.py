"""Computes something of each block of a table, in tasks on the nodes that hold them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from more_itertools import split_into

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.tensors import to_dense
from orcalike.data.blocks import BlockStore, OnNode
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.packing import pack
from orcalike.data.columns.row_hashes import mixed, row_hashes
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


def tensor_reader(table: Manifest, number: int) -> Callable[[pa.Table], Iterator[np.ndarray]]:
    """Returns a function that gives one tensor of a block, in consecutive parts."""
    mapping, transform = table.binding.mappings[number], table.transform

    def read(block: pa.Table) -> Iterator[np.ndarray]:
        if transform is None:
            yield to_dense(as_one_array(block.column(number)), mapping)
            return
        is_made = not transform.makes.isdisjoint(mapping.conversion.roots(mapping.columns))
        for rows in transform.applied_in_slices(block) if is_made else [block]:
            yield to_dense(as_one_array(pack(rows, [mapping])[0].column(0)), mapping)

    return read


def digest_in_any_order(table: Manifest, store: BlockStore) -> int:
    with explaining_task_failures("comparing the rows with the checkpoint's"):
        tasks = map_blocks(table, store, lambda block: int(mixed(row_hashes(block) + 1).sum()))
        return sum(results_of(tasks)) % 2**64
