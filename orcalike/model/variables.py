"""Finds a model's variables, and reads and writes them as NumPy arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from orcalike.model.preprocessing.layers import is_lookup
from orcalike.model.running.stateful import stateful_layers
from orcalike.patches.keras.api import KERAS_3, KerasApi, keras_api_of
from orcalike.utils.lazy_tf import Model, Variable, tf
from orcalike.utils.nests import leaves


def name_of(variable: Variable) -> str:
    return getattr(variable, "path", variable.name)


def read(variables: list[Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.numpy()) for variable in variables]


def view(variable: Variable) -> np.ndarray:
    """Saves the copy that `numpy()` makes. While it lives, an update must copy the variable."""
    return np.asarray(tf.convert_to_tensor(variable))


def assign(variables: list[Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        is_bytes = value.dtype.kind == "V"  # as bfloat16 comes back from a NumPy file
        variable.assign(
            value.view(tf.as_dtype(variable.dtype).as_numpy_dtype) if is_bytes else value
        )


def optimizer_variables(model: Model) -> list[Any]:
    """Builds the optimizers now, so that their state has the same layout everywhere."""
    api = keras_api_of(model)
    variables = []
    for optimizer in api.optimizers(model):
        api.build_optimizer(optimizer, list(model.trainable_variables))
        variables += api.optimizer_variables(optimizer)
    return variables


def loose_variables(model: Model) -> list[Variable]:
    """The variables that a model or its layers hold, and that Keras takes for no weights."""
    api = keras_api_of(model)
    loose = [variable for layer in api.layers(model) for variable in loose_in(layer, api)]
    loose += leaves([layer.states for layer in stateful_layers(model) if layer.built])
    return list({id(variable): variable for variable in loose}.values())


def loose_in(layer: Any, api: KerasApi) -> list[Variable]:
    """Keras 2 tracks a `tf.Variable`, and the state of a lookup layer is its vocabulary."""
    if api is not KERAS_3 or is_lookup(layer, api):
        return []
    held = leaves([value for _, value in sorted(vars(layer).items())])
    return [x for x in held if isinstance(x, tf.Variable) and x.dtype != tf.string]


def untrained_variables(model: Model) -> list[Variable]:
    """The weights and loose variables that no optimizer changes."""
    trained = set(map(id, model.trainable_variables if model.built else ()))
    variables = keras_api_of(model).weights(model) + loose_variables(model)
    return [variable for variable in variables if id(variable) not in trained]


def non_finite(variables: list[Variable]) -> list[Variable]:
    floating = (v for v in variables if tf.as_dtype(v.dtype).is_floating)
    return [variable for variable in floating if not np.isfinite(view(variable)).all()]


def other_variables(model: Model) -> list[Variable]:
    """The state that is neither a weight nor a slot of the model's own optimizers."""
    api = keras_api_of(model)
    inner = filter(api.is_built, api.inner_optimizers(model))
    return [
        *loose_variables(model),
        *(v for one in api.built_optimizers(model) for v in api.loss_scale_variables(one)),
        *(v for one in inner for v in api.optimizer_variables(one)),
    ]


@contextlib.contextmanager
def restoring(variables: list[Variable]) -> Iterator[None]:
    """TensorFlow copies a value that has been read only if its variable is then changed."""
    values = [tf.identity(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
