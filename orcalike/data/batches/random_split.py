"""Draws the rows of `validation_split`.

A row's chance comes from its values, since partitioning changes its place. Equal rows meet in one
bucket, where they are numbered, so that they need not share one fate. Each hash goes to its
bucket's task alone, and its flag comes back the same way.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches.block_tasks import map_sections
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.views import sections_of
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.flat_values import positions_within
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.row_hashes import mixed, row_hashes
from orcalike.utils.references import Ref

_BUCKET_ROWS = 2**24  # whose hashes one task sorts; another number would draw other rows
_CACHED_ROWS = 2**16  # whose hashes stay in the processor's cache


def drawn_flags(table: Manifest, store: BlockStore, fraction: float, seed: int) -> list[Ref]:
    """For each section of the table, a bit for each row."""
    last = table.binding.mappings[-1]
    hash_rows: Callable[[pa.Table], np.ndarray] = functools.partial(_hashes, _weight_columns(table))
    if last.hashed:
        hash_rows = functools.partial(_stored_hashes, _weight_columns(table))
    elif last.role == "key":  # of a group, whose rows may come in any order
        hash_rows = _key_hashes
    buckets = -(-table.rows // _BUCKET_ROWS)
    orders = []
    by_section = []
    for hashes in map_sections(sections_of(table), store, hash_rows):
        order, *in_buckets = store.submit(_into_buckets, buckets, *hashes, results=buckets + 1)
        orders.append(order)
        by_section.append(in_buckets)
    by_bucket = [
        store.submit(_draw, fraction, seed, *hashes, results=len(orders))
        for hashes in zip(*by_section, strict=True)
    ]
    flags = []
    for order, *drawn in zip(orders, *by_bucket, strict=True):
        flags += store.submit(_out_of_buckets, order, *drawn)
    return flags


def _weight_columns(table: Manifest) -> list[str]:
    """Those columns of the blocks that are there only for the weights."""
    mappings = table.binding.mappings
    numbers = [number for number, mapping in enumerate(mappings) if mapping.role == "weight"]
    if not numbers or table.transform is None:
        return list(map(str, numbers))
    names = Binding(mappings[numbers[0] :], ()).columns
    others = Binding(mappings[: numbers[0]], ()).columns
    taken = {*table.transform.reads, *table.transform.makes, *others}
    return [name for name in names if name not in taken]


def _hashes(weights: list[str], block: pa.Table) -> np.ndarray:
    """A row with each row's hash. With weights, a second one has the hashes of those."""
    if not weights:
        return row_hashes(block)[None]
    return np.stack([row_hashes(block.drop_columns(weights)), row_hashes(block.select(weights))])


def _stored_hashes(weights: list[str], block: pa.Table) -> np.ndarray:
    """The same for a block whose last column has each row's hash."""
    of_weights = [row_hashes(block.select(weights))] if weights else []
    return np.stack([block.columns[-1].to_numpy(), *of_weights])


def _key_hashes(block: pa.Table) -> np.ndarray:
    return _hashes([], block.select(block.column_names[-1:]))


def _into_buckets(buckets: int, *of_tasks: list[np.ndarray]) -> list[np.ndarray]:
    """Returns the order that sorts the rows by bucket, and then each bucket's hashes."""
    hashes = np.hstack([of_block for task in of_tasks for of_block in task])
    homes = (hashes[0] % buckets).astype(np.min_scalar_type(buckets))
    order = np.argsort(homes, kind="stable").astype(np.uint32)
    ends = np.bincount(homes, minlength=buckets).cumsum()
    return [order, *(hashes[:, rows] for rows in np.split(order, ends[:-1]))]


def _draw(fraction: float, seed: int, *of_sections: np.ndarray) -> Any:
    hashes = np.hstack(of_sections)
    numbers = _numbers_among_equals(hashes)
    salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    keys = hashes[0]
    for start in range(0, len(keys), _CACHED_ROWS):
        rows = slice(start, start + _CACHED_ROWS)
        keys[rows] = mixed(mixed(keys[rows] ^ salt) + numbers[rows])
    count = round(fraction * len(keys))
    is_drawn = np.zeros(len(keys), bool)
    if count:
        is_drawn = keys <= np.partition(keys, count - 1)[count - 1]
    flags = np.split(is_drawn, np.cumsum([one.shape[1] for one in of_sections[:-1]], dtype=int))
    return flags if len(flags) > 1 else flags[0]  # as a task with one result must


def _numbers_among_equals(hashes: np.ndarray) -> np.ndarray:
    """A weight decides only this numbering, so that adding weights moves no row."""
    in_order = np.sort(hashes[0])
    repeated = in_order[1:][in_order[1:] == in_order[:-1]]
    numbers = np.zeros(len(in_order), np.uint32)
    if len(repeated):
        nearest = repeated.take(np.searchsorted(repeated, hashes[0]), mode="clip")
        rows = np.flatnonzero(nearest == hashes[0])
        further_copies = np.unique(repeated, return_counts=True)[1]
        numbers[rows[np.lexsort(hashes[::-1, rows])]] = positions_within(further_copies + 1)
    return numbers


def _out_of_buckets(order: np.ndarray, *of_buckets: np.ndarray) -> np.ndarray:
    flags = np.empty(len(order), bool)
    flags[order] = np.hstack(of_buckets)
    return np.packbits(flags)
