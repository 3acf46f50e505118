"""What Keras's files lose of a model that is being fine-tuned: what is frozen, and its adapters.

Keras adds a LoRA adapter to its kernel when it saves, and sets both halves to zero when it loads.
Neither half then ever gets a gradient.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, Variable


def describe(model: Model) -> dict[str, Any] | None:
    """As JSON, or `None` for a model that trains all that its layers can."""
    layers = _layers_with_weights(model)
    weights = keras_api_of(model).weights(model)
    if all(x.trainable for x in [*layers, *weights]) and not adapted_layers(model):
        return None
    return {
        "layers": [
            {
                "class": type(layer).__name__,
                "trainable": layer.trainable,
                "lora": [layer.lora_rank, layer.lora_alpha] if has_adapter(layer) else None,
            }
            for layer in layers
        ],
        "trainable": [bool(weight.trainable) for weight in weights],
    }


def arrange(model: Model, description: Mapping[str, Any] | None) -> None:
    """Before Keras fills a loaded model, so that its optimizer has the slots that were saved."""
    if description is None or description == describe(model):
        return
    api = keras_api_of(model)
    layers = _layers_with_weights(model)
    if [type(x).__name__ for x in layers] != [x["class"] for x in description["layers"]]:
        if any(saved["lora"] for saved in description["layers"]):
            raise ModelError(
                "The loaded model has other layers than the saved one, so its LoRA adapters have "
                "no place. Give `custom_objects` the classes that it was saved with."
            )
        return
    before = list(map(id, model.trainable_variables))
    for layer, saved in zip(layers, description["layers"], strict=True):  # the outer ones first
        layer.trainable = saved["trainable"]
        if saved["lora"] is not None:
            rank, alpha = saved["lora"]
            if not has_adapter(layer):
                layer.enable_lora(rank)
            layer.lora_alpha = alpha
    weights = api.weights(model)
    if len(weights) == len(description["trainable"]):
        for weight, trainable in zip(weights, description["trainable"], strict=True):
            if weight.trainable != trainable:
                weight.trainable = trainable
    if list(map(id, model.trainable_variables)) != before:
        _replace_optimizers(model)


def adapted_weights(model: Model) -> list[Variable]:
    """All weights of the layers that have an adapter."""
    return [weight for layer in adapted_layers(model) for weight in layer.weights]


def revive_adapters(model: Model) -> None:
    """Starts those that are all zero as new ones start, which changes no output."""
    keras = keras_api_of(model).keras
    for layer in adapted_layers(model):
        first, second = (x for x in layer.weights if x.name.startswith("lora_"))
        if not np.any(first.numpy()) and not np.any(second.numpy()):
            first.assign(keras.initializers.HeUniform()(first.shape, first.dtype))


def _replace_optimizers(model: Model) -> None:
    api = keras_api_of(model)
    for name, optimizer in list(vars(model).items()):
        if api.is_optimizer(optimizer) and api.is_built(optimizer):
            new = api.new_optimizer_like(optimizer)
            api.build_optimizer(new, list(model.trainable_variables))
            setattr(model, name, new)


def _layers_with_weights(model: Model) -> list[Any]:
    api = keras_api_of(model)
    return [layer for layer in api.layers(model) if api.weights(layer)]


def adapted_layers(model: Model) -> list[Any]:
    return list(filter(has_adapter, keras_api_of(model).layers(model)))


def has_adapter(layer: Any) -> bool:
    return getattr(layer, "lora_enabled", False) is True and hasattr(layer, "lora_alpha")
