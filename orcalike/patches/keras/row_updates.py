"""Runs the formulas of Keras 3's optimizers on some rows of a weight.

Keras has no hook between clipping a gradient and applying it, and `update_step` finds a weight's
slots in private lists. A plain `model.fit` must train a DynamicEmbedding too, so the hook stays.
"""

import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

from orcalike.patches.keras.api import KERAS_3
from orcalike.patches.keras.keras3 import clips
from orcalike.patches.tools import overriding
from orcalike.utils.lazy_tf import Tensor, Variable, tf

IsDiverted = Callable[[Any, Variable, Tensor], bool]
Update = Callable[[Any, list[Variable], list[Tensor], Tensor], None]

# These treat each value of a weight by itself. AdamW has the formula of Adam.
_BY_VALUE = ("SGD", "Adagrad", "Adam", "RMSprop", "Adadelta", "Adamax", "Nadam", "Ftrl", "Lion")
_NO_SLOTS = (
    "_variables",
    "_trainable_variables",
    "_accumulated_gradients",
    "_model_variables_moving_average",
)
_diverting = threading.Lock()


def divert(is_diverted: IsDiverted, update: Update) -> None:
    """`update` gets the chosen weights with their clipped gradients, and the learning rate."""
    with _diverting:
        _divert_once(is_diverted, update)


@functools.cache
def _divert_once(is_diverted: IsDiverted, update: Update) -> None:
    base = KERAS_3.keras.optimizers.Optimizer
    apply = base._backend_apply_gradients

    @tf.autograph.experimental.do_not_convert
    def diverting(optimizer: Any, grads: list[Tensor], weights: list[Variable]) -> Any:
        pairs = zip(weights, grads, strict=True)
        chosen = [is_diverted(optimizer, weight, gradient) for weight, gradient in pairs]
        if not any(chosen):
            return apply(optimizer, grads, weights)
        decay = optimizer._apply_weight_decay
        step = optimizer._backend_update_step

        def among(values: list[Any], wanted: bool) -> list[Any]:
            return [x for x, is_chosen in zip(values, chosen, strict=True) if is_chosen == wanted]

        def step_both(clipped: list[Tensor], _: object, rate: Tensor) -> None:
            if not all(chosen) or _has_formula_of(optimizer, "Nadam"):  # which counts in there
                step(among(clipped, False), among(weights, False), rate)
            update(optimizer, among(weights, True), among(clipped, True), rate)

        clip = functools.partial(_clipped, optimizer._clip_gradients, chosen)
        with (
            overriding(optimizer, "_clip_gradients", clip if clips(optimizer) else list),
            overriding(optimizer, "_apply_weight_decay", lambda _: decay(among(weights, False))),
            overriding(optimizer, "_backend_update_step", step_both),
        ):
            return apply(optimizer, grads, weights)

    base._backend_apply_gradients = diverting


def _clipped(clip: Callable[..., Any], chosen: list[bool], grads: list[Tensor]) -> list[Tensor]:
    """`global_clipnorm` makes a gradient dense, so Keras gets a table of only the used rows."""
    given = list(grads)
    used = {}
    for number in itertools.compress(range(len(grads)), chosen):
        values = grads[number].values
        used[number], places = tf.unique(grads[number].indices)
        shape = tf.stack([tf.size(used[number]), *values.shape[1:]])
        given[number] = tf.IndexedSlices(values, places, shape)
    results = list(clip(given))
    for number, indices in used.items():
        result = results[number]
        if isinstance(result, tf.IndexedSlices):
            results[number] = tf.IndexedSlices(result.values, tf.gather(indices, result.indices))
        else:
            results[number] = tf.IndexedSlices(result, indices)
    return results


def obstacle_to_rows(optimizer: Any) -> str | None:
    """Why it cannot update some rows without the others, and what to do, for a message."""
    if not any(_has_formula_of(optimizer, name) for name in _BY_VALUE):
        return (
            f"{type(optimizer).__name__}, which may need the whole table at once. Use one of "
            f"{', '.join(_BY_VALUE)} or AdamW."
        )
    if optimizer.gradient_accumulation_steps:
        return "`gradient_accumulation_steps`. Use a larger `batch_size` instead."
    return None


def leaves_unused_rows(optimizer: Any, weight: Variable) -> bool:
    """Whether it is SGD without a slot, or Adagrad with its one, and has no weight decay."""
    slots = list(slots_of(optimizer, weight))
    is_sgd = _has_formula_of(optimizer, "SGD") and not (optimizer.momentum or slots)
    is_adagrad = _has_formula_of(optimizer, "Adagrad") and slots == ["accumulators"]
    return (is_sgd or is_adagrad) and not _decays(optimizer, weight)


def slots_of(optimizer: Any, weight: Variable) -> dict[str, Variable]:
    """By names such as `accumulators`. Empty if the optimizer does not know the weight."""
    number = optimizer._trainable_variables_indices.get(optimizer._var_key(weight))
    if number is None:
        return {}
    count = len(optimizer._trainable_variables)
    found = {}
    for name, held in sorted(vars(optimizer).items()):
        if name not in _NO_SLOTS and isinstance(held, list) and len(held) == count:
            slot = held[number]
            if isinstance(slot, KERAS_3.keras.Variable) and slot.shape == weight.shape:
                found[name.lstrip("_")] = slot
    return found


def updated(
    optimizer: Any,
    weight: Variable,
    rows: list[Tensor],
    numbers: Tensor,
    values: Tensor,
    rate: Tensor,
) -> list[Tensor]:
    """Takes and returns some rows of the weight, and then of each of its `slots_of`.

    `values` are the gradient's slices, and `numbers` says which of these rows each belongs to.
    """
    names = list(slots_of(optimizer, weight))
    own, *slots = (_standing_in(weight, part) for part in rows)
    if _decays(optimizer, weight):
        decay = tf.cast(optimizer.weight_decay, own.dtype)
        own._value -= own._value * decay * tf.cast(rate, own.dtype)
    shape = tf.stack([tf.shape(rows[0], numbers.dtype)[0], *weight.shape[1:]])
    assignments = {
        "assign": _assign,
        "assign_add": functools.partial(_change, tf.add, tf.tensor_scatter_nd_add),
        "assign_sub": functools.partial(_change, tf.subtract, tf.tensor_scatter_nd_sub),
    }
    with contextlib.ExitStack() as stack:
        for name, slot in zip(names, slots, strict=True):
            attribute = name if name in vars(optimizer) else f"_{name}"
            stack.enter_context(overriding(optimizer, attribute, [slot]))
        for name, function in {**assignments, "_get_variable_index": lambda _: 0}.items():
            stack.enter_context(overriding(optimizer, name, function))
        optimizer.update_step(tf.IndexedSlices(values, numbers, shape), own, rate)
    return [one._value for one in (own, *slots)]


def _has_formula_of(optimizer: Any, name: str) -> bool:
    return type(optimizer).update_step is getattr(KERAS_3.keras.optimizers, name).update_step


def _decays(optimizer: Any, weight: Variable) -> bool:
    """Keras asks about the TensorFlow variable, whose name is the weight's whole path."""
    return bool(optimizer.weight_decay) and optimizer._use_weight_decay(weight._value)


def _standing_in(weight: Variable, rows: Tensor) -> Variable:
    stand_in = copy.copy(weight)
    vars(stand_in).update(_value=rows, _shape=(None, *weight.shape[1:]))
    return stand_in


def _assign(target: Variable, value: Tensor) -> None:
    _change(lambda _, new: new, tf.tensor_scatter_nd_update, target, value)


def _change(
    whole: Callable[..., Tensor], some: Callable[..., Tensor], target: Variable, value: Tensor
) -> None:
    value = tf.cast(value, target.dtype)
    if isinstance(value, tf.IndexedSlices):
        target._value = some(target._value, value.indices[:, None], value.values)
    else:
        target._value = whole(target._value, value)
