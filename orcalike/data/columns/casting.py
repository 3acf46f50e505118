"""Casts a column's values to a tensor's dtype, and refuses a cast that would falsify them."""

import numpy as np
import pyarrow as pa

from orcalike.data.columns.flat_values import FlatValues
from orcalike.data.columns.mapping import ColumnMapping
from orcalike.errors import DataError


def cast_numbers(flat: FlatValues, mapping: ColumnMapping) -> np.ndarray:
    values = _as_numpy(flat.values)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        found = "a NaN" if np.isnan(values).any() else "an infinite value"
        raise DataError(
            f"Column {flat.name!r} has {found}, which would make the loss NaN. Drop such rows "
            f"or replace the value first{', as `fill_nulls` does' * (found == 'a NaN')}."
        )
    if values.dtype == mapping.dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(mapping.dtype)
        if cast.dtype.kind != "f":
            changed = cast != values
            remedy = "Round the column, or give the input a wider or floating-point dtype."
        elif values.dtype.kind == "f":
            changed = np.isinf(cast)
            remedy = "Scale the column down."
        else:
            changed = cast.astype(values.dtype) != values
            remedy = (
                "For ids, declare `keras.Input(..., dtype='int64')`. For a quantity that may be "
                "rounded, cast the column to double first."
            )
    if changed.any():
        is_input = mapping.role == "input"
        target = f"the model's input {mapping.spec.name!r}" if is_input else mapping.role
        raise DataError(
            f"Column {flat.name!r} has the value {values[changed][0]}, which {mapping.dtype} "
            f"(the dtype of {target}) would change to {cast[changed][0].item()}. {remedy}"
        )
    return cast


def _as_numpy(values: pa.Array) -> np.ndarray:
    if pa.types.is_decimal(values.type):
        try:
            values = values.cast(pa.int64() if values.type.scale == 0 else pa.float64())
        except pa.ArrowInvalid:  # whole numbers past 64 bits
            values = values.cast(pa.float64())
    return values.to_numpy(zero_copy_only=False)
