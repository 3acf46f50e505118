"""The settings that a creator gave a model, by which one run is told from another."""

import contextlib
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

from orcalike.model.inspection import compiled_losses
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.utils.lazy_tf import Model
from orcalike.utils.nests import leaves, named_leaves

# These follow from the process, the host or the data.
_NOT_CHOSEN = frozenset(
    {"jit_compile", "module", "name", "registered_name", "seed", "vocabulary_size"}
)


def hyperparameters(model: Model) -> dict[str, Any]:
    """Returns plain values by names such as `optimizer.learning_rate`."""
    api = keras_api_of(model)
    found = dict[str, Any]()
    for number, optimizer in enumerate(api.optimizers(model)):
        found.update(_described(f"optimizer{number or ''}", optimizer))
    for number, (key, loss) in enumerate(named_leaves(compiled_losses(model))):
        found.update(_described(f"loss[{key or number}]" if key or number else "loss", loss))
    weights = leaves(api.loss_weights(model))
    if weights:
        found["loss_weights"] = [weight for weight in weights if isinstance(weight, int | float)]
    for number, layer in enumerate(api.layers(model)):
        if len(api.layers(layer)) == 1 and not isinstance(layer, api.keras.metrics.Metric):
            found.update(_described(f"layers[{number}]", layer, nested=False))
    return found


def _described(name: str, value: Any, *, nested: bool = True) -> dict[str, Any]:
    found = {
        name: value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)
    }
    if isinstance(value, types.FunctionType) and not is_of_keras(value):
        # Its bytecode would differ between versions of Python.
        given = (*value.__code__.co_consts, *inspect.getclosurevars(value).nonlocals.values())
        numbers = [repr(x) for x in given if isinstance(x, float)]
        found[f"{name}'s names and numbers"] = sorted({*value.__code__.co_names, *numbers})
    with contextlib.suppress(Exception):  # a class of the user's need not have a config
        found.update(_flat(name, value.get_config(), nested))
    return found


def _flat(name: str, config: Mapping[str, Any], nested: bool) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _NOT_CHOSEN:
            continue
        if isinstance(value, Mapping) and (nested or key.endswith("regularizer")):
            yield f"{name}.{key}", value.get("class_name")
            if isinstance(value.get("config"), Mapping):
                yield from _flat(f"{name}.{key}", value["config"], nested)
        elif value is None or isinstance(value, bool | int | float | str):
            yield f"{name}.{key}", value
        elif getattr(value, "shape", None) == ():
            yield f"{name}.{key}", float(value)
