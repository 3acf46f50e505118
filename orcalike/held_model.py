"""The driver's record of a model: the one copy that outlives any worker."""

import dataclasses
import uuid
from typing import Any

from orcalike.cluster.shipping import Parcel, ship
from orcalike.cluster.worker_context import acting_as
from orcalike.errors import ModelError
from orcalike.feed.binding import ColumnChoice, infer_inputs
from orcalike.feed.source import TableSource
from orcalike.model.dialects import dialect_of, dialects_in_use
from orcalike.model.inspection import declared_inputs
from orcalike.model.recipe import Learned, Recipe, Snapshot
from orcalike.model.signature import Ports, Signature
from orcalike.model.state import capture_state, capture_vocabularies


@dataclasses.dataclass
class Habits:
    """What later calls take over from the last `fit`. Saved with the model."""

    features: dict[str, list[str]] | None = None
    labels: dict[str, list[str]] | None = None
    padded_lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    batch_size: int = 32
    passes: int = 0  # over the data so far, so that the next fit shuffles differently


class HeldModel:
    """Calls the creator on the driver too: for the first weights, and to find mistakes early."""

    def __init__(self, recipe: Recipe, workers: int) -> None:
        self.recipe = recipe
        self.habits = Habits()
        self.learned = Learned()
        self.model_id = uuid.uuid4().hex
        self.version = uuid.uuid4().hex
        self._workers = workers
        self._parcel = self._ship()
        self._model: Any = None
        self._layer_classes: list[str] = []
        self._signature: Signature | None = None

    @property
    def model(self) -> Any:
        """The model as its creator made it. For what it has learned, see `fresh_copy`."""
        if self._model is None:
            policy = dialects_in_use()[0].dtype_policy
            self.recipe = dataclasses.replace(self.recipe, dtype_policy=policy)
            # Packed again, so that the workers see the variables that this call sees.
            self._parcel = self._ship()
            with acting_as(0, self._workers):
                model = self.recipe.create()
            inputs = declared_inputs(model)
            self._layer_classes = [type(x).__name__ for x in dialect_of(model).layers(model)]
            self.update(vocabularies=capture_vocabularies(model), inputs=inputs)
            self._model = model
            if inputs is not None:
                self.update(state=capture_state(model))
        return self._model

    def snapshot(self) -> Snapshot:
        self.model  # noqa: B018  (its first weights are part of the snapshot)
        return Snapshot(
            model_id=self.model_id, version=self.version, recipe=self._parcel, learned=self.learned
        )

    def fresh_copy(self) -> Any:
        learned = self.snapshot().learned
        with acting_as(0, self._workers):
            return self.recipe.recreate(learned)

    def update(self, **changes: Any) -> None:
        self.learned = dataclasses.replace(self.learned, **changes)
        self.version = uuid.uuid4().hex

    def adopt(self, model: Any) -> None:
        """Takes over what a copy of the model has learned."""
        self.update(state=capture_state(model), vocabularies=capture_vocabularies(model))

    @property
    def layer_classes(self) -> list[str]:
        """Of the model as its creator returns it."""
        self.model  # noqa: B018
        return self._layer_classes

    def become(self, learned: Learned, seed: int, layer_classes: list[str]) -> None:
        """Takes over another run's state and seed, or raises if that was another model's."""
        if layer_classes != self.layer_classes:
            raise ModelError("The layers differ.")
        recipe = dataclasses.replace(self.recipe, seed=seed)
        with acting_as(0, self._workers):
            self._model = recipe.recreate(learned)
        self.recipe, self._signature = recipe, None
        self._parcel, self.model_id = self._ship(), uuid.uuid4().hex
        self.update(**vars(learned))

    def signature(self, inputs: Ports | None = None) -> Signature:
        """`inputs` is for a model that has not got any yet."""
        model = self.model
        if self._signature is None:
            inputs = self.learned.inputs or inputs
            assert inputs is not None
            try:
                self._signature = self.recipe.build(model, inputs)
            except BaseException:
                if self.learned.inputs is None:  # it may be half built, for the wrong columns
                    self._model = self.recipe.create()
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
        chosen = self.habits.features if feature_cols is None else feature_cols
        if self.snapshot().learned.inputs is None:
            inputs, chosen = infer_inputs(source, chosen)
            return self.signature(inputs), chosen
        return self.signature(), chosen

    def _ship(self) -> Parcel:
        return ship(
            self.recipe, {"model_creator": self.recipe.creator, "config": self.recipe.config}
        )
