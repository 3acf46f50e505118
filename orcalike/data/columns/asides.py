"""Carries a column's own numbers beside the tensors, so that they go wherever their rows go.

A row's numbers travel as their bytes. So a missing value stays missing, and rows of any length can
join a group or a window.
"""

import numpy as np
import pyarrow as pa

from orcalike.data.columns.casting import as_numbers
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.flat_values import as_one_array, innermost, offsets_of
from orcalike.data.columns.mapping import ColumnMapping
from orcalike.model.signature import TensorSpec


def finite_numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Those inside any arrays too, and the row of each."""
    values, rows, _ = innermost(column)
    rows = rows[values.is_valid().to_numpy(zero_copy_only=False)]
    numbers = as_numbers(values.drop_null(), "float64").astype(np.float64)
    is_finite = np.isfinite(numbers)
    return numbers[is_finite], rows[is_finite]


def aside_mapping(name: str, conversion: Conversion) -> ColumnMapping:
    return ColumnMapping(
        role="aside",
        spec=TensorSpec(name=name, dtype="string", shape=(None,)),
        row_spec=TensorSpec(name=name, dtype="string", shape=()),
        columns=(name,),
        dtype="string",
        conversion=conversion.only([name]),
    )


def pack_aside(table: pa.Table, mapping: ColumnMapping) -> pa.Array:
    (name,) = mapping.columns
    numbers, rows = finite_numbers(mapping.conversion.column(table, name))
    offsets = offsets_of(np.bincount(rows, minlength=len(table))) * numbers.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(numbers)]
    content = pa.Array.from_buffers(pa.large_binary(), len(table), buffers)
    return pa.FixedSizeListArray.from_arrays(content, 1)


def numbers_aside(packed: pa.ChunkedArray) -> np.ndarray:
    """Those of all these rows, or groups of rows."""
    return np.frombuffer(b"".join(as_one_array(packed).flatten().to_pylist()), np.float64)
