"""The names and types of the columns that a model's outputs become."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.errors import ArgumentError
from orcalike.model.classes import Classes
from orcalike.model.signature import TensorSpec, TensorSpecs
from orcalike.utils.checks import counted, listing


def output_names(
    outputs: TensorSpecs, classes: Mapping[str, Classes], existing: Sequence[str], output_cols: Any
) -> list[str]:
    """One for each output, and then one for each output that has classes."""
    names, labels = ["prediction"], ["predicted_label"] * len(classes)
    taken = {name.casefold() for name in existing}  # Spark ignores case
    if len(outputs.items) > 1:  # labels are often named like their outputs
        names = [spec.name for spec in outputs.items]
        names = [f"{name}_prediction" if name.casefold() in taken else name for name in names]
    if len(classes) > 1:
        labels = [f"predicted_{name}" for name in classes]
    chosen = names + labels
    if output_cols is not None:
        given = [output_cols] if isinstance(output_cols, str) else list(output_cols)
        chosen = given + chosen[len(given) :]
        if len(given) not in (len(names), len(names + labels)) or len(set(chosen)) != len(chosen):
            raise ArgumentError(
                f"`output_cols` must hold {counted(len(names), 'distinct name')}, one for each "
                f"output of the model{', and may also name the predicted labels' * bool(labels)}; "
                f"got {listing(given)}."
            )
    if clashes := [name for name in chosen if name.casefold() in taken]:
        raise ArgumentError(
            f"The data already has a column {listing(clashes)}. Drop it, or choose another name "
            "with `output_cols`."
        )
    return chosen


def output_types(outputs: TensorSpecs, classes: Mapping[str, Classes]) -> list[pa.DataType]:
    labels = [_label_type(x, classes[x.name]) for x in outputs.items if x.name in classes]
    return [_nested(_element_type(spec), spec.shape) for spec in outputs.items] + labels


def is_one_value(shape: tuple[int | None, ...]) -> bool:
    return all(size == 1 for size in shape)


def _label_type(spec: TensorSpec, classes: Classes) -> pa.DataType:
    name = pa.array(classes.names).type
    return pa.list_(name) if classes.is_multi_label else _nested(name, spec.shape[:-1])


def _element_type(spec: TensorSpec) -> pa.DataType:
    if spec.dtype in ("string", "bool", "float64", "int32"):
        return pa.type_for_alias(spec.dtype)
    return pa.int64() if "int" in spec.dtype else pa.float32()


def _nested(arrow_type: pa.DataType, shape: tuple[int | None, ...]) -> pa.DataType:
    """A scalar for one value a row, nested lists otherwise."""
    for _ in () if is_one_value(shape) else shape:
        arrow_type = pa.list_(arrow_type)
    return arrow_type


def among_nulls(values: pa.Array, is_null: np.ndarray) -> pa.Array:
    """Puts the values, in their order, in the rows that are not null."""
    return values.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))


def to_arrow(array: np.ndarray | pa.Array, arrow_type: pa.DataType) -> pa.Array:
    if isinstance(array, pa.Array):
        return array
    if not pa.types.is_list(arrow_type):
        return pa.array(array.ravel()).cast(arrow_type)
    if array.ndim == 1:  # rows of different lengths, or an output of unknown rank
        lengths = [np.size(row) if np.ndim(row) == 0 else len(row) for row in array]
        inner = np.concatenate([np.atleast_1d(row) for row in array])
    else:
        lengths = [array.shape[1]] * len(array)
        inner = array.reshape(math.prod(array.shape[:2]), *array.shape[2:])
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, to_arrow(inner, arrow_type.value_type))
