"""How class names relate to a model's outputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orcalike.errors import ArgumentError, ModelError
from orcalike.model.signature import Signature, TensorSpec
from orcalike.utils.checks import counted, listing

NO_CLASS = (
    "The model's output is NaN for some row, which therefore has no class. Look for a logarithm, a "
    "root or a division that such a row can upset."
)

_ABOVE_ZERO = np.finfo(np.float64).tiny  # TensorFlow takes anything smaller for zero
_LARGEST_LOGIT = 800.0  # past which a double's sigmoid is 0 or 1
_HALVINGS = 128

# One list of names, or one for each output that has classes.
ClassNames = Sequence[Any] | Mapping[str, Sequence[Any]]


@dataclass(frozen=True, kw_only=True)
class Classes:
    """The classes of one output, and how its values decide among them.

    Attributes:
        one_hot: Whether its loss takes a flag for each class, and not a class's number.
        is_one_unit: Whether one unit stands for two classes.
        may_be_several: Whether its units are independent, so that a row could have several classes.
        is_multi_label: Whether a row has a list of classes.
        thresholds: The probability from which the second of two classes is chosen, or with
            `is_multi_label` each class. Without them, it has to be above 0.5.
    """

    names: tuple[Any, ...]
    one_hot: bool
    is_one_unit: bool = False
    are_logits: bool = False
    may_be_several: bool = False
    is_multi_label: bool = False
    thresholds: tuple[float, ...] | None = None

    @property
    def decided(self) -> tuple[Any, ...]:
        """The classes that are chosen by a threshold. Of three or more, the likeliest is."""
        if self.is_multi_label:
            return self.names
        return self.names[1:] if len(self.names) == 2 else ()

    def as_multi_label(self) -> "Classes":
        return replace(self, is_multi_label=True, one_hot=True)

    def scores(self, output: Any) -> Any:
        """For each of `decided`. The output is an array or a tensor of doubles, with its units."""
        if self.is_multi_label or self.is_one_unit:
            return output
        if self.are_logits or self.thresholds is None:
            return output[..., 1:] - output[..., :1]
        return output[..., 1:]

    def probabilities(self, output: np.ndarray) -> np.ndarray:
        """Those that `thresholds` are compared with."""
        scores = replace(self, thresholds=()).scores(output.astype(np.float64))
        return _sigmoid(scores) if self.are_logits else scores.clip(0, 1)

    @functools.cached_property
    def least_scores(self) -> np.ndarray:
        """From which each class is chosen. A server then needs no arithmetic that could differ."""
        if self.thresholds is None:
            is_around_zero = self.are_logits or not (self.is_multi_label or self.is_one_unit)
            return np.array([_ABOVE_ZERO if is_around_zero else np.nextafter(0.5, 1)])
        thresholds = np.array(self.thresholds, np.float64)
        scores = _least_logits(thresholds) if self.are_logits else thresholds
        return np.where(thresholds > 0, scores, -np.inf)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def _least_logits(probabilities: np.ndarray) -> np.ndarray:
    """A logarithm could round to just above the logit that a threshold was taken from."""
    below = np.full_like(probabilities, -_LARGEST_LOGIT)
    reaching = np.full_like(probabilities, _LARGEST_LOGIT)
    for _ in range(_HALVINGS):
        middle = (below + reaching) / 2
        reaches = _sigmoid(middle) >= probabilities
        below = np.where(reaches, below, middle)
        reaching = np.where(reaches, middle, reaching)
    return reaching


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
        name: _classes(given[name], spec, signature)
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


def _classes(names: Sequence[Any], spec: TensorSpec, signature: Signature) -> Classes:
    units = spec.shape[-1] if spec.shape else 1
    is_one_unit = units == 1 and len(names) == 2
    if units != len(names) and not is_one_unit:
        raise ModelError(
            f"`classes` has {len(names)} names, but the model's output {spec.name!r} has shape "
            f"{spec.shape}. End the model with {len(names)} units"
            f"{', or with 1' if len(names) == 2 else ''}."
        )
    return Classes(
        names=tuple(names),
        one_hot=spec.labels == "like_output" and not is_one_unit,
        is_one_unit=is_one_unit,
        are_logits=spec.name in signature.logits,
        may_be_several=not is_one_unit and spec.name not in signature.exclusive,
    )
