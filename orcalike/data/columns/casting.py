"""Casts a column's values to a tensor's dtype, and refuses a cast that would falsify them."""

import numpy as np
import pyarrow as pa

from orcalike.data.columns import times
from orcalike.data.columns.flat_values import FlatValues
from orcalike.data.columns.mapping import ColumnMapping
from orcalike.data.columns.types import is_time
from orcalike.errors import DataError

_EXACT_IN_A_DOUBLE = 2**53
_FOR_IDS = "For ids, declare `keras.Input(..., dtype='int64')`"


def cast_numbers(flat: FlatValues, mapping: ColumnMapping) -> np.ndarray:
    values = as_numbers(flat.values, mapping.dtype)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        found = "a NaN" if np.isnan(values).any() else "an infinite value"
        raise DataError(
            f"Column {flat.name!r} has {found}, which would make the loss NaN. Drop such rows "
            f"or replace the value first{', as `fill_nulls` does' * (found == 'a NaN')}.",
            bad_rows=flat.rows_with(np.isnan(values) if found == "a NaN" else np.isinf(values)),
        )
    if values.dtype == mapping.dtype:
        return values
    cast, changed = cast_and_changes(values, mapping.dtype)
    if not changed.any():
        return cast
    if cast[changed][0] == values[changed][0] and cast.dtype.kind != "f":
        raise DataError(
            f"Column {flat.name!r} has the value {values[changed][0]}, and so large a double may "
            "be a rounded integer. Keep ids as integers; in pandas, with the dtype 'Int64'."
        )
    if cast.dtype.kind != "f":
        remedy = "Round the column, or give the input a wider or floating-point dtype."
    elif values.dtype.kind == "f":
        remedy = "Scale the column down."
    else:
        remedy = f"{_FOR_IDS}. For a quantity that may be rounded, cast the column to double first."
    raise _changing(flat, mapping, values[changed][0], cast[changed][0], remedy)


def cast_and_changes(values: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Also returns which values the cast falsifies. A fraction may be rounded."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if cast.dtype.kind != "f":
            is_vague = values.dtype.kind == "f" and abs(values) >= np.float64(_EXACT_IN_A_DOUBLE)
            return cast, (cast != values) | is_vague
        if values.dtype.kind == "f":
            return cast, ~np.isfinite(cast)
        return cast, cast.astype(values.dtype) != values


def check_ids(flat: FlatValues, mapping: ColumnMapping, is_id: np.ndarray) -> None:
    """A vector holds ids as doubles. `is_id` marks the values that the model takes for such."""
    values = as_numbers(flat.values, mapping.dtype)
    with np.errstate(all="ignore"):
        cast = values.astype(mapping.dtype)
    rounded = is_id & (cast != values) & (values == np.round(values)) & np.isfinite(cast)
    if rounded.any():
        remedy = f"The model takes it for an id. {_FOR_IDS}, or 'float64' for a whole vector."
        error = _changing(flat, mapping, values[rounded][0], cast[rounded][0], remedy)
        error.bad_rows = flat.rows_with(rounded)
        raise error


def as_numbers(values: pa.Array, dtype: str) -> np.ndarray:
    if is_time(values.type):
        numbers = times.as_numbers(values, whole="int" in dtype)
        return numbers if "int" in dtype else numbers.astype(np.float64)
    if pa.types.is_decimal(values.type) and values.type.scale and dtype == "float64":
        values = values.cast(pa.string()).cast(pa.float64())  # Arrow's own cast misses the last bit
    elif pa.types.is_decimal(values.type):
        try:
            values = values.cast(pa.int64() if values.type.scale == 0 else pa.float64())
        except pa.ArrowInvalid:  # whole numbers past 64 bits
            values = values.cast(pa.float64())
    return values.to_numpy(zero_copy_only=False)


def _changing(
    flat: FlatValues, mapping: ColumnMapping, old: np.generic, new: np.generic, remedy: str
) -> DataError:
    target = f"the model's input {mapping.spec.name!r}" if mapping.role == "input" else mapping.role
    return DataError(
        f"Column {flat.name!r} has the value {old}, which {mapping.dtype} (the dtype of {target}) "
        f"would change to {new.item()}. {remedy}"
    )
