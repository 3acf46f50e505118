"""Undoes what a column's route has done to it, so that it has the type that it had in training."""

import contextlib
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns import times
from orcalike.data.columns.nested_types import converted, with_leaves
from orcalike.data.columns.types import VECTOR, element_type, is_time, is_vector, kind_of
from orcalike.errors import DataError


class WrongType(DataError):
    """A whole column cannot be the one that the model was trained on, so no row is to blame."""


def may_blame_a_row(error: BaseException) -> bool:
    is_of_the_process = isinstance(error.__cause__, ImportError | MemoryError)
    return not is_of_the_process and not isinstance(error, WrongType)


def family_of(kind: pa.DataType) -> str:
    """Types of one family hold the same sort of value."""
    element = element_type(kind)
    if is_time(element):
        return "duration" if pa.types.is_duration(element) else "time"
    if pa.types.is_null(element):
        return "null"
    return {"integer": "number", "real": "number", "text": "text", None: "other"}[kind_of(kind)]


def in_form(
    name: str, array: pa.Array, form: pa.DataType, zone: str | None, *, exactly: bool
) -> pa.Array:
    """Without `exactly`, it only makes the changes that matter to a tensor."""
    if array.type == form or family_of(form) == "null":
        return array
    if len(array) and array.is_null(nan_is_null=True).true_count == len(array):
        return pa.nulls(len(array), form)
    try:
        return _converted(array, form, functools.partial(_leaves_in_form, zone, exactly))
    except DataError as error:
        rows = None if array.type.num_fields else error.bad_rows
        raise DataError(f"Column {name!r} cannot be read: {error}.", bad_rows=rows) from None
    except (TypeError, pa.ArrowNotImplementedError):
        raise WrongType(
            f"Column {name!r} has type {array.type}, but it had type {form} in training. Cast it, "
            "or check that it is the right column."
        ) from None
    except (KeyError, OverflowError, ValueError) as error:
        raise DataError(f"Column {name!r} cannot be read as {form} ({error}).") from None


def _converted(array: pa.Array, form: pa.DataType, cast: functools.partial[pa.Array]) -> pa.Array:
    is_struct = pa.types.is_struct(array.type)
    if is_vector(form) and is_struct and {"type", "values"} <= set(array.type.names):
        return array if is_vector(array.type) else converted(array, VECTOR)  # as JSON holds one
    if pa.types.is_map(form) and not pa.types.is_map(array.type):  # as Arrow reads dicts or pairs
        rows = (x and dict(x) for x in array.to_pylist())
        return pa.array(
            [x and [y for y in x.items() if y[1] is not None or not is_struct] for x in rows], form
        )
    if family_of(form) == "other":
        return converted(array, with_leaves(form, lambda kind: kind), cast)
    element = pa.float64() if is_vector(form) else element_type(form)
    if is_vector(array.type) or isinstance(array.type, pa.BaseExtensionType):
        if family_of(array.type) != family_of(form):
            raise TypeError
        return array
    if family_of(array.type) == "other":
        raise TypeError
    return converted(array, with_leaves(array.type, lambda _: element), cast)


def _leaves_in_form(
    zone: str | None, exactly: bool, values: pa.Array, form: pa.DataType
) -> pa.Array:
    own, wanted = family_of(values.type), family_of(form)
    if wanted == "null":
        return values
    if wanted == "time" and own in ("time", "text"):
        return times.as_in_training(values, form, zone)
    if own != wanted or form.num_fields:
        raise TypeError
    is_float = pa.types.is_floating(values.type)
    if is_float and kind_of(form) == "integer":
        values = _unrounded(values)
    elif not exactly:
        is_quantity = kind_of(values.type) == "integer" and kind_of(form) == "real"
        form = pa.float64() if is_quantity else values.type
    elif pa.types.is_decimal(values.type) and pa.types.is_floating(form):
        values = values.cast(pa.string())
    elif is_float and not pa.types.is_floating(form):
        values = pc.if_else(pc.is_nan(values), None, values)
    with contextlib.suppress(pa.ArrowException):  # it stays as it is, as 2.5 does for an integer
        result = values.cast(form, safe=not (exactly and pa.types.is_floating(form)))
        if not pa.types.is_boolean(form) or result.cast(values.type) == values:
            return result
    return values


def _unrounded(values: pa.Array) -> pa.Array:
    """pandas holds integers as floats once one is missing."""
    numbers = values.to_numpy(zero_copy_only=False)
    rows = np.isfinite(numbers) & (abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
    if rows.any():
        raise DataError(
            "it has become a column of floats, as a missing value makes it in pandas, and that has "
            "rounded its large integers. Fill it beforehand, or give it the dtype 'Int64'",
            bad_rows=rows,
        )
    return pa.array(numbers, from_pandas=True)
