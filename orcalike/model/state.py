"""Copies what a model has learned to and from NumPy arrays."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orcalike.errors import ModelError
from orcalike.model.keras_api import KERAS_3, keras_api_of
from orcalike.model.lazy_tf import Model, Variable, tf
from orcalike.model.preprocessing import (
    Vocabulary,
    capture_boundaries,
    capture_vocabularies,
    is_lookup,
)
from orcalike.model.signature import TensorSpecs, leaves
from orcalike.model.stateful import stateful_layers

_RANK_STRIDE = 7919


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """All that a model has and its creator does not give it, as plain values.

    Attributes:
        inputs: What the model takes, or `None` until it has seen data.
        weights: `None` until the model is built.
        others: Loose variables, loss scales and the optimizers of sub-models. Files of versions 1
            and 2 have none, and the creator's values then stay.
        random: The state of its random generators, as on rank 0.
        version: A name for this state, by which a process knows that it already holds it.
    """

    inputs: TensorSpecs | None = None
    vocabularies: list[Vocabulary] = field(default_factory=list)
    boundaries: list[list[float]] = field(default_factory=list)
    weights: list[np.ndarray] | None = None
    optimizer: list[np.ndarray] = field(default_factory=list)
    others: list[np.ndarray] = field(default_factory=list)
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


def view(variable: Variable) -> np.ndarray:
    """For reading at once. It saves the copy that `numpy()` makes."""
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
    layers = api.layers(model) if api is KERAS_3 else []  # Keras 2 tracks a `tf.Variable`
    layers = [layer for layer in layers if not is_lookup(layer, api)]  # whose state is a vocabulary
    held = leaves([value for layer in layers for _, value in sorted(vars(layer).items())])
    loose = [x for x in held if isinstance(x, tf.Variable) and x.dtype != tf.string]
    loose += leaves([layer.states for layer in stateful_layers(model) if layer.built])
    return list({id(variable): variable for variable in loose}.values())


def other_variables(model: Model) -> list[Variable]:
    """The state that is neither a weight nor a slot of the model's own optimizers."""
    api = keras_api_of(model)
    inner = filter(api.is_built, api.inner_optimizers(model))
    return [
        *loose_variables(model),
        *(v for one in api.built_optimizers(model) for v in api.loss_scale_variables(one)),
        *(v for one in inner for v in api.optimizer_variables(one)),
    ]


def capture_variables(model: Model) -> ModelState:
    api = keras_api_of(model)
    return ModelState(
        weights=read(api.weights(model)),
        optimizer=read(optimizer_variables(model)),
        others=read(other_variables(model)),
        random=read(api.random_states(model)),
    )


def restore_variables(model: Model, state: ModelState, rank: int = 0) -> bool:
    """Returns whether functions traced from the model are now out of date."""
    api = keras_api_of(model)
    variables = api.weights(model) + optimizer_variables(model)
    values = (state.weights or []) + state.optimizer + state.others
    variables += other_variables(model) if state.others else []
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
