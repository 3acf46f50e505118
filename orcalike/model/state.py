"""Copies what a model has learned to and from NumPy arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.model.dialects import dialect_of

# A layer's terms, and their TF-IDF weights if it has any.
Vocabulary = tuple[list[Any], list[float] | None]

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
    dialect = dialect_of(model)
    variables = []
    for optimizer in dialect.optimizers(model):
        dialect.build_optimizer(optimizer, list(model.trainable_variables))
        variables += dialect.optimizer_variables(optimizer)
    return variables


def capture_state(model: Any) -> ModelState:
    dialect = dialect_of(model)
    return ModelState(
        weights=read(dialect.weights(model)),
        optimizer=read(optimizer_variables(model)),
        random=read(dialect.random_states(model)),
    )


def restore_state(model: Any, state: ModelState, rank: int = 0) -> bool:
    """Returns whether functions traced from the model are now out of date."""
    dialect = dialect_of(model)
    variables = dialect.weights(model) + optimizer_variables(model)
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
    assign(dialect.random_states(model), streams)
    return dialect.refresh_after_restore(model)


def capture_vocabularies(model: Any) -> list[Vocabulary]:
    return [_vocabulary(layer) for layer in _lookup_layers(model)]


def restore_vocabularies(model: Any, vocabularies: list[Vocabulary]) -> None:
    """A creator that builds terms from a `set` orders them differently in each process."""
    for layer, (terms, idf_weights) in zip(_lookup_layers(model), vocabularies, strict=True):
        if terms != _vocabulary(layer)[0]:
            layer.set_vocabulary(terms, idf_weights=idf_weights)


def _lookup_layers(model: Any) -> list[Any]:
    dialect = dialect_of(model)
    kinds = (dialect.keras.layers.StringLookup, dialect.keras.layers.IntegerLookup)
    inner = [getattr(layer, "_lookup_layer", layer) for layer in dialect.layers(model)]
    return list({id(layer): layer for layer in inner if isinstance(layer, kinds)}.values())


def _vocabulary(layer: Any) -> Vocabulary:
    weights = layer.idf_weights.numpy().tolist() if layer.output_mode == "tf_idf" else None
    return np.asarray(layer.get_vocabulary(), dtype=object).tolist(), weights
