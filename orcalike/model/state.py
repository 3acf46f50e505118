"""Copies what a model has learned to and from NumPy arrays."""

import contextlib
import math
import uuid
from collections.abc import Iterator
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

VARIABLES = ("weights", "optimizer", "others", "random")  # the kinds that a state has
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
        has_optimizers: Whether it has their variables. If not, they stay as the creator made them.
        version: A name for this state, by which a process knows that it already holds it.
    """

    inputs: TensorSpecs | None = None
    vocabularies: list[Vocabulary] = field(default_factory=list)
    boundaries: list[list[float]] = field(default_factory=list)
    weights: list[np.ndarray] | None = None
    optimizer: list[np.ndarray] = field(default_factory=list)
    others: list[np.ndarray] = field(default_factory=list)
    random: list[np.ndarray] = field(default_factory=list)
    has_optimizers: bool = True
    version: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array for name in VARIABLES for array in getattr(self, name) or ()]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def without_variables(self) -> "ModelState":
        """The same version, from which a model gets its creator's variables."""
        return replace(self, weights=None, optimizer=[], others=[], random=[])

    def for_inference(self, loose: int) -> "ModelState":
        """The same version without the optimizers. The model has so many loose variables."""
        return replace(self, optimizer=[], others=self.others[:loose], has_optimizers=False)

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
    layers = api.layers(model) if api is KERAS_3 else []  # Keras 2 tracks a `tf.Variable`
    layers = [layer for layer in layers if not is_lookup(layer, api)]  # whose state is a vocabulary
    held = leaves([value for layer in layers for _, value in sorted(vars(layer).items())])
    loose = [x for x in held if isinstance(x, tf.Variable) and x.dtype != tf.string]
    loose += leaves([layer.states for layer in stateful_layers(model) if layer.built])
    return list({id(variable): variable for variable in loose}.values())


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


def capture_variables(model: Model, rank: int = 0, *, as_views: bool = False) -> ModelState:
    api = keras_api_of(model)

    def values(variables: list[Variable]) -> list[np.ndarray]:
        return list(map(view, variables)) if as_views else read(variables)

    return ModelState(
        weights=values(api.weights(model)),
        optimizer=values(optimizer_variables(model)),
        others=values(other_variables(model)),
        random=[np.asarray(x - _stream_offset(x, rank)) for x in read(api.random_states(model))],
    )


def view_without_optimizers(model: Model) -> ModelState:
    api = keras_api_of(model)
    return ModelState(
        weights=list(map(view, api.weights(model))),
        others=read(loose_variables(model)),
        random=read(api.random_states(model)),
        has_optimizers=False,
    )


def variable_bytes(model: Model) -> int:
    api = keras_api_of(model)
    variables = api.weights(model) + optimizer_variables(model) + other_variables(model)
    return sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)


def restore_variables(model: Model, state: ModelState, rank: int = 0) -> bool:
    """Returns whether functions traced from the model are now out of date."""
    api = keras_api_of(model)
    variables = api.weights(model) + (optimizer_variables(model) if state.has_optimizers else [])
    values = (state.weights or []) + state.optimizer + state.others
    if state.others:
        variables += other_variables(model) if state.has_optimizers else loose_variables(model)
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        raise ModelError(
            "`model_creator` built another model than at its first call: the shapes of its "
            "weights or of its optimizer differ. It must build the same model each time and on "
            "every worker; pass what varies in `config`."
        )
    assign(variables, values)
    assign(api.random_states(model), [x + _stream_offset(x, rank) for x in state.random])
    return api.refresh_after_restore(model)


def _stream_offset(random_state: np.ndarray, rank: int) -> np.ndarray:
    """Each rank gets a stream of its own, or all would draw the same dropout masks."""
    return np.asarray(rank * _RANK_STRIDE, random_state.dtype)


@contextlib.contextmanager
def restoring(variables: list[Variable]) -> Iterator[None]:
    """TensorFlow copies a value that has been read only if its variable is then changed."""
    values = [tf.identity(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
