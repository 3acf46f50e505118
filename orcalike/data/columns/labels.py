"""Class names to the numbers that a loss takes, and outputs back to names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import FlatValues
from orcalike.data.columns.types import kind_of
from orcalike.errors import ArgumentError, DataError
from orcalike.model.classes import Classes
from orcalike.utils.checks import listing


def encoded(flat: FlatValues, classes: Classes) -> FlatValues:
    names = pa.array(classes.names)
    try:
        comparable = pa.types.is_string(names.type) == (kind_of(flat.values.type) == "text")
        numbers = pc.index_in(flat.values, names.cast(flat.values.type)) if comparable else None
    except pa.ArrowException:
        numbers = None
    if numbers is None or numbers.null_count:
        unknown = flat.values if numbers is None else flat.values.filter(numbers.is_null())
        raise DataError(
            f"Label column {flat.name!r} has {describe_values(unknown)}, but `classes` is "
            f"{listing(classes.names)}. Add what is missing to `classes`, or drop those rows."
        )
    if not classes.one_hot:
        return dataclasses.replace(flat, values=numbers)
    count = len(classes.names)
    flags = np.zeros((len(numbers), count), np.float32)
    flags[np.arange(len(numbers)), numbers.to_numpy()] = 1
    return FlatValues(flat.name, pa.array(flags.ravel()), (*flat.shape, count), flat.counts * count)


def decoded(output: np.ndarray, classes: Classes) -> np.ndarray:
    """The name of the likeliest class, for each row or for each place in it."""
    if output.dtype == object:  # rows of different lengths
        return np.fromiter((decoded(row[None], classes)[0] for row in output), object)
    if classes.threshold is None:
        numbers = output.argmax(axis=-1)
    else:
        numbers = (output[..., 0] if output.ndim > 1 else output) > classes.threshold
    return np.array(classes.names)[numbers.astype(int)]


def describe_values(values: pa.Array | pa.ChunkedArray) -> str:
    distinct = sorted(values.drop_null().unique().to_pylist())
    return f"the value{'s' * (len(distinct) != 1)} {listing(distinct, limit=20)}"


def weights_by_number(class_weight: Any, names: Any) -> Any:
    """`class_weight` with numbers in place of class names."""
    if isinstance(names, Mapping) and len(names) == 1:
        (names,) = names.values()
    if not isinstance(class_weight, Mapping) or not isinstance(names, list):
        return class_weight
    numbers = {name: number for number, name in enumerate(names)}
    if isinstance(names[0], str):  # a number cannot then be taken for a name
        numbers.update({number: number for number in range(len(names))})
    if unknown := [key for key in class_weight if key not in numbers]:
        raise ArgumentError(
            f"`class_weight` has the key {listing(unknown)}, but `classes` is {listing(names)}."
        )
    return {numbers[key]: weight for key, weight in class_weight.items()}
