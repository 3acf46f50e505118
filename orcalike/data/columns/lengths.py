"""Decides how long each tensor of a batch may be, and how far it is padded."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.padding import Padding
from orcalike.errors import ArgumentError
from orcalike.model.signature import TensorSpec, TensorSpecs


def with_paddings(binding: Binding, paddings: Mapping[str, Padding]) -> Binding:
    """`paddings` go by a column or a tensor. Labels and weights are cut as their input is."""
    mappings = []
    inputs: dict[str, ColumnMapping] = {}
    for mapping in binding.mappings:
        padding = padding_of(mapping.spec.name, mapping.columns, paddings)
        if mapping.role == "input":
            mapping = inputs[mapping.spec.name] = _padded(mapping, padding)
        elif mapping.role != "key":
            spec = along(mapping.spec, fixed_lengths(Binding(tuple(inputs.values()), ())))
            leader = inputs.get(spec.length_of or "")
            mapping = _padded(replace(mapping, spec=spec), _inherited(padding, leader))
        mappings.append(mapping)
    return Binding(tuple(mappings), binding.layout)


def padding_of(
    tensor: str, columns: tuple[str, ...], paddings: Mapping[str, Padding]
) -> Padding | None:
    found = {paddings[name] for name in columns if name in paddings}
    if len(found) > 1:
        raise ArgumentError(
            f"`padding` has different settings for the columns of {tensor!r}, which fill one "
            "tensor. Give them the same, or name only one."
        )
    return found.pop() if found else paddings.get(tensor)


def fixed_lengths(binding: Binding) -> dict[str, int]:
    """Of the inputs that take one length, to which `padding` brings their rows."""
    inputs = (one for one in binding.mappings if one.role == "input")
    return {one.spec.name: one.fixed_length for one in inputs if one.fixed_length}


def along(output: TensorSpec, fixed: Mapping[str, int]) -> TensorSpec:
    """No trace can show that an output follows an input of one length, so its shape must."""
    for name, length in fixed.items():
        if len(output.shape) > 1 and output.shape[0] == length and output.length_of is None:
            return replace(output, length_of=name)
    return output


def outputs_along(outputs: TensorSpecs, fixed: Mapping[str, int]) -> TensorSpecs:
    return outputs.with_each(lambda spec: along(spec, fixed))


def fills_of(binding: Binding) -> dict[str, float | str]:
    """By the inputs whose rows may be padded to any length."""
    inputs = (one for one in binding.mappings if one.role == "input" and one.may_be_padded)
    return {one.spec.name: one.fill for one in inputs if not one.fixed_length}


def least_length(padding: Padding | None, remembered: int, *, ignores_padding: bool) -> int:
    """How far each row of an input is padded, whatever rows stand beside it."""
    if ignores_padding:
        return 1
    return (padding and padding.max_length) or max(remembered, 1)


def longest_rows(binding: Binding) -> dict[str, int]:
    """What a fit remembers of its inputs, if the model reads its padding."""
    inputs = (one for one in binding.mappings if one.role == "input" and one.padded)
    return {length_key(one.spec.name): one.shape[0] for one in inputs if not one.fixed_length}


def length_key(input_name: str) -> str:
    return f"input {input_name}"


def padded_to(binding: Binding, remembered: Mapping[str, int], *, ignores_padding: bool) -> Binding:
    """For a binding that has seen its rows."""
    mappings = []
    of_inputs: dict[str | None, int] = {}
    for mapping in binding.mappings:
        if mapping.varies and mapping.shape and not mapping.spec.ragged:
            least = mapping.fixed_length or of_inputs.get(mapping.follows, 1)
            if mapping.role == "input":
                known = remembered.get(length_key(mapping.spec.name), 0)
                least = of_inputs[mapping.spec.name] = mapping.fixed_length or least_length(
                    mapping.padding, known, ignores_padding=ignores_padding and not mapping.sparse
                )
            longest, *inner = mapping.shape
            mapping = replace(
                mapping,
                shape=(max(longest, least), *inner),
                padded=mapping.padded or longest < least,
                least_length=least,
            )
        mappings.append(mapping)
    return Binding(tuple(mappings), binding.layout, ignores_padding)


def _inherited(own: Padding | None, leader: ColumnMapping | None) -> Padding | None:
    if leader is None or leader.padding is None or (own and own.max_length):
        return own
    return replace(leader.padding, value=own.value if own else None)


def _padded(mapping: ColumnMapping, padding: Padding | None) -> ColumnMapping:
    """A tensor of one length is packed like one of any length, and padded to it afterwards."""
    spec = mapping.spec
    if padding is None or (mapping.role == "weight" and not spec.shape):
        return mapping
    if len(spec.shape) <= (spec.labels == "class_index"):
        raise ArgumentError(
            f"`padding` names a column of {spec.name!r}, which has one value a row. Remove it."
        )
    _check_value(mapping, padding)
    length, *inner = spec.shape
    if length is None:
        if padding.keep and not padding.max_length:
            raise ArgumentError(f"The `padding` for {spec.name!r} needs a `max_length` to keep.")
        return replace(mapping, padding=padding)
    if (padding.max_length or 0) > length:
        raise ArgumentError(
            f"The `padding` for {spec.name!r} has `max_length={padding.max_length}`, but the model "
            f"has the shape {spec.shape} there. Lower it, or leave it out."
        )
    return replace(
        mapping,
        spec=replace(spec, shape=(None, *inner)),
        padding=replace(padding, max_length=padding.max_length or length),
        fixed_length=length,
    )


def _check_value(mapping: ColumnMapping, padding: Padding) -> None:
    value = padding.value
    if value is None:
        return
    if isinstance(value, str) or mapping.dtype == "string":
        fits = isinstance(value, str) and mapping.dtype == "string"
    else:
        with np.errstate(all="ignore"):
            cast = np.array(value).astype(mapping.dtype)
        fits = bool(np.isfinite(cast) if cast.dtype.kind == "f" else cast == value)
    if not fits:
        raise ArgumentError(
            f"The `padding` for {mapping.spec.name!r} has `value={value!r}`, which its dtype "
            f"{mapping.dtype} cannot hold. Choose another value."
        )
