"""Copies what a model has learned to and from NumPy arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.model.keras_api import keras_api_of

_RANK_STRIDE = 7919


@dataclass(frozen=True)
class ModelState:
    weights: list[np.ndarray]
    optimizer: list[np.ndarray]
    random: list[np.ndarray]  # as on rank 0


def read(variables: list[Any]) -> list[np.ndarray]:
    return [np.asarray(variable.numpy()) for variable in variables]


def assign(variables: list[Any], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def optimizer_variables(model: Any) -> list[Any]:
    """Builds the optimizers now, so that their state has the same layout everywhere."""
    api = keras_api_of(model)
    variables = []
    for optimizer in api.optimizers(model):
        api.build_optimizer(optimizer, list(model.trainable_variables))
        variables += api.optimizer_variables(optimizer)
    return variables


def capture_state(model: Any) -> ModelState:
    api = keras_api_of(model)
    return ModelState(
        weights=read(api.weights(model)),
        optimizer=read(optimizer_variables(model)),
        random=read(api.random_states(model)),
    )


def restore_state(model: Any, state: ModelState, rank: int = 0) -> bool:
    """Returns whether functions traced from the model are now out of date."""
    api = keras_api_of(model)
    variables = api.weights(model) + optimizer_variables(model)
    values = state.weights + state.optimizer
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        raise ModelError(
            "`model_creator` built another model than at its first call: the shapes of its "
            "weights or of its optimizer differ. It must build the same model each time and on "
            "every worker; pass what varies in `config`."
        )
    assign(variables, values)
    # Each rank gets a stream of its own, or all would draw the same dropout masks.
    streams = [value + np.asarray(rank * _RANK_STRIDE, value.dtype) for value in state.random]
    assign(api.random_states(model), streams)
    return api.refresh_after_restore(model)
