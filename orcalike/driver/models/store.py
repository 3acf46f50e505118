"""The driver's record of a model: the one copy that outlives any worker."""

import contextlib
import dataclasses
import gc
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from orcalike.cluster.worker_context import acting_as
from orcalike.data.columns.padding import paddings_to_json
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.rules import Rules
from orcalike.driver.models.facts import FACTS, loose_variable_count
from orcalike.embeddings.dynamic import dynamic_tables
from orcalike.errors import ArgumentError, ModelError
from orcalike.model.building.devices import CPU
from orcalike.model.building.factory import ModelFactory
from orcalike.model.building.settings import current_settings, settings_of, with_settings_of
from orcalike.model.classes import Classes, classes_by_output
from orcalike.model.decisions import Decisions
from orcalike.model.inspection import declared_inputs, with_lengths
from orcalike.model.preprocessing.preprocessor import has_preprocessor
from orcalike.model.running.answers import Answers
from orcalike.model.signature import Shape, Signature, TensorSpecs
from orcalike.model.variables import optimizer_variables
from orcalike.patches.keras.api import keras_api_of
from orcalike.shipping.serialization import SerializedCode, as_it_is_now, serialize
from orcalike.state.arrays import nbytes
from orcalike.state.checkpoint import Checkpoint
from orcalike.state.model_state import ROLES, ModelState, capture, hollow_out, restore
from orcalike.state.parcels import in_scratch_file
from orcalike.state.transport import is_large
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.mapped_files import is_mapped, release_pages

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
    weight: str | dict[str, str] | None = None  # the columns that go with `labels`
    group: str | None = None  # the column by which the rows of `features` form lists
    window: int | None = None  # or the rows in each of their windows
    is_pretrained: bool = False  # whether weights from elsewhere have been loaded
    decisions: Decisions = dataclasses.field(default_factory=Decisions)

    def to_notes(self) -> dict[str, Any]:
        """What came after `habits` has keys of its own, which a reader may ignore."""
        habits = dict(vars(self))
        later = {name: habits.pop(name) for name in ("weight", "group", "window", "is_pretrained")}
        later["decisions"] = habits.pop("decisions").to_json()
        raw = habits.pop("raw_columns")
        return {"habits": habits, "raw_columns": raw and raw.to_json(), **later}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> "RememberedArguments":
        raw = notes.get("raw_columns")
        return cls(
            **notes.get("habits", {}),
            raw_columns=raw and RawColumns.from_json(raw),
            weight=notes.get("weight"),
            group=notes.get("group"),
            window=notes.get("window"),
            is_pretrained=notes.get("is_pretrained", False),
            decisions=Decisions.from_json(notes.get("decisions")),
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
        self.factory = factory
        self.rules = rules
        self.code = _serialized(factory)
        self.remembered = RememberedArguments()
        self.model_id = uuid.uuid4().hex
        self.shipped_id: str | None = None
        self.loaded_digest: str | None = None
        self._workers = workers
        self._state = ModelState()
        self._model: Model | None = None
        self._facts: dict[Callable[[Model], Any], Any] = {}  # of a model that has been released
        self._layer_classes: list[str] | None = None
        self._signature: Signature | None = None
        self._probed: dict[tuple[Any, str], Any] = {}
        self._changing = threading.Lock()
        self._answering = threading.Lock()
        self._answers: tuple[str, Answers | None] = "", None  # and the version that they are of

    @property
    def model(self) -> Model:
        """The driver's own copy, which is hollow. `fresh_copy` has the latest weights."""
        self._ensure_created()
        model = self._model
        if model is None:
            model = self._model = self.fresh_copy(is_hollow=True)
        return model

    @property
    def state(self) -> ModelState:
        self._ensure_created()
        return self._state

    @state.setter
    def state(self, state: ModelState) -> None:
        self._state = _on_disk_if_large(state)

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

    def probed(self, probe: Callable[..., T], *arguments: Any) -> T:
        """Returns `probe(model, signature, *arguments)`, which may not depend on the weights."""
        key = probe, repr(arguments)
        signature = self.signature()
        with self._answering, self.as_rank_0():  # since it runs on the same copy
            if key not in self._probed:
                self._probed[key] = probe(self.model, signature, *arguments)
            return self._probed[key]

    def classes_in(
        self, signature: Signature, decisions: Decisions | None = None
    ) -> dict[str, Classes]:
        """By the output, as they decide `predicted_label`."""
        by_output = classes_by_output(self.rules.classes, signature)
        return (decisions or self.remembered.decisions).applied_to(by_output)

    def decide(self, decisions: Decisions) -> None:
        self.remembered = dataclasses.replace(self.remembered, decisions=decisions)

    def notes(self, remembered: RememberedArguments) -> dict[str, Any]:
        """What a file holds beside Keras's own entries, as far as training does not change it."""
        inputs = self.state.inputs
        return {
            "seed": self.factory.seed,
            **remembered.to_notes(),
            "lazy_embeddings": self.factory.lazy_embeddings,
            "classes": self.rules.classes,
            "fill_nulls": self.rules.fills,
            "fill_statistics": self.rules.statistics,
            "missing_labels": self.rules.missing_labels,
            "padding": paddings_to_json(self.rules.paddings),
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
        model = self._model
        if model is None or not state.is_built:
            return None
        own = capture(model, has_optimizers=False).values("weights")
        weights = state.values("weights")
        if [x.shape for x in own] != [x.shape for x in weights]:  # the workers have built it
            return None
        if is_large(state.nbytes) and not all(map(np.array_equal, own, weights)):
            return None
        with self.as_rank_0():
            if not is_large(state.nbytes):
                restore(model, state.for_inference(loose_variable_count(model)))
            return Answers.of(model, state.inputs)

    def state_for_inference(self) -> ModelState:
        return self.state.for_inference(self.fact(loose_variable_count))

    def any_copy(self) -> Model:
        """For a look at its layers. Its variables may be those that the creator gave it."""
        state = self.state
        model = self._model
        if model is not None:
            return model
        with self.as_rank_0():
            return state.without_arrays().model_from(self.factory)

    def release_model(self) -> None:
        """Frees the driver's copy of a large model."""
        model = self._model
        if model is not None and is_large(self._state.nbytes):
            self._facts = {question: question(model) for question in FACTS}
            self._model = model = None
            gc.collect()  # a Keras model is full of cycles

    @contextlib.contextmanager
    def as_rank_0(self, device: str | None = CPU) -> Iterator[None]:
        """The driver has reserved no GPU."""
        with acting_as(0, self._workers), tf.device(device):
            yield

    def fresh_copy(self, device: str | None = CPU, *, is_hollow: bool = False) -> Model:
        state = self.state
        with self.as_rank_0(device):
            model = state.model_from(self.factory, is_hollow=is_hollow)
            if not state.has_optimizers:
                optimizer_variables(model)
        release_pages()
        return model

    def built_copy(self) -> Model:
        model = self.fresh_copy()
        if not model.built and not self.state.is_built:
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
                    self._model = self.fresh_copy(is_hollow=True)
                raise
            if not self.state.is_built:
                self.state = self.state.with_variables(_first_variables_of(self.model))
                hollow_out(self.model)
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
        old = self.state
        new = self.state.with_preprocessing_of(model)
        if (new.vocabularies, new.boundaries) != (old.vocabularies, old.boundaries):
            self.model_id = uuid.uuid4().hex  # graphs that were traced from it hold the old tables
        self._model = model
        self.state = new.with_variables(_variables_of(model))
        hollow_out(model)

    def use_creator(self, creator: Callable[[Any], Any]) -> None:
        """It must build the same model, apart from what the state holds."""
        self.factory = dataclasses.replace(self.factory, creator=creator)
        self.code = _serialized(self.factory)

    def note_loaded_weights(self, *, are_trained: bool = True) -> None:
        self.loaded_digest = self.state.weights_digest()
        release_pages()
        if are_trained:
            self.remembered = dataclasses.replace(self.remembered, is_pretrained=True)

    def replace(self, factory: ModelFactory, state: ModelState, model: Model | None = None) -> None:
        """Starts over from this factory and state. After an error, nothing has changed."""
        code = _serialized(factory)
        state = _on_disk_if_large(state)
        with self.as_rank_0():
            self._model = state.model_from(factory, is_hollow=True) if model is None else model
        self.factory = factory
        self.code = code
        self.state = state
        self._signature = None
        self._probed = {}
        self.model_id = uuid.uuid4().hex

    def rebuild(self, factory: ModelFactory, state: ModelState, changed: Model) -> None:
        """Starts over, with the variables of a copy to which `factory` or `state` has been applied.

        What has another shape in a model that is created anew starts afresh.
        """
        with self.as_rank_0():
            model = state.without_arrays().model_from(factory)
        old = capture(changed)
        variables = capture(model)
        for role in ROLES:
            earlier = old.values(role)
            fresh = variables.values(role)
            if role == "weights":
                pairs = zip(earlier, fresh, strict=True)
                earlier = [a if a.shape == b.shape else b for a, b in pairs]
            if [value.shape for value in earlier] == [value.shape for value in fresh]:
                variables = variables.with_values(role, earlier)
        restore(model, variables)
        for table, earlier_table in zip(*map(dynamic_tables, (model, changed)), strict=True):
            table.take_over(earlier_table)
        state = state.with_variables(capture(model))
        hollow_out(model)
        self.replace(factory, state, model)

    def checkpoint(self, **of_the_fit: Any) -> Checkpoint:
        if not self.state.has_optimizers:
            built = _variables_of(self.fresh_copy(is_hollow=True))
            self.state = self.state.with_variables(built)
        seed = self.factory.seed
        layers = self.layer_classes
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
        if declared:
            hollow_out(model)
        self._model = model
        self._layer_classes = [type(layer).__name__ for layer in keras_api_of(model).layers(model)]


def _first_variables_of(model: Model) -> ModelState:
    """A large model's optimizers are left for the workers to build, if they have no state yet."""
    api = keras_api_of(model)
    weights = capture(model, has_optimizers=False)
    is_fresh = not any(map(api.is_built, api.optimizers(model) + api.inner_optimizers(model)))
    return weights if is_fresh and is_large(weights.nbytes) else _variables_of(model)


def _variables_of(model: Model) -> ModelState:
    with tf.device(CPU):  # where an optimizer is built
        return capture(model)


def _on_disk_if_large(state: ModelState) -> ModelState:
    arrays = state.arrays or {}
    in_memory = {key: array for key, array in arrays.items() if not is_mapped(array)}
    if not is_large(nbytes(in_memory)):
        return state
    return dataclasses.replace(state, arrays=arrays | in_scratch_file([in_memory])[0])


def _serialized(factory: ModelFactory) -> SerializedCode[ModelFactory]:
    parts = {"model_creator": factory.creator, "config": factory.config}
    return serialize(factory, {**parts, "fn": factory.changes[-1]} if factory.changes else parts)
