"""All that a model has learned, and how it is copied from and to a Keras model.

A variable's name is its role and its place in the model, such as `weights/3`. Keras's own names
are not unique, and change when a model is saved and loaded.
"""

import math
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

from orcalike.embeddings.dynamic import dynamic_tables
from orcalike.embeddings.keyed import KeyedRows
from orcalike.embeddings.rows import VECTORS, Rows
from orcalike.errors import ModelError
from orcalike.model.building.factory import ModelFactory
from orcalike.model.preprocessing.layers import Vocabulary, capture_boundaries, capture_vocabularies
from orcalike.model.signature import TensorSpecs
from orcalike.model.variables import (
    assign,
    loose_variables,
    optimizer_variables,
    other_variables,
    view,
)
from orcalike.patches.keras.api import keras_api_of
from orcalike.shipping.digests import digest
from orcalike.state import segments
from orcalike.state.arrays import ROWS, Arrays, Key, nbytes, of_rank
from orcalike.utils.lazy_tf import Model, Variable, tf

# The others are loose variables, and then loss scales and the optimizers of sub-models.
Role = Literal["weights", "optimizer", "others", "random"]
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """All that a model has and its creator does not give it, as plain values.

    Attributes:
        inputs: What the model takes, or `None` until it has seen data.
        arrays: Its variables, and the segments of its embedding tables.
        tables: The names of those tables.
        frozen: The names of the weights that its commit has left as they were, if they are many.
        continued: The tables of which it has only the changes since the state before, and the
            weights that it leaves to that state.
        is_built: Whether the model has its weights. `arrays` may have been left out all the same.
        has_optimizers: Whether it has their variables. If not, they stay as the creator made them.
        version: A name for this state, by which a process knows that it already holds it.
    """

    inputs: TensorSpecs | None = None
    vocabularies: list[Vocabulary] = field(default_factory=list)
    boundaries: list[list[float]] = field(default_factory=list)
    arrays: Arrays | None = None
    tables: frozenset[str] = frozenset()
    frozen: frozenset[str] = frozenset()
    continued: frozenset[str] = frozenset()
    is_built: bool = False
    has_optimizers: bool = True
    version: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    @property
    def nbytes(self) -> int:
        return nbytes(self.arrays or {})

    @property
    def lasting(self) -> frozenset[str]:
        """The names of the arrays that a later state will probably have too."""
        return self.tables | self.frozen

    def values(self, role: Role) -> list[np.ndarray]:
        own = of_rank(self.arrays or {}, 0, 1)
        count = sum(name.startswith(f"{role}/") for name in own)
        changed = self.segments_by_table
        names = (f"{role}/{number}" for number in range(count))
        return [segments.patched(own[name], changed.get(name, [])) for name in names]

    @property
    def segments_by_table(self) -> dict[str, list[segments.Segment]]:
        return segments.by_table(self.arrays or {})

    def with_values(self, role: Role, values: Iterable[np.ndarray]) -> "ModelState":
        """Returns a new version, in which these replace the first arrays of the role."""
        new = keyed(role, values)
        old = (self.arrays or {}).items()
        kept = {key: x for key, x in old if Key(segments.table_of(key)) not in new}
        return self.changed(arrays=kept | new)

    def current_vectors(self, table: str) -> Iterator[Rows]:
        """Those of a DynamicEmbedding, with each id once."""
        own = self.segments_by_table.get(table, [])
        return (rows.no_slots().where(mask) for rows, mask in segments.with_current_rows(own))

    def dynamic_tables(self) -> list[str]:
        """The names of their vectors."""
        return sorted(table for table in self.tables if table.startswith(VECTORS))

    def weights_digest(self) -> str:
        """It does not depend on the order of a DynamicEmbedding's rows."""
        if not self.is_built:
            return digest(None)
        sums = [
            sum(int(x.columns[VECTORS].view(np.uint32).sum()) for x in self.current_vectors(table))
            for table in self.dynamic_tables()
        ]
        return digest([*self.values("weights"), *sums])

    def without_arrays(self) -> "ModelState":
        """The same version, from which a model gets its creator's variables."""
        return replace(self, arrays=None)

    def without_dynamic_rows(self) -> "ModelState":
        """A model in this state has empty DynamicEmbeddings, and fits into any process."""
        arrays = (self.arrays or {}).items()
        kept = {key: x for key, x in arrays if not segments.is_dynamic(segments.table_of(key))}
        return self.changed(arrays=self.arrays and kept)

    def for_inference(self, loose: int) -> "ModelState":
        """The same version without the optimizers. The model has so many loose variables."""
        kept = keyed("weights", self.values("weights")) | keyed("random", self.values("random"))
        kept |= keyed("others", self.values("others")[:loose])
        for table in self.dynamic_tables():
            pieces = list(self.current_vectors(table))
            for number, rows in enumerate(pieces):
                kept |= segments.as_arrays(table, rows, 0, number, len(pieces))
        return replace(self, arrays=self.arrays and kept, has_optimizers=False)

    def changed(self, **changes: Any) -> "ModelState":
        """Returns a new version."""
        return replace(self, **changes, version=uuid.uuid4().hex)

    def with_variables(self, other: "ModelState") -> "ModelState":
        """Returns `other` with this state's vocabularies and boundaries, and its earlier rows."""
        learned = replace(other, vocabularies=self.vocabularies, boundaries=self.boundaries)
        if other.continued:
            old = (self.arrays or {}).items()
            earlier = {key: x for key, x in old if segments.table_of(key) in other.continued}
            learned = replace(learned, arrays=earlier | (other.arrays or {}), continued=frozenset())
        return replace(learned, inputs=other.inputs or self.inputs)

    def with_preprocessing_of(self, model: Model) -> "ModelState":
        terms = capture_vocabularies(model)
        return self.changed(vocabularies=terms, boundaries=capture_boundaries(model))

    def model_from(self, factory: ModelFactory, *, is_hollow: bool = False) -> Model:
        """A hollow model does without the rows of its DynamicEmbeddings."""
        model = factory.recreate(self.inputs, self.vocabularies, self.boundaries)
        if is_hollow and self.is_built:
            hollow_out(model)
        if self.arrays is not None:
            restore(model, self)
        return model


def keyed(role: Role, values: Iterable[Any]) -> dict[Key, Any]:
    return {Key(f"{role}/{number}"): value for number, value in enumerate(values)}


def variables_of(model: Model, *, has_optimizers: bool = True) -> dict[Key, Variable]:
    api = keras_api_of(model)
    variables = keyed("weights", api.weights(model))
    if has_optimizers:
        variables |= keyed("optimizer", optimizer_variables(model))
    variables |= keyed("others", (other_variables if has_optimizers else loose_variables)(model))
    return variables | keyed("random", api.random_states(model))


def variable_bytes(variables: Iterable[Variable]) -> int:
    return sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)


def dynamic_stores(model: Model) -> dict[str, KeyedRows]:
    return {
        segments.dynamic_name(number, part): store
        for number, table in enumerate(dynamic_tables(model))
        for part, store in table.stores.items()
    }


def hollow_out(model: Model) -> None:
    for table in dynamic_tables(model):
        table.hollow_out()


def capture(model: Model, *, has_optimizers: bool = True, has_rows: bool = True) -> ModelState:
    """Its arrays are views. While they live, TensorFlow copies a variable before it changes it.

    Without `has_rows`, it leaves the rows of DynamicEmbeddings as they are, like a hollow model's.
    """
    variables = variables_of(model, has_optimizers=has_optimizers)
    arrays = {key: view(one) for key, one in variables.items()}
    api = keras_api_of(model)
    # A new optimizer must not inherit the slots of an earlier one.
    has_slots = any(int(api.steps_taken(one).numpy()) for one in api.built_optimizers(model))
    hollow = set[str]()
    for number, table in enumerate(dynamic_tables(model)):
        for part, store in table.stores.items():
            name = segments.dynamic_name(number, part)
            if table.is_hollow or not has_rows:
                hollow.add(name)
                continue
            for rows in store.all_rows():
                arrays |= segments.as_arrays(name, rows if has_slots else rows.no_slots())
    return ModelState(
        arrays=arrays,
        tables=frozenset(dynamic_stores(model)),
        continued=frozenset(hollow),
        is_built=True,
        has_optimizers=has_optimizers,
    )


def restore(model: Model, state: ModelState, rank: int = 0, size: int = 1) -> bool:
    """Returns whether functions traced from the model are now out of date."""
    values = {Key(name): x for name, x in of_rank(state.arrays or {}, rank, size).items()}
    values.pop(Key(ROWS), None)
    variables = variables_of(model, has_optimizers=state.has_optimizers)
    if Key("others/0") not in values:  # as in files of versions 1 and 2
        variables = {key: x for key, x in variables.items() if not key.name.startswith("others/")}
    if _shapes(variables) != _shapes(values):
        raise ModelError(
            "`model_creator` built another model than at its first call: the shapes of its "
            "weights or of its optimizer differ. It must build the same model each time and on "
            "every worker; pass what varies in `config`."
        )
    stored = state.segments_by_table
    for key, variable in variables.items():
        assign([variable], [segments.patched(values[key], stored.get(key.name, []))])
    for number, table in enumerate(dynamic_tables(model)):
        names = {part: segments.dynamic_name(number, part) for part in table.stores}
        if not (table.is_hollow or names[VECTORS] in state.continued):
            table.divide(rank, size)
            table.fill({part: [x for _, x in stored.get(n, [])] for part, n in names.items()})
    return keras_api_of(model).refresh_after_restore(model)


def _shapes(named: dict[Key, Any]) -> dict[Key, tuple[int, ...]]:
    return {key: tuple(value.shape) for key, value in named.items()}
