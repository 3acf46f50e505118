"""Finds the layers and the variables of a model that keep statistics of its batches."""

from typing import Any, Literal

from orcalike.embeddings.dynamic import dynamic_table_of
from orcalike.model.variables import loose_in
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.utils.lazy_tf import Model, Variable, tf

BatchNorm = Literal["global", "local"]


def global_normalizations(model: Model, mode: BatchNorm) -> list[Any]:
    return [x for x in _normalizations(model) if mode == "global" or x.synchronized]


def local_layers(model: Model, mode: BatchNorm) -> list[Any]:
    """Those that each worker fills from its own rows, because the user has asked for that."""
    if mode == "global":
        return []
    normalizations = _normalizations(model)
    others = (x for x in keras_api_of(model).layers(model) if not is_of_keras(type(x)))
    own = [x for x in others if x not in normalizations and kept_by(x, model)]
    return [x for x in normalizations if x.trainable and not x.synchronized] + own


def local_statistics(model: Model, mode: BatchNorm) -> list[Variable]:
    return [variable for layer in local_layers(model, mode) for variable in kept_by(layer, model)]


def kept_variables(model: Model) -> list[Variable]:
    """The numbers that a step may change, but no optimizer does."""
    layers = keras_api_of(model).layers(model)
    return list({id(one): one for layer in layers for one in kept_by(layer, model)}.values())


def kept_by(layer: Any, model: Model) -> list[Variable]:
    """The `kept_variables` of the layer itself. A frozen one keeps none."""
    api = keras_api_of(model)
    held = [*api.own_untrained_weights(layer), *loose_in(layer, api)]
    numbers = (one for one in held if tf.as_dtype(one.dtype) != tf.string)
    is_keeping = layer.trainable and dynamic_table_of(layer) is None
    return [one for one in numbers if is_keeping and not one.trainable]


def _normalizations(model: Model) -> list[Any]:
    api = keras_api_of(model)
    return list(filter(api.is_batch_normalization, api.layers(model)))
