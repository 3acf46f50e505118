"""A 64-bit hash of each row's values, which does not depend on the rows around it."""

import functools
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import as_one_array, offsets_of, positions_within
from orcalike.data.columns.types import is_list

_BYTES_AT_ONCE = 2**20  # since a value of one byte has a hash of eight


def row_hashes(table: pa.Table) -> np.ndarray:
    rows = max(table.num_rows * _BYTES_AT_ONCE // max(table.nbytes, 1), 1)
    slices = (table.slice(first, rows) for first in range(0, table.num_rows, rows))
    parts = [_combined(map(as_one_array, part.columns)) for part in slices]
    return np.concatenate([np.zeros(0, np.uint64), *parts])


def mixed(values: np.ndarray) -> np.ndarray:
    """Spreads the bits of numbers or texts. Zero stays zero."""
    from pandas.util import hash_array

    return hash_array(values, categorize=False)


def _combined(arrays: Iterable[pa.Array]) -> np.ndarray:
    return functools.reduce(lambda left, right: mixed(left + 1) ^ right, map(_hashes, arrays))


def _hashes(array: pa.Array) -> np.ndarray:
    if isinstance(array.type, pa.BaseExtensionType):
        return _hashes(array.storage)
    if pa.types.is_dictionary(array.type):
        return _hashes(array.dictionary_decode())
    if array.null_count:  # with which NumPy would get integers as floats
        hashes = np.ones(len(array), np.uint64)
        if len(present := array.drop_null()):
            hashes[array.is_valid().to_numpy(zero_copy_only=False)] = _hashes(present)
        return hashes
    if pa.types.is_map(array.type):
        return _hashes(array.cast(pa.list_(array.type.field(0).type)))
    if pa.types.is_struct(array.type):
        if array.type.names == ["positions", "values"]:  # a packed sparse column
            positions, values = array.flatten()
            return _sums(values, positions.flatten().to_numpy())
        return _combined(array.flatten())
    if pa.types.is_fixed_size_list(array.type):
        return _sums(array)
    if is_list(array.type):
        return _sums(array) + mixed(pc.list_value_length(array).to_numpy().astype(np.uint64))
    values = array.to_numpy(zero_copy_only=False)
    return mixed(values + 0 if values.dtype.kind == "f" else values)  # which turns -0.0 into 0.0


def _sums(lists: pa.Array, positions: np.ndarray | None = None) -> np.ndarray:
    """Zeros add nothing, because one block may store a row as sparse and another as dense."""
    counts = pc.list_value_length(lists).to_numpy()
    positions = positions_within(counts) if positions is None else positions
    terms = _hashes(lists.flatten()) * (mixed(positions.astype(np.uint64) + 1) | 1)
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    return np.diff(totals[offsets_of(counts)])
