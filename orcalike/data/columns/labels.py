"""Class names to the numbers that a loss takes, and outputs back to names."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import FlatValues, offsets_of
from orcalike.data.columns.types import kind_of
from orcalike.errors import DataError
from orcalike.model.classes import Classes
from orcalike.model.signature import TensorSpec
from orcalike.utils.checks import listing


def encoded(flat: FlatValues, classes: Classes, output: TensorSpec) -> FlatValues:
    numbers = _numbers_of(flat, classes)
    if classes.is_multi_label:
        return _multi_hot(flat, numbers.to_numpy(), classes)
    if len(output.shape) == 1 and (flat.counts != 1).any():
        raise DataError(
            f"Label column {flat.name!r} holds lists of classes, but the model's output "
            f"{output.name!r} chooses one class. For several, give it a unit with a sigmoid for "
            "each class, and the loss `binary_crossentropy`.",
            bad_rows=flat.counts != 1,
        )
    if not classes.one_hot:
        return dataclasses.replace(flat, values=numbers)
    count = len(classes.names)
    flags = np.zeros((len(numbers), count), np.float32)
    flags[np.arange(len(numbers)), numbers.to_numpy()] = 1
    return FlatValues(flat.name, pa.array(flags.ravel()), (*flat.shape, count), flat.counts * count)


def _numbers_of(flat: FlatValues, classes: Classes) -> pa.Array:
    if not len(flat.values):  # which may have no type
        return pa.array([], pa.int32())
    names = pa.array(classes.names)
    try:
        comparable = pa.types.is_string(names.type) == (kind_of(flat.values.type) == "text")
        numbers = pc.index_in(flat.values, names.cast(flat.values.type)) if comparable else None
    except pa.ArrowException:
        numbers = None
    if numbers is None:
        numbers = pa.nulls(len(flat.values))
    if numbers.null_count:
        is_unknown = numbers.is_null()
        raise DataError(
            f"Label column {flat.name!r} has {describe_values(flat.values.filter(is_unknown))}, "
            f"but `classes` is {listing(classes.names)}. Add what is missing to `classes`, or drop "
            "those rows.",
            bad_rows=flat.rows_with(is_unknown.to_numpy(zero_copy_only=False)),
        )
    return numbers


def _multi_hot(flat: FlatValues, numbers: np.ndarray, classes: Classes) -> FlatValues:
    rows = len(flat.counts)
    count = len(classes.names)
    flags = np.zeros((rows, count), np.float32)
    flags[np.arange(rows).repeat(flat.counts), numbers] = 1
    repeats = flags.sum(axis=1) < flat.counts
    if repeats.any() and not isinstance(classes.names[0], str):
        raise DataError(
            f"Label column {flat.name!r} repeats a class in one row, as flags of 0 and 1 would. "
            "With `classes`, a row lists the classes that it has. For flags, leave `classes` out.",
            bad_rows=repeats,
        )
    return FlatValues(flat.name, pa.array(flags.ravel()), (count,), np.full(rows, count))


def decoded(output: np.ndarray, classes: Classes) -> np.ndarray | pa.Array:
    """The name of the class, or a list of names, for each row or for each place in it."""
    if output.dtype == object:  # rows of different lengths
        return np.fromiter((decoded(row[None], classes)[0] for row in output), object)
    if not classes.decided:
        return np.array(classes.names)[output.argmax(axis=-1)]
    units = output.astype(np.float64) if output.ndim > 1 else output[:, None].astype(np.float64)
    is_chosen = classes.scores(units) >= classes.least_scores
    if not classes.is_multi_label:
        return np.array(classes.names)[is_chosen[..., 0].astype(int)]
    is_chosen = is_chosen.reshape(len(output), -1)
    names = pa.array(classes.names).take(np.nonzero(is_chosen)[1])
    return pa.ListArray.from_arrays(offsets_of(is_chosen.sum(axis=1)).astype(np.int32), names)


def describe_values(values: pa.Array | pa.ChunkedArray) -> str:
    distinct = sorted(values.drop_null().unique().to_pylist())
    return f"the value{'s' * (len(distinct) != 1)} {listing(distinct, limit=20)}"
