"""Puts rows that were taken from many blocks into the order in which they were asked for."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.packing import concatenate


def interleave(
    parts: Iterator[pa.Table], places: list[np.ndarray], *, packed: bool = True
) -> pa.Table:
    """The rows of each part go to its `places`, which together are 0, 1, ... in some order."""
    first = next(parts)
    parts = itertools.chain([first], parts)
    order = np.concatenate(places)
    if (np.diff(order) > 0).all():
        return joined(parts, packed=packed)
    if not (packed and all(map(_is_dense_numbers, first.schema.types))):
        return _in_order(joined(parts, packed=packed), order)

    # Each part is copied to its place while it is in the cache, and the whole is written once.
    matrices = [_room_for(len(order), m) for m in _matrices(first)]
    for number, part in enumerate(parts):
        if part.schema != first.schema:  # a column is sparse in this block
            done = _table(matrices, first.schema).take(np.concatenate(places[:number]))
            return _in_order(concatenate([done, part, *parts]), order)
        for matrix, rows in zip(matrices, _matrices(part), strict=True):
            _whole_rows(matrix).put(places[number], _whole_rows(rows))
    return _table(matrices, first.schema)


def joined(parts: Iterable[pa.Table], *, packed: bool) -> pa.Table:
    if packed:
        return concatenate(list(parts))
    return pa.concat_tables(parts, promote_options="permissive")


def _room_for(rows: int, like: np.ndarray) -> np.ndarray:
    """From Arrow's pool, which reuses its pages, and aligns them as TensorFlow wants."""
    buffer = pa.allocate_buffer(rows * like[0].nbytes)
    return np.frombuffer(buffer, like.dtype).reshape(rows, -1)


def _whole_rows(matrix: np.ndarray) -> np.ndarray:
    """Makes each row one element, which NumPy then copies in one piece."""
    return matrix.view(f"V{matrix[0].nbytes}")


def _in_order(table: pa.Table, order: np.ndarray) -> pa.Table:
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return table.take(back)


def _is_dense_numbers(column: pa.DataType) -> bool:
    if not pa.types.is_fixed_size_list(column):
        return False
    return pa.types.is_integer(column.value_type) or pa.types.is_floating(column.value_type)


def _matrices(table: pa.Table) -> list[np.ndarray]:
    arrays = (as_one_array(column) for column in table.columns)
    return [a.flatten().to_numpy(zero_copy_only=False).reshape(len(a), -1) for a in arrays]


def _table(matrices: list[np.ndarray], schema: pa.Schema) -> pa.Table:
    lists = [pa.FixedSizeListArray.from_arrays(m.ravel(), m.shape[1]) for m in matrices]
    return pa.table(lists, names=schema.names)
