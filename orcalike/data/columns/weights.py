"""Matches the columns of `sample_weight_col` to a model's outputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from orcalike.data.columns.mapping import ColumnMapping
from orcalike.data.columns.names import checked_kind
from orcalike.data.columns.types import (
    column_name,
    is_nested,
)
from orcalike.errors import ArgumentError, DataError
from orcalike.model.signature import Signature, TensorSpec, TensorSpecs
from orcalike.utils.checks import listing
from orcalike.utils.nests import leaves


def add_weights(
    schema: pa.Schema,
    outputs: TensorSpecs,
    labelled: list[TensorSpec],
    choice: Any,
    mappings: list[ColumnMapping],
) -> Any:
    """Returns the arrangement of the mappings that it has added."""
    is_for_each = isinstance(choice, list) and len(choice) == len(labelled) > 1
    if not is_for_each and not isinstance(choice, Mapping):
        mapping = _weight_mapping(schema, choice, labelled[0] if labelled else None)
        if not mapping.spec.shape or len(labelled) == 1:
            mappings.append(mapping)
            return len(mappings) - 1
    columns = _weights_by_output(choice, [spec.name for spec in labelled])
    numbers = {}
    for spec in labelled:
        if spec.name in columns:
            numbers[spec.name] = len(mappings)
            mappings.append(_weight_mapping(schema, columns[spec.name], spec))
    return outputs.arrange([numbers.get(spec.name) for spec in outputs.items])


def add_marks(
    schema: pa.Schema,
    signature: Signature,
    outputs: TensorSpecs,
    choice: Any,
    mappings: list[ColumnMapping],
) -> Any:
    """The same where labels may be missing. Each output then needs weights, to mark those."""
    labels = {number: one for number, one in enumerate(mappings) if one.role == "label"}
    names = [label.spec.name for label in labels.values()]
    columns = {} if choice is None else _weights_by_output(choice, names)
    numbers = {}
    for number, label in labels.items():
        output = label.spec
        mappings[number] = replace(label, may_be_missing=True)
        weight = _weight_of(output, ())
        if output.name in columns:
            weight = _weight_mapping(schema, columns[output.name], output)
        has_units = len(output.shape) == 1 and (output.shape[0] or 0) > 1 and not output.length_of
        if has_units and output.name in signature.by_unit and label.classes is None:
            weight = replace(weight, spec=replace(weight.spec, shape=output.shape), by_unit=True)
        numbers[output.name] = len(mappings)
        mappings.append(replace(weight, output=output.name))
    return outputs.arrange([numbers.get(spec.name) for spec in outputs.items])


def _weights_by_output(choice: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(choice, list) and len(choice) == len(names) > 1:  # as arrays may come
        return dict(zip(names, leaves(choice), strict=False))
    if not isinstance(choice, Mapping):
        return dict.fromkeys(names, choice)
    if not choice or set(choice) - set(names):
        raise ArgumentError(
            f"`sample_weight_col` has the keys {listing(choice)}, but the model's outputs with a "
            f"loss are {listing(names)}."
        )
    return choice


def _weight_of(output: TensorSpec | None, columns: tuple[str, ...]) -> ColumnMapping:
    length_of = output.length_of if output else None
    spec = TensorSpec(name="sample_weight", dtype="float32", shape=(), length_of=length_of)
    return ColumnMapping(role="weight", spec=spec, columns=columns, dtype="float32")


def _weight_mapping(schema: pa.Schema, column: Any, output: TensorSpec | None) -> ColumnMapping:
    name = column_name(column)
    if not isinstance(name, str):
        raise ArgumentError(
            "`sample_weight_col` must be one name, or a dict with one for each output; got "
            f"{column!r}."
        )
    if checked_kind(schema, name, "sample_weight_col") == "text":
        raise DataError(f"Column {name!r} in `sample_weight_col` must hold numbers.")
    mapping = _weight_of(output, (name,))
    kind = schema.field(name).type
    if output is not None and is_nested(kind) and getattr(kind, "list_size", None) != 1:
        is_one_class = output.labels == "class_index" and len(output.shape) == 1
        shape = () if is_one_class else output.shape
        return replace(mapping, spec=replace(mapping.spec, shape=shape, ragged=output.ragged))
    return mapping
