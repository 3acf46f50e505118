"""Turns the values of NumPy, pandas, SciPy and PySpark into Arrow arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.columns.types import DECLARED_TYPE, VECTOR


def sparse_vectors(matrix: Any) -> pa.Array:
    """The rows of a SciPy matrix in CSR form."""
    rows, size = matrix.shape
    lists = [pa.ListArray.from_arrays(matrix.indptr, x) for x in (matrix.indices, matrix.data)]
    fields = [pa.repeat(0, rows), pa.repeat(size, rows), *lists]
    return pa.StructArray.from_arrays(fields, VECTOR.names).cast(VECTOR)


def to_arrow_array(values: Any) -> pa.Array:
    """Like `pa.array`, but the rows may be NumPy arrays of any rank."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        if values.dtype.kind == "S":  # Arrow would cut each value at its first zero byte
            flat = pa.array(values.ravel().tolist(), pa.binary())
        else:
            flat = pa.array(values.ravel().astype(values.dtype.newbyteorder("="), copy=False))
        return _nested(flat, values.shape)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _nested(to_arrow_array(values.ravel()), values.shape)
    if getattr(values, "dtype", "O") == "O" and _is_sparks(_first_present(values)):
        return _from_spark(list(values))
    first = next(iter(values), None)
    if isinstance(first, np.ndarray) and first.ndim > 1:
        rows = [np.asarray(row) for row in values]
        offsets = np.cumsum([0, *map(len, rows)])
        if all(row.shape[1:] == first.shape[1:] for row in rows):
            return pa.LargeListArray.from_arrays(offsets, to_arrow_array(np.concatenate(rows)))
        inner = [part for row in rows for part in row]
        return pa.LargeListArray.from_arrays(offsets, to_arrow_array(inner))
    if isinstance(first, np.ndarray) and first.ndim == 0:
        return to_arrow_array(np.asarray(values))
    try:
        return pa.array(values)
    except pa.ArrowException:  # perhaps a map, which Arrow gives pandas as a list of pairs
        if not all(type(pair) is tuple for row in values if isinstance(row, list) for pair in row):
            raise
        return pa.array([dict(x) if isinstance(x, list) else x for x in values], from_pandas=True)


def table_of(columns: Mapping[Any, Any]) -> pa.Table:
    """A column that Arrow cannot hold gets a type that no model takes."""
    fields, arrays = [], []
    for name, values in columns.items():
        try:
            array, notes = to_arrow_array(values), None
        except CONVERSION_ERRORS:
            array, notes = pa.nulls(len(values)), {DECLARED_TYPE: "object"}
        fields.append(pa.field(str(name), array.type, metadata=notes))
        arrays.append(array)
    return pa.table(arrays, schema=pa.schema(fields))


def _first_present(values: Any) -> Any:
    return next(
        (x for x in values if x is not None and not (isinstance(x, float) and x != x)), None
    )


def _is_sparks(value: Any) -> bool:
    return type(value).__module__.startswith("pyspark.")


def _from_spark(values: list[Any]) -> pa.Array:
    """`toPandas` leaves vectors and structs as PySpark's own objects."""

    def plain(value: Any) -> Any:
        if hasattr(type(value), "asDict"):
            return {name: plain(item) for name, item in value.asDict(True).items()}
        if hasattr(type(value), "numNonzeros"):
            return dict(zip(VECTOR.names, value.__UDT__.serialize(value), strict=True))
        return value

    are_vectors = hasattr(type(_first_present(values)), "numNonzeros")
    return pa.array(list(map(plain, values)), VECTOR if are_vectors else None, from_pandas=True)


def _nested(flat: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    for axis in range(len(shape) - 1, 0, -1):
        if shape[axis] == 0:
            offsets = np.zeros(math.prod(shape[:axis]) + 1, np.int64)
            flat = pa.LargeListArray.from_arrays(offsets, flat)
        else:
            flat = pa.FixedSizeListArray.from_arrays(flat, shape[axis])
    return flat


# What Arrow raises for Python values that it cannot convert.
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
