"""What turns a model's outputs into classes, beyond their names. It is saved with the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from orcalike.errors import ArgumentError, ModelError
from orcalike.model.classes import Classes
from orcalike.utils.checks import listing

_DEFAULT = 0.5

# A probability, or one for each class of a multi-label output, or either for each output.
Threshold = float | dict[Any, Any]


@dataclass(frozen=True)
class Decisions:
    """Both go by the names of outputs."""

    multi_label: tuple[str, ...] = ()
    thresholds: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"multi_label": self.multi_label, "thresholds": dict(self.thresholds)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None) -> "Decisions":
        if not saved:
            return cls()
        thresholds = {name: tuple(values) for name, values in saved["thresholds"].items()}
        return cls(tuple(saved["multi_label"]), thresholds)

    def applied_to(self, by_output: Mapping[str, Classes]) -> dict[str, Classes]:
        decided = {}
        for name, classes in by_output.items():
            if name in self.multi_label:
                classes = classes.as_multi_label()
            decided[name] = replace(classes, thresholds=self.thresholds.get(name))
        return decided

    def after_seeing(self, labels: Mapping[str, Classes]) -> "Decisions":
        """An output whose labels have become lists, or are no longer, loses its thresholds."""
        changed = {n for n, x in labels.items() if x.is_multi_label != (n in self.multi_label)}
        thresholds = {name: x for name, x in self.thresholds.items() if name not in changed}
        return Decisions(tuple(sorted(changed ^ set(self.multi_label))), thresholds)


def with_a_threshold(by_output: Mapping[str, Classes]) -> dict[str, Classes]:
    found = {name: classes for name, classes in by_output.items() if classes.decided}
    if not found:
        raise ModelError(
            "A threshold decides between two classes, or for each class of a multi-label output, "
            "and the model has no such output. Pass `classes` to `from_keras` or `load`. Of three "
            "or more classes the likeliest is chosen, unless the labels of the last fit were lists."
        )
    return found


def shown(by_output: Mapping[str, Classes]) -> Threshold:
    """As `Estimator.threshold` gives it."""

    def of_output(classes: Classes) -> Threshold:
        values = classes.thresholds or [_DEFAULT] * len(classes.decided)
        by_class = dict(zip(classes.decided, values, strict=True))
        return by_class if classes.is_multi_label else values[0]

    found = {name: of_output(classes) for name, classes in with_a_threshold(by_output).items()}
    return found if len(by_output) > 1 else found.popitem()[1]


def checked(
    given: Any, by_output: Mapping[str, Classes], argument: str
) -> dict[str, dict[Any, float]]:
    """Takes fractions that are arranged as in `shown`. One number stands for all below it."""
    outputs = with_a_threshold(by_output)
    if len(by_output) == 1:
        given = dict.fromkeys(outputs, given)
    found = {}
    for output, own in _for_each(given, list(outputs), argument).items():
        classes = outputs[output]
        if not classes.is_multi_label:
            own = {classes.decided[0]: own}
        by_class = _for_each(own, list(classes.decided), argument)
        found[output] = {name: _fraction(value, argument) for name, value in by_class.items()}
    return found


def _for_each(given: Any, names: list[Any], argument: str) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    unknown = [name for name in given if name not in names]
    if unknown:
        raise ArgumentError(
            f"`{argument}` has the key {listing(unknown)}, but there are thresholds only for "
            f"{listing(names)}."
        )
    return given


def _fraction(value: Any, argument: str) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= number <= 1:
        raise ArgumentError(f"`{argument}` must be a number from 0 to 1, got {value!r}.")
    return number


def with_thresholds(
    decisions: Decisions, new: Mapping[str, Mapping[Any, float]], by_output: Mapping[str, Classes]
) -> Decisions:
    """The outputs and the classes that `new` leaves out keep theirs."""
    thresholds = dict(decisions.thresholds)
    for output, by_class in new.items():
        names = by_output[output].decided
        old = thresholds.get(output) or [_DEFAULT] * len(names)
        thresholds[output] = tuple(map(by_class.get, names, old))
    return replace(decisions, thresholds=thresholds)
