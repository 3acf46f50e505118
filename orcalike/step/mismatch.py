"""Measures how two results of one step differ, and words that for the user."""

import math
from dataclasses import dataclass

import numpy as np

from orcalike.model.inspection import has_own
from orcalike.model.variables import name_of
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf

# Relative. Another number of rows rounds differently, and may flip a ReLU that is near zero.
_GRADIENT_TOLERANCE = 1e-2
_LOG_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 1e-1
_NEGLIGIBLE = 1e-5
_SMALL_PART = 0.01  # of the whole gradient's norm, below which a weight's own is mostly rounding

_GATHER = "compute it from `orcalike.worker_context().all_gather(...)` of its inputs"


@dataclass(frozen=True)
class StepResult:
    """The gradients that a step gave to its optimizers, and its loss and metrics."""

    gradients: list[tuple[Variable, Tensor]]
    logs: dict[str, np.ndarray]


@dataclass(frozen=True)
class Mismatch:
    """`size` adds up the relative differences that rounding cannot explain."""

    size: float
    message: str


def compare(model: Model, whole: StepResult, shares: StepResult, rows: int) -> Mismatch | None:
    """A value that is not finite compares as equal, and is left for the training to report."""
    dtypes = {layer.compute_dtype for layer in keras_api_of(model).layers(model)}
    floor = _HALF_PRECISION_TOLERANCE * bool(dtypes & {"float16", "bfloat16"})
    weights = {
        n: d for n, d in _gradient_differences(whole, shares) if d > (floor or _GRADIENT_TOLERANCE)
    }
    logs = {n: d for n, d in _log_differences(whole, shares) if d > (floor or _LOG_TOLERANCE)}
    if not weights and not logs:
        return None
    findings = [
        f"{name!r} is {_shown(shares.logs[name])} instead of {_shown(whole.logs[name])}"
        for name in list(logs)[:3]
    ]
    if weights:
        worst = max(weights, key=weights.__getitem__)
        findings.insert(0, f"the gradient of {worst!r} is off by {weights[worst]:.0%}")
    return Mismatch(
        max(weights.values(), default=0) + sum(logs.values()),
        f"On several workers, this model does not give one process's result. When {rows} rows are "
        f"computed in shares, {', and '.join(findings)}. {_diagnosis(model, bool(weights), logs)} "
        'With `num_workers=1` the result is exact, and `check="off"` skips this check.',
    )


def _diagnosis(model: Model, of_gradients: bool, logs: dict[str, float]) -> str:
    has_own_step = has_own(model, "train_step") or has_own(model, "test_step")
    if of_gradients and not logs and has_own(model, "train_step"):
        return (
            "Most likely its `train_step` clips or rescales a gradient, which there is only one "
            "worker's. Use the optimizer's `clipnorm`, `global_clipnorm` or `clipvalue` instead. "
            f"If its loss sums or compares rows, {_GATHER}."
        )
    if of_gradients and not logs:
        return (
            "The loss agrees, so most likely a custom gradient mixes rows. If the model has none, "
            "orcalike has summed the gradients wrongly; please report that."
        )
    if not of_gradients and "loss" not in logs:
        return (
            "Most likely that metric's state does not add up over rows. Pass the metric to "
            f"`compile`, or {_GATHER}."
        )
    places = "its own step, " * has_own_step + "`add_loss` or a layer"
    return (
        f"Most likely a term in {places} sums over rows or compares them, and sees only one "
        f"worker's. Make it a mean over rows, or {_GATHER}."
    )


def _gradient_differences(whole: StepResult, shares: StepResult) -> list[tuple[str, float]]:
    pairs = [
        (weight, ours, theirs)
        for (weight, theirs), (_, ours) in zip(whole.gradients, shares.gradients, strict=True)
        if ours is not None and theirs is not None
    ]
    norms = [_distance(theirs, None) for _, _, theirs in pairs]
    floor = _SMALL_PART * math.hypot(*norms) + _NEGLIGIBLE / _GRADIENT_TOLERANCE
    return [
        (name_of(weight), _distance(ours, theirs) / max(norm, floor))
        for (weight, ours, theirs), norm in zip(pairs, norms, strict=True)
    ]


def _distance(one: Tensor, other: Tensor | None) -> float:
    """A sparse gradient stays sparse, since its table may be most of the memory."""
    signed = [(1, one)] if other is None else [(1, one), (-1, other)]
    if all(isinstance(gradient, tf.IndexedSlices) for _, gradient in signed):
        ids, places = tf.unique(tf.concat([tf.cast(g.indices, tf.int64) for _, g in signed], 0))
        values = tf.concat([sign * tf.cast(g.values, tf.float32) for sign, g in signed], 0)
        return float(tf.norm(tf.math.unsorted_segment_sum(values, places, tf.size(ids))))
    first, *second = (tf.cast(tf.convert_to_tensor(g), tf.float32) for _, g in signed)
    return float(tf.norm(first - second[0] if second else first))


def _log_differences(whole: StepResult, shares: StepResult) -> list[tuple[str, float]]:
    differences = []
    for name, theirs in whole.logs.items():
        ours = shares.logs.get(name)
        if ours is not None and theirs.dtype.kind in "fiu" and ours.shape == theirs.shape:
            scale = max(float(np.linalg.norm(theirs)), _NEGLIGIBLE / _LOG_TOLERANCE)
            differences.append((name, float(np.linalg.norm(ours - theirs)) / scale))
    return differences


def _shown(value: np.ndarray) -> str:
    return np.array2string(value, formatter={"float_kind": "{:.4g}".format}, threshold=6)
