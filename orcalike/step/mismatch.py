"""Measures how two results of one step differ, and words that for the user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from orcalike.model.variables import name_of
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.utils.checks import listing
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf

# These are all relative.
_TOLERANCE = 1e-4
_ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-18}
_MARGIN = 4  # over what rounding has been seen to do
_SMALL_PART = 0.01  # of the whole gradient's norm, below which a weight's own is mostly rounding
_SMALL_VALUE = 1e-2  # below which a log's or a variable's difference counts as absolute
_SMALL_GRADIENT = 1e-3

_GATHER = "compute it from `orcalike.worker_context().all_gather(...)` of its inputs"

Kind = Literal["gradient", "log", "variable"]


class Quantity(NamedTuple):
    """One of a step's results. `number` is its place among those of its kind."""

    kind: Kind
    number: int
    name: str


Differences = dict[Quantity, float]


@dataclass(frozen=True)
class StepResult:
    """The gradients that a step gave its optimizers, its logs, and the other variables after it."""

    gradients: list[tuple[Variable, Tensor]]
    logs: dict[str, np.ndarray]
    variables: list[tuple[Variable, Tensor]]


@dataclass(frozen=True)
class Mismatch:
    """What has been seen. `advice` is given where that alone shows the cause."""

    finding: str
    kinds: frozenset[Kind] = frozenset()
    has_other_loss: bool = False
    advice: str | None = None


OUT_OF_STEP = Mismatch(
    "The workers do not make the same exchanges in a step.",
    advice="Most likely it asks a tape for gradients, or calls `all_gather` or a normalization, "
    "once for each row or only for some rows. Do that once for the batch, or use `tf.map_fn` for "
    "the gradients of single rows.",
)
UNREPEATABLE = Mismatch(
    "Its step gives another result each time on the same rows.",
    advice="Most likely it draws from NumPy's or Python's random numbers, which workers cannot "
    "share. Draw from `keras.random`, or augment the rows in a `transform`.",
)
HIDDEN_STATE = Mismatch(
    "It draws random numbers whose state is hidden inside TensorFlow.",
    advice="That happens inside `tf.vectorized_map` and inside a loaded SavedModel. Draw for all "
    "rows at once, or call that part with `training=False`.",
)


def rounding_of(model: Model) -> float:
    layers = keras_api_of(model).layers(model)
    dtypes = {layer.compute_dtype for layer in layers}
    if any(getattr(layer, "quantization_mode", None) == "float8" for layer in layers):
        dtypes.add("bfloat16")  # to which it rounds a bias's gradient
    return max(_ROUNDING.get(dtype, _ROUNDING["float32"]) for dtype in dtypes)


def least_tolerance(model: Model) -> float:
    return max(_TOLERANCE, _MARGIN * rounding_of(model))


def differences(whole: StepResult, other: StepResult) -> Differences:
    return {
        **_gradient_differences(whole, other),
        **_log_differences(whole, other),
        **_variable_differences(whole, other),
    }


def exceeding(
    found: Differences, tolerance: float, rounding: Sequence[Differences] = ()
) -> Differences:
    """A value that is not finite passes, and is left for the training to report."""

    def allowed(quantity: Quantity) -> float:
        return tolerance + _MARGIN * max((seen.get(quantity, 0) for seen in rounding), default=0)

    return {quantity: size for quantity, size in found.items() if size > allowed(quantity)}


def described(found: Differences, whole: StepResult, shares: StepResult, rows: int) -> Mismatch:
    def worst(kind: Kind, count: int) -> list[Quantity]:
        alike = (quantity for quantity in found if quantity.kind == kind)
        return sorted(alike, key=found.__getitem__, reverse=True)[:count]

    findings = [
        *(
            f"the gradient of {x.name!r} is off by {_percent(found[x])}"
            for x in worst("gradient", 1)
        ),
        *(
            f"{name!r} is {_shown(shares.logs[name])} instead of {_shown(whole.logs[name])}"
            for *_, name in worst("log", 3)
        ),
        *(f"the variable {x.name!r} gets another value" for x in worst("variable", 1)),
    ]
    return Mismatch(
        f"When {rows} rows are computed in shares, {', and '.join(findings)}.",
        frozenset(quantity.kind for quantity in found),
        any(quantity.kind == "log" and quantity.name == "loss" for quantity in found),
    )


def message(model: Model, found: Mismatch, mixing_layers: Sequence[Any] = ()) -> str:
    advice = found.advice or _diagnosis(model, found)
    if mixing_layers:
        names = listing([layer.name for layer in mixing_layers])
        advice = (
            f"The cause is in {names}. Such a layer sums or compares rows, or draws random numbers "
            "row by row, and sees only one worker's rows. Make a term of `add_loss` a mean over "
            "rows. Draw for all rows at once, with the batch as the first axis. For anything else, "
            f"{_GATHER}."
        )
    return (
        f"On several workers, this model does not give one process's result. {found.finding} "
        f'{advice} With `num_workers=1` the result is exact, and `check="warn"` trains regardless.'
    )


def _diagnosis(model: Model, found: Mismatch) -> str:
    methods = ("train_step", "test_step", "call")
    own = [f"`{name}`" for name in methods if not is_of_keras(getattr(type(model), name))]
    place = f"the model's {' or '.join(own)}" if own else "an operation between the model's layers"
    if found.kinds == {"variable"}:
        return f"Most likely {place} fills it from one worker's rows. To mend it, {_GATHER}."
    if "gradient" not in found.kinds and not found.has_other_loss:
        return (
            "Most likely that metric's state does not add up over rows. Pass the metric to "
            f"`compile`, or {_GATHER}."
        )
    if "log" not in found.kinds and not own:
        return (
            "The loss agrees, so most likely a custom gradient mixes rows. If the model has none, "
            "orcalike has summed the gradients wrongly; please report that."
        )
    return (
        f"Most likely a term in {place} sums over rows or compares them, and sees only one "
        f"worker's. Make it a mean over rows, or {_GATHER}."
    )


def _gradient_differences(whole: StepResult, shares: StepResult) -> Differences:
    pairs = [
        (weight, ours, theirs)
        for (weight, theirs), (_, ours) in zip(whole.gradients, shares.gradients, strict=True)
        if ours is not None and theirs is not None
    ]
    norms = [_distance(theirs, None) for _, _, theirs in pairs]
    floor = _SMALL_PART * math.hypot(*norms) + _SMALL_GRADIENT
    return {
        Quantity("gradient", number, name_of(weight)): _distance(ours, theirs) / max(norm, floor)
        for number, ((weight, ours, theirs), norm) in enumerate(zip(pairs, norms, strict=True))
    }


def _variable_differences(whole: StepResult, shares: StepResult) -> Differences:
    found = {}
    for number, (variable, theirs) in enumerate(whole.variables):
        ours = shares.variables[number][1]
        size = float(not np.array_equal(ours, theirs))
        if size and theirs.dtype.is_floating:
            size = _distance(ours, theirs) / max(_distance(theirs, None), _SMALL_VALUE)
        found[Quantity("variable", number, name_of(variable))] = size
    return found


def _distance(one: Tensor, other: Tensor | None) -> float:
    """A sparse gradient stays sparse, since its table may be most of the memory."""
    signed = [(1, one)] if other is None else [(1, one), (-1, other)]
    if all(isinstance(gradient, tf.IndexedSlices) for _, gradient in signed):
        ids, places = tf.unique(tf.concat([tf.cast(g.indices, tf.int64) for _, g in signed], 0))
        values = tf.concat([sign * tf.cast(g.values, tf.float32) for sign, g in signed], 0)
        return float(tf.norm(tf.math.unsorted_segment_sum(values, places, tf.size(ids))))
    first, *second = (tf.cast(tf.convert_to_tensor(g), tf.float32) for _, g in signed)
    return float(tf.norm(first - second[0] if second else first))


def _log_differences(whole: StepResult, shares: StepResult) -> Differences:
    found = {}
    for number, (name, theirs) in enumerate(whole.logs.items()):
        ours = shares.logs.get(name)
        if ours is not None and theirs.dtype.kind in "fiu" and ours.shape == theirs.shape:
            scale = max(float(np.linalg.norm(theirs)), _SMALL_VALUE)
            found[Quantity("log", number, name)] = float(np.linalg.norm(ours - theirs)) / scale
    return found


def _percent(fraction: float) -> str:
    return f"{np.format_float_positional(100 * fraction, 2, fractional=False, trim='-')}%"


def _shown(value: np.ndarray) -> str:
    return np.array2string(value, formatter={"float_kind": "{:.5g}".format}, threshold=6)
