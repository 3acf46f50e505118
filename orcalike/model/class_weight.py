"""The argument `class_weight`: weights by class or `"balanced"`, or either for each output."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from orcalike.errors import ArgumentError
from orcalike.model.classes import ClassNames
from orcalike.utils.checks import listing

BALANCED = "balanced"

ClassWeight = Mapping[Any, Any] | Literal["balanced"]


def checked_class_weight(given: Any, classes: ClassNames | None) -> ClassWeight | None:
    """With numbers in place of class names."""
    if given is None:
        return None
    if not is_by_output(given):
        lists = list(classes.values()) if isinstance(classes, Mapping) else [classes]
        return _by_number(given, lists[0] if len(lists) == 1 else None) or None
    names = classes if isinstance(classes, Mapping) else dict.fromkeys(given, classes)
    return {output: _by_number(own, names.get(output)) for output, own in given.items()}


def is_by_output(weights: Any) -> bool:
    values = weights.values() if isinstance(weights, Mapping) else ()
    return bool(values) and all(isinstance(x, Mapping) or _is_balanced(x) for x in values)


def needs_counting(weights: ClassWeight | None) -> bool:
    return any(map(_is_balanced, weights.values() if isinstance(weights, Mapping) else [weights]))


def by_output(weights: Any, outputs: Sequence[str]) -> dict[str, Any]:
    """`outputs` are those that have labels."""
    if not is_by_output(weights):
        if len(outputs) > 1:
            raise ArgumentError(
                f"`class_weight` must say which output it is for, since there are {len(outputs)} "
                f"labels. Pass a dict like {{{outputs[0]!r}: {weights!r}}}."
            )
        return dict.fromkeys(outputs, weights)
    unknown = [name for name in weights if name not in outputs]
    if unknown:
        raise ArgumentError(
            f"`class_weight` has the key {listing(unknown)}, but the model's outputs with a loss "
            f"are {listing(outputs)}."
        )
    return dict(weights)


def _is_balanced(weights: Any) -> bool:
    return isinstance(weights, str) and weights == BALANCED


def _by_number(weights: Any, names: Sequence[Any] | None) -> Any:
    if _is_balanced(weights):
        return weights
    if isinstance(weights, Mapping) and names is not None:
        numbers = {name: number for number, name in enumerate(names)}
        if isinstance(names[0], str):  # a number cannot then be taken for a name
            numbers.update({number: number for number in range(len(names))})
        unknown = [key for key in weights if key not in numbers]
        if unknown:
            raise ArgumentError(
                f"`class_weight` has the key {listing(unknown)}, but `classes` is {listing(names)}."
            )
        weights = {numbers[key]: weight for key, weight in weights.items()}
    try:
        usable = all(int(key) == float(key) and 0 <= x < math.inf for key, x in weights.items())
    except (AttributeError, TypeError, ValueError):
        usable = False
    if not usable:
        raise ArgumentError(
            "`class_weight` must map class numbers to weights, like {0: 1.0, 1: 5.0}, or names "
            "that are in `classes`, or be 'balanced', or map each output's name to one of those; "
            f"got {weights!r}."
        )
    return weights
