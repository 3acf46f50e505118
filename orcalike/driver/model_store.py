"""The driver's record of a model: the one copy that outlives any worker."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.cluster.serialization import SerializedCode, as_it_is_now, serialize
from orcalike.cluster.worker_context import acting_as
from orcalike.data.columns.binding import ColumnChoice, infer_inputs
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.rules import Rules
from orcalike.errors import ModelError
from orcalike.model.factory import Learned, ModelFactory, Snapshot
from orcalike.model.inspection import check_compiled, declared_inputs
from orcalike.model.keras_api import keras_api_of, keras_apis_in_use
from orcalike.model.preprocessing import adaptable_layers, capture_boundaries, capture_vocabularies
from orcalike.model.signature import Shape, Signature, TensorSpecs
from orcalike.model.state import capture_state, restore_state
from orcalike.utils.checks import listing
from orcalike.utils.redaction import redacted


@dataclasses.dataclass
class RememberedArguments:
    """What later calls take over from the last `fit`. Saved with the model."""

    features: dict[str, list[str]] | None = None
    labels: dict[str, list[str]] | None = None
    padded_lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    column_shapes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    batch_size: int = 32
    passes: int = 0  # over the data so far, so that the next fit shuffles differently


class ModelStore:
    """Calls the creator on the driver too: for the first weights, and to find mistakes early."""

    def __init__(self, factory: ModelFactory, rules: Rules, workers: int) -> None:
        self.factory, self.rules = factory, rules
        self.remembered = RememberedArguments()
        self.learned = Learned()
        self.model_id = uuid.uuid4().hex
        self.version = uuid.uuid4().hex
        self._workers = workers
        self._code = self._serialize()
        self._model: Any = None
        self._layer_classes: list[str] = []
        self._signature: Signature | None = None

    @property
    def model(self) -> Any:
        """Its layers and their preprocessing state are current. For weights, see `fresh_copy`."""
        if self._model is None:
            policy = keras_apis_in_use()[0].dtype_policy
            self.factory = dataclasses.replace(self.factory, dtype_policy=policy)
            # Packed again, so that the workers see the variables that this call sees.
            self._code = self._serialize()
            with acting_as(0, self._workers):
                model = self.factory.create()
            self.factory = dataclasses.replace(
                self.factory, creator=as_it_is_now(self.factory.creator)
            )
            inputs = declared_inputs(model)
            self._layer_classes = [type(x).__name__ for x in keras_api_of(model).layers(model)]
            self.update(**_preprocessing_of(model), inputs=inputs)
            self._model = model
            if inputs is not None:
                self.update(state=capture_state(model))
        return self._model

    def snapshot(self) -> Snapshot:
        self.model  # noqa: B018  (its first weights are part of the snapshot)
        return Snapshot(
            model_id=self.model_id, version=self.version, factory=self._code, learned=self.learned
        )

    def fresh_copy(self) -> Any:
        learned = self.snapshot().learned
        with acting_as(0, self._workers):
            return self.factory.recreate(learned)

    def built_copy(self) -> Any:
        model = self.fresh_copy()
        if not model.built and self.learned.state is None:
            raise ModelError(
                "The model has no weights yet, because it does not know the shape of its input. "
                "Start it with `keras.Input(...)`, call it once in `model_creator`, or `fit` first."
            )
        return model

    def update(self, **changes: Any) -> None:
        self.learned = dataclasses.replace(self.learned, **changes)
        self.version = uuid.uuid4().hex

    def adopt(self, model: Any) -> None:
        """Takes over what a copy of the model has learned."""
        preprocessing = _preprocessing_of(model)
        if any(value != getattr(self.learned, name) for name, value in preprocessing.items()):
            self.model_id = uuid.uuid4().hex  # graphs that were traced from it hold the old tables
        self.update(state=capture_state(model), **preprocessing)
        self._model = model

    def recompile(self, change: Callable[[Any, Any], Any]) -> None:
        changed = self.built_copy()
        factory = dataclasses.replace(self.factory, changes=(*self.factory.changes, change))
        with self.restored_on_error(), acting_as(0, self._workers):
            factory.change(changed, len(factory.changes) - 1)
            check_compiled(changed)
            self.factory, self._signature = factory, None
            self._code, self.model_id = self._serialize(), uuid.uuid4().hex
            self.update(**_preprocessing_of(changed), state=None)
            self._model = factory.recreate(self.learned)
            state, fresh = capture_state(changed), capture_state(self._model)
            # An optimizer that was built for other weights, and not replaced, starts afresh.
            if [v.shape for v in state.optimizer] != [v.shape for v in fresh.optimizer]:
                state = dataclasses.replace(state, optimizer=fresh.optimizer)
            restore_state(self._model, state)
            self.update(state=state)

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    @contextlib.contextmanager
    def changing(self) -> Iterator[Any]:
        """The model itself, with the latest weights, to be changed and given to `adopt`."""
        model, before = self.model, self.learned
        assert before.state is not None
        restore_state(model, before.state)
        try:
            with self.restored_on_error():
                yield model
        except BaseException:
            with acting_as(0, self._workers):
                self._model = self.factory.recreate(before)
            raise

    def empty_layers(self) -> list[int]:
        """The numbers of the adaptable layers that need data before the model can be trained.

        Weights that were trained behind an empty Normalization expect it to stay so.
        """
        layers, optimizer = adaptable_layers(self.model), getattr(self.model, "optimizer", None)
        empty = [number for number, layer in enumerate(layers) if layer.is_empty]
        if empty and (self.remembered.passes or int(getattr(optimizer, "iterations", 0))):
            return [number for number in empty if layers[number].kind != "moments"]
        return empty

    def check_adapted(self) -> None:
        layers = adaptable_layers(self.model)
        for layer in (layers[number] for number in self.empty_layers()):
            if layer.kind != "moments" and layer.shown.built:
                raise ModelError(f"The {layer.title} is still empty. Call `adapt` or `fit` first.")

    @property
    def layer_classes(self) -> list[str]:
        """Of the model as its creator returns it."""
        self.model  # noqa: B018
        return self._layer_classes

    def become(self, learned: Learned, seed: int, layer_classes: list[str]) -> None:
        """Takes over another run's state and seed, or raises if that was another model's."""
        if layer_classes != self.layer_classes:
            raise ModelError("The layers differ.")
        factory = dataclasses.replace(self.factory, seed=seed)
        with acting_as(0, self._workers):
            self._model = factory.recreate(learned)
        self.factory, self._signature = factory, None
        self._code, self.model_id = self._serialize(), uuid.uuid4().hex
        self.update(**vars(learned))

    def signature(self, inputs: TensorSpecs | None = None) -> Signature:
        """`inputs` is for a model that has not got any yet."""
        model = self.model
        if self._signature is None:
            inputs = self.learned.inputs or inputs
            assert inputs is not None
            try:
                self._signature = self.factory.build(model, inputs)
            except BaseException:
                if self.learned.inputs is None:  # it may be half built, for the wrong columns
                    self._model = self.factory.recreate(self.learned)
                raise
            if self.learned.state is None:
                self.update(inputs=inputs, state=capture_state(model))
            elif self.learned.inputs is None:
                self.update(inputs=inputs)
        return self._signature

    def signature_for(
        self, source: TableSource, feature_cols: ColumnChoice | None
    ) -> tuple[Signature, ColumnChoice | None]:
        """Also returns the feature columns: those given, else those of the last fit."""
        chosen = self.remembered.features if feature_cols is None else feature_cols
        if self.snapshot().learned.inputs is None:
            inputs, chosen = infer_inputs(source, chosen, self.rules.fills_for(source))
            return self.signature(inputs), chosen
        return self.signature(), chosen

    def facts(self) -> dict[str, object]:
        """For a display."""
        model, remembered, state = self.model, self.remembered, self.learned.state
        weights = state and sum(values.size for values in state.weights)
        facts = {
            "Model": f"{model.name}, " + (f"{weights:,} weights" if state else "not built yet"),
            "Inputs": self.learned.inputs and self.learned.inputs.describe(),
            "Features": listing(n for names in (remembered.features or {}).values() for n in names),
            "Labels": listing(n for names in (remembered.labels or {}).values() for n in names),
            "Classes": self.rules.classes,
            "Config": self.factory.config and redacted(self.factory.config),
            "Passes trained": str(remembered.passes),
        }
        return {name: value for name, value in facts.items() if value}

    def _serialize(self) -> SerializedCode:
        changes = self.factory.changes
        parts = {"model_creator": self.factory.creator, "config": self.factory.config}
        return serialize(self.factory, {**parts, "fn": changes[-1]} if changes else parts)


def _preprocessing_of(model: Any) -> dict[str, Any]:
    return {"vocabularies": capture_vocabularies(model), "boundaries": capture_boundaries(model)}
