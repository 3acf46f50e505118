"""An optimizer's learning rate, and the state that it derives from the weights."""

from typing import Any

import numpy as np

from orcalike.model.variables import loose_variables
from orcalike.patches.keras.api import KerasApi, keras_api_of
from orcalike.utils.lazy_tf import Model, Variable, tf

_PROBE_VALUE = 7.0


def learning_rates(model: Model) -> list[float | None]:
    """One for each optimizer. `None` stands for a schedule."""
    api = keras_api_of(model)
    rates = map(api.rate_or_schedule, api.optimizers(model))
    return [None if callable(rate) else float(np.asarray(rate)) for rate in rates]


def set_learning_rates(model: Model, rates: list[float | None]) -> None:
    optimizers = keras_api_of(model).optimizers(model)
    for optimizer, rate, before in zip(optimizers, rates, learning_rates(model), strict=True):
        if rate is not None and before is not None:
            optimizer.learning_rate = rate


def restart_optimizers(model: Model) -> None:
    """Gives them the state of new ones for the present weights. Their learning rates stay."""
    api = keras_api_of(model)
    for optimizer in api.built_optimizers(model):
        _restart(api, optimizer, model)


def follow_first_weights(model: Model) -> None:
    """Before the first step. Keras builds an optimizer then, but ours was built earlier.

    ScheduleFreeAdamW, for one, has copied the weights of that time, and would return to them.
    """
    api = keras_api_of(model)
    for optimizer in api.built_optimizers(model):
        if not int(api.steps_taken(optimizer).numpy()) and _copies_weights(api, optimizer):
            _restart(api, optimizer, model)


def _copies_weights(api: KerasApi, optimizer: Any) -> bool:
    slots = _new_slots(api, optimizer, [api.new_variable(_PROBE_VALUE)])
    return any(slot.shape == (1,) and slot.numpy()[0] == _PROBE_VALUE for slot in slots)


def _restart(api: KerasApi, optimizer: Any, model: Model) -> None:
    if not api.is_built(optimizer):
        api.build_optimizer(optimizer, list(model.trainable_variables))
    own = api.optimizer_variables(optimizer)
    weights = api.built_for(optimizer, [*model.trainable_variables, *loose_variables(model)])
    new = _new_slots(api, optimizer, weights)
    if [slot.shape for slot in own] == [slot.shape for slot in new]:
        for slot, value in zip(own, new, strict=True):
            slot.assign(tf.convert_to_tensor(value))


def _new_slots(api: KerasApi, optimizer: Any, weights: list[Variable]) -> list[Variable]:
    """Empty for an optimizer of the user's that cannot be made from its config."""
    try:
        new = api.new_optimizer_like(optimizer)
        api.build_optimizer(new, weights)
    except Exception:
        return []
    return api.optimizer_variables(new)
