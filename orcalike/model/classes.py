"""How class names relate to a model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.errors import ArgumentError, ModelError
from orcalike.model.signature import Signature, TensorSpec
from orcalike.utils.checks import counted, listing

NO_CLASS = (
    "The model's output is NaN for some row, which therefore has no class. Look for a logarithm, a "
    "root or a division that such a row can upset."
)

# One list of names, or one for each output that has classes.
ClassNames = Sequence[Any] | Mapping[str, Sequence[Any]]


@dataclass(frozen=True, kw_only=True)
class Classes:
    """The classes of one output."""

    names: tuple[Any, ...]
    one_hot: bool  # whether its loss takes labels in that form
    threshold: float | None  # above which an output of one unit means the second class


def checked_names(given: Any) -> list[Any] | dict[str, list[Any]] | None:
    """As plain values, which JSON can hold."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {str(output): _checked_list(names) for output, names in given.items()}
    return _checked_list(given)


def classes_by_output(given: ClassNames | None, signature: Signature) -> dict[str, Classes]:
    if given is None:
        return {}
    specs = {spec.name: spec for spec in signature.outputs.items}
    if not isinstance(given, Mapping):
        if len(specs) != 1:
            raise ArgumentError(
                f"The model has {counted(len(specs), 'output')} ({listing(specs)}), so `classes` "
                "must be a dict from an output's name to its classes."
            )
        given = {next(iter(specs)): given}
    unknown = [name for name in given if name not in specs]
    if unknown:
        raise ArgumentError(
            f"`classes` has the key {listing(unknown)}, but the model's outputs are "
            f"{listing(specs)}."
        )
    return {
        name: _classes(given[name], spec, name in signature.logits)
        for name, spec in specs.items()
        if name in given
    }


def _checked_list(given: Any) -> list[Any]:
    is_ordered = hasattr(given, "__getitem__") and not isinstance(given, str | bytes | np.generic)
    names = [x.item() if isinstance(x, np.generic) else x for x in given] if is_ordered else []
    kinds = set(map(type, names))
    if len(kinds) != 1 or not kinds <= {str, int, bool} or not 2 <= len(set(names)) == len(names):
        raise ArgumentError(
            "`classes` must be a list of two or more distinct names, all text or all integers, in "
            f"the order of the model's outputs; got {given!r}."
        )
    return names


def _classes(names: Sequence[Any], spec: TensorSpec, is_logit: bool) -> Classes:
    units = spec.shape[-1] if spec.shape else 1
    if units == 1 and len(names) == 2:
        return Classes(names=tuple(names), one_hot=False, threshold=0.0 if is_logit else 0.5)
    if units != len(names):
        raise ModelError(
            f"`classes` has {len(names)} names, but the model's output {spec.name!r} has shape "
            f"{spec.shape}. End the model with {len(names)} units"
            f"{', or with 1' if len(names) == 2 else ''}."
        )
    return Classes(names=tuple(names), one_hot=spec.labels == "like_output", threshold=None)
