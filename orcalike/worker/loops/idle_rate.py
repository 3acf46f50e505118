"""Refuses a fit that would change no weight, because earlier training has used its rate up."""

from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, tf

_NO_RATE = 1e-12  # a cosine ends at rounding noise
_SAMPLES = 16
_STEPS_IF_UNKNOWN = 10**6


def check_can_learn(model: Model, steps: int | None, fixed_rates: list[bool]) -> None:
    """`fixed_rates` tells for each optimizer whether a rate of 0 would last, and is unintended."""
    api = keras_api_of(model)
    for optimizer, is_fixed in zip(api.optimizers(model), fixed_rates, strict=True):
        done = int(optimizer.iterations)
        rate = api.rate_or_schedule(optimizer)
        if not done or not (callable(rate) or is_fixed):
            continue
        ahead = np.unique(np.geomspace(1, steps or _STEPS_IF_UNKNOWN, _SAMPLES).astype(int)) - 1
        if all(abs(_rate_at(rate, done + step)) < _NO_RATE for step in ahead):
            cause = "its schedule has ended" if callable(rate) else "an earlier fit has left it so"
            raise ModelError(
                "The learning rate would be 0 in all of this fit: the optimizer has taken "
                f"{done:,} steps, and {cause}. Give the model a new optimizer, as in "
                "`est.recompile(lambda model, config: model.compile(...))`. That keeps the weights."
            )


def _rate_at(rate: Any, step: int) -> float:
    """Keras takes a schedule, a function without arguments, or a value."""
    if callable(rate):
        rate = rate(tf.constant(step, tf.int64)) if hasattr(rate, "get_config") else rate()
    return float(np.asarray(rate))
