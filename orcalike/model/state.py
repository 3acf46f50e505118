"""Copies what a model has learned to and from NumPy arrays."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import Model, Variable
from orcalike.model.preprocessing import Vocabulary, capture_boundaries, capture_vocabularies
from orcalike.model.signature import TensorSpecs

_RANK_STRIDE = 7919


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """All that a model has and its creator does not give it, as plain values.

    Attributes:
        inputs: What the model takes, or `None` until it has seen data.
        weights: `None` until the model is built.
        random: The state of its random generators, as on rank 0.
        version: A name for this state, by which a process knows that it already holds it.
    """

    inputs: TensorSpecs | None = None
    vocabularies: list[Vocabulary] = field(default_factory=list)
    boundaries: list[list[float]] = field(default_factory=list)
    weights: list[np.ndarray] | None = None
    optimizer: list[np.ndarray] = field(default_factory=list)
    random: list[np.ndarray] = field(default_factory=list)
    version: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def changed(self, **changes: Any) -> "ModelState":
        """Returns a new version."""
        return replace(self, **changes, version=uuid.uuid4().hex)

    def with_variables(self, other: "ModelState") -> "ModelState":
        """Returns `other` with this state's vocabularies and boundaries."""
        inputs, terms = other.inputs or self.inputs, self.vocabularies
        return replace(other, inputs=inputs, vocabularies=terms, boundaries=self.boundaries)

    def with_preprocessing_of(self, model: Model) -> "ModelState":
        terms, boundaries = capture_vocabularies(model), capture_boundaries(model)
        return self.changed(vocabularies=terms, boundaries=boundaries)


def name_of(variable: Variable) -> str:
    return getattr(variable, "path", variable.name)


def read(variables: list[Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.numpy()) for variable in variables]


def assign(variables: list[Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def optimizer_variables(model: Model) -> list[Any]:
    """Builds the optimizers now, so that their state has the same layout everywhere."""
    api = keras_api_of(model)
    variables = []
    for optimizer in api.optimizers(model):
        api.build_optimizer(optimizer, list(model.trainable_variables))
        variables += api.optimizer_variables(optimizer)
    return variables


def capture_variables(model: Model) -> ModelState:
    api = keras_api_of(model)
    return ModelState(
        weights=read(api.weights(model)),
        optimizer=read(optimizer_variables(model)),
        random=read(api.random_states(model)),
    )


def restore_variables(model: Model, state: ModelState, rank: int = 0) -> bool:
    """Returns whether functions traced from the model are now out of date."""
    api = keras_api_of(model)
    variables = api.weights(model) + optimizer_variables(model)
    values = (state.weights or []) + state.optimizer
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
