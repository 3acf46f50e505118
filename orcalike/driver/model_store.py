"""The driver's record of a model: the one copy that outlives any worker."""

import contextlib
import dataclasses
import gc
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from orcalike.checkpoint.format import Checkpoint
from orcalike.cluster.digests import digest
from orcalike.cluster.serialization import SerializedCode, as_it_is_now, serialize
from orcalike.cluster.worker_context import acting_as
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.rules import Rules
from orcalike.distributed import large_state
from orcalike.driver import state_files
from orcalike.driver.model_facts import FACTS, loose_variable_count
from orcalike.errors import ArgumentError, ModelError
from orcalike.model.answers import Answers
from orcalike.model.devices import CPU, use_only_gpus
from orcalike.model.factory import ModelFactory
from orcalike.model.inspection import declared_inputs, with_lengths
from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import Model, tf
from orcalike.model.preprocessor import has_preprocessor
from orcalike.model.settings import current_settings, settings_of, with_settings_of
from orcalike.model.signature import Shape, Signature, TensorSpecs
from orcalike.model.state import (
    ModelState,
    capture_variables,
    optimizer_variables,
    restore_variables,
    variable_bytes,
    view_without_optimizers,
)
from orcalike.utils.mapped_files import release_pages

T = TypeVar("T")


@dataclasses.dataclass
class RememberedArguments:
    """What later calls take over from the last `fit`. It is saved with the model."""

    features: dict[str, list[str]] | None = None
    labels: dict[str, list[str]] | None = None
    padded_lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    column_shapes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    batch_size: int = 32
    passes: int = 0  # over the data so far, so that the next fit shuffles differently
    raw_columns: RawColumns | None = None
    weight: str | None = None  # the column that goes with `labels`
    is_pretrained: bool = False  # whether weights from elsewhere have been loaded

    def to_notes(self) -> dict[str, Any]:
        """What came after `habits` has keys of its own, which a reader may ignore."""
        habits = dict(vars(self))
        later = {name: habits.pop(name) for name in ("weight", "is_pretrained")}
        raw = habits.pop("raw_columns")
        return {"habits": habits, "raw_columns": raw and raw.to_json(), **later}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> "RememberedArguments":
        raw = notes.get("raw_columns")
        return cls(
            **notes.get("habits", {}),
            raw_columns=raw and RawColumns.from_json(raw),
            weight=notes.get("weight"),
            is_pretrained=notes.get("is_pretrained", False),
        )


class ModelStore:
    """Holds a model's factory and its latest state, from which any process can rebuild it.

    It calls the creator on the driver too, at first use, to get the first weights and to find
    mistakes early. It lets go of that copy if it is large, and builds another only on demand.

    Attributes:
        code: The factory, serialized. Read `state` first, which may change it.
        model_id: Changes whenever a worker's copy of the model cannot be used any more.
        shipped_id: The `model_id` of which workers have built a copy like the driver's.
        loaded_digest: Of the weights that were last loaded from a file.
    """

    def __init__(self, factory: ModelFactory, rules: Rules, workers: int) -> None:
        self.factory, self.rules, self.code = factory, rules, _serialized(factory)
        self.remembered = RememberedArguments()
        self.model_id = uuid.uuid4().hex
        self.shipped_id: str | None = None
        self.loaded_digest: str | None = None
        self._workers, self._state = workers, ModelState()
        self._model: Model | None = None
        self._facts: dict[Callable[[Model], Any], Any] = {}  # of a model that has been released
        self._layer_classes: list[str] | None = None
        self._signature: Signature | None = None
        self._changing, self._answering = threading.Lock(), threading.Lock()
        self._answers: tuple[str, Answers | None] = "", None  # and the version that they are of

    @property
    def model(self) -> Model:
        """The driver's own copy. Its weights may be old; `fresh_copy` has the latest."""
        self._ensure_created()
        if (model := self._model) is None:
            model = self._model = self.fresh_copy()
        return model

    @property
    def state(self) -> ModelState:
        self._ensure_created()
        return self._state

    @state.setter
    def state(self, state: ModelState) -> None:
        self._state = state_files.on_disk_if_large(state)

    @property
    def layer_classes(self) -> list[str]:
        """The classes of the layers, in the model as its creator returns it."""
        self._ensure_created()
        return self._layer_classes or []

    def fact(self, question: Callable[[Model], T]) -> T:
        """Returns `question(model)`. For one of `FACTS`, a released model is not built again."""
        if self._model is None and question in self._facts:
            return self._facts[question]
        return question(self.model)

    def notes(self, remembered: RememberedArguments) -> dict[str, Any]:
        """What a file holds beside Keras's own entries, as far as training does not change it."""
        inputs = self.state.inputs
        return {
            "seed": self.factory.seed,
            **remembered.to_notes(),
            "classes": self.rules.classes,
            "fill_nulls": self.rules.fills,
            "transform": self.rules.transform_name,
            "inputs": inputs and inputs.to_json(),
            "keras_settings": self.fact(settings_of),
        }

    def answers(self, state: ModelState) -> Answers | None:
        """For whoever rebuilds the model in this state. A large model is not built for them."""
        with self._answering:
            if self._answers[0] != state.version:
                self._answers = state.version, self._answers_in(state)
            return self._answers[1]

    def _answers_in(self, state: ModelState) -> Answers | None:
        if (model := self._model) is None or state.weights is None:
            return None
        own = view_without_optimizers(model).weights or []
        if [x.shape for x in own] != [x.shape for x in state.weights]:  # the workers have built it
            return None
        if large_state.is_large(state) and not all(map(np.array_equal, own, state.weights)):
            return None
        with self.as_rank_0():
            if not large_state.is_large(state):
                restore_variables(model, state.for_inference(loose_variable_count(model)))
            return Answers.of(model, state.inputs)

    def state_for_inference(self) -> ModelState:
        return self.state.for_inference(self.fact(loose_variable_count))

    def any_copy(self) -> Model:
        """For a look at its layers. Its variables may be those that the creator gave it."""
        state = self.state
        if (model := self._model) is not None:
            return model
        with self.as_rank_0():
            return self.factory.recreate(state.without_variables())

    def release_model(self) -> None:
        """Frees the driver's copy of a large model."""
        if (model := self._model) is not None and large_state.is_large(self._state):
            self._facts = {question: question(model) for question in FACTS}
            self._model = model = None
            gc.collect()  # a Keras model is full of cycles

    @contextlib.contextmanager
    def as_rank_0(self, device: str | None = CPU) -> Iterator[None]:
        """The driver has reserved no GPU."""
        with acting_as(0, self._workers), tf.device(device):
            yield

    def fresh_copy(self, device: str | None = CPU) -> Model:
        state = self.state
        with self.as_rank_0(device):
            model = self.factory.recreate(state)
            if not state.has_optimizers:
                optimizer_variables(model)
        release_pages()
        return model

    def built_copy(self) -> Model:
        model = self.fresh_copy()
        if not model.built and self.state.weights is None:
            raise ModelError(
                "The model has no weights yet, because it does not know the shape of its input. "
                "Start it with `keras.Input(...)`, call it once in `model_creator`, or `fit` first."
            )
        return model

    def signature(self, inputs: TensorSpecs | None = None, *, on_trial: bool = False) -> Signature:
        """Builds the model. `inputs` is used only if the model has none yet."""
        if self._signature is None:
            inputs = self.state.inputs or inputs
            if inputs is None:
                raise ModelError(
                    "The model's inputs are not known yet. Show the estimator a table first, with "
                    "`fit(table, epochs=0)` or `predict(table)`."
                )
            try:
                with tf.device(CPU):
                    signature = self.factory.build(self.model, inputs, on_trial=on_trial)
                with with_settings_of(self.model), tf.device(CPU):
                    self._signature = with_lengths(self.model, signature)
            except BaseException:
                if self.state.inputs is None:  # it may be half built, for the wrong columns
                    self._model = self.fresh_copy()
                raise
            if self.state.weights is None:
                self.state = self.state.with_variables(_first_variables_of(self.model))
            if self.state.inputs is None:
                self.state = self.state.changed(inputs=inputs)
        return self._signature

    @contextlib.contextmanager
    def changed_by(self, call: str) -> Iterator[None]:
        """Refuses a second change at the same time, which the first would overwrite."""
        if not self._changing.acquire(blocking=False):
            raise ArgumentError(
                f"`{call}` cannot change the model while another call is changing it. Call it "
                "after `fit` has returned, and not from `on_epoch` or from another thread."
            )
        try:
            yield
        finally:
            self._changing.release()

    def adopt(self, model: Model) -> None:
        """Takes over what a copy of the model has learned."""
        old, new = self.state, self.state.with_preprocessing_of(model)
        if (new.vocabularies, new.boundaries) != (old.vocabularies, old.boundaries):
            self.model_id = uuid.uuid4().hex  # graphs that were traced from it hold the old tables
        self._model, self.state = model, new.with_variables(_variables_of(model))

    def note_loaded_weights(self, *, are_trained: bool = True) -> None:
        self.loaded_digest = digest(self.state.weights)
        release_pages()
        if are_trained:
            self.remembered = dataclasses.replace(self.remembered, is_pretrained=True)

    def replace(self, factory: ModelFactory, state: ModelState, model: Model | None = None) -> None:
        """Starts over from this factory and state. After an error, nothing has changed."""
        code, state = _serialized(factory), state_files.on_disk_if_large(state)
        with self.as_rank_0():
            self._model = factory.recreate(state) if model is None else model
        self.factory, self.code, self.state, self._signature = factory, code, state, None
        self.model_id = uuid.uuid4().hex

    def rebuild(self, factory: ModelFactory, state: ModelState, changed: Model) -> None:
        """Starts over, with the variables of a copy to which `factory` or `state` has been applied.

        What has another shape in a model that is created anew starts afresh.
        """
        with self.as_rank_0():
            model = factory.recreate(state.changed(weights=None))
        old, new = capture_variables(changed), capture_variables(model)
        pairs = zip(old.weights or (), new.weights or (), strict=True)
        kept = {"weights": [a if a.shape == b.shape else b for a, b in pairs]}
        for name in ("optimizer", "others", "random"):
            earlier, fresh = getattr(old, name), getattr(new, name)
            fits = [value.shape for value in earlier] == [value.shape for value in fresh]
            kept[name] = earlier if fits else fresh
        restore_variables(model, variables := new.changed(**kept))
        self.replace(factory, state.with_variables(variables), model)

    def checkpoint(self, **of_the_fit: Any) -> Checkpoint:
        if not self.state.has_optimizers:
            self.state = self.state.with_variables(_variables_of(self.fresh_copy()))
        seed, layers = self.factory.seed, self.layer_classes
        return Checkpoint(state=self.state, seed=seed, layers=layers, **of_the_fit)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes over a checkpoint's state and seed, or raises if it is another model's."""
        if checkpoint.layers != self.layer_classes:
            raise ModelError("The layers differ.")
        self.replace(dataclasses.replace(self.factory, seed=checkpoint.seed), checkpoint.state)

    def _ensure_created(self) -> None:
        if self._layer_classes is None:
            self._create()

    def _create(self) -> None:
        if self.factory.use_gpu:
            use_only_gpus([])  # they are for the workers
        settings = self.factory.settings or current_settings()
        factory = dataclasses.replace(self.factory, settings=settings)
        # Serialized again, so that the workers see the variables that this call sees.
        self.code = _serialized(factory)
        with self.as_rank_0():
            model = factory.create()
        self.factory = dataclasses.replace(factory, creator=as_it_is_now(factory.creator))
        declared = declared_inputs(model)
        # What a preprocessor takes shows only in the data.
        state = ModelState(inputs=None if has_preprocessor(model) else declared)
        state = state.with_preprocessing_of(model)
        self.state = state.with_variables(_first_variables_of(model)) if declared else state
        self._model = model
        self._layer_classes = [type(layer).__name__ for layer in keras_api_of(model).layers(model)]


def _first_variables_of(model: Model) -> ModelState:
    """A large model's optimizers are left for the workers to build, if they have no state yet."""
    api, weights = keras_api_of(model), view_without_optimizers(model)
    is_fresh = not any(map(api.is_built, api.optimizers(model) + api.inner_optimizers(model)))
    return weights if is_fresh and large_state.is_large(weights) else _variables_of(model)


def _variables_of(model: Model) -> ModelState:
    """A large state is about to be written to a file, and needs no copy in between."""
    with tf.device(CPU):  # where an optimizer is built
        return capture_variables(model, as_views=variable_bytes(model) >= large_state.LARGE_BYTES)


def _serialized(factory: ModelFactory) -> SerializedCode[ModelFactory]:
    parts = {"model_creator": factory.creator, "config": factory.config}
    return serialize(factory, {**parts, "fn": factory.changes[-1]} if factory.changes else parts)
