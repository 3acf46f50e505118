"""The table of a plain Embedding, of which every worker has a copy."""

import math
from collections.abc import Callable
from typing import Any

from orcalike.embeddings.marked import MarkedRows, bytes_in_row
from orcalike.errors import ModelError
from orcalike.patches.keras.api import KERAS_3, keras_api_of
from orcalike.patches.keras.layers import embedding_weight, tf_variable_of
from orcalike.patches.keras.row_updates import slots_of
from orcalike.patches.tensorflow import before_each_write
from orcalike.utils.lazy_tf import Model, Variable, tf

SMALL_TABLE = 2**16  # values, up to which it is no slower to update a table as a whole


class PlainTable(MarkedRows):
    """An Embedding's weight with its slots. Any code may write to them, so it watches them all.

    Attributes:
        variables: The weight, and then its slots in each optimizer.
        has_other_writer: Whether a graph writes to them, as that of Adam does at every step.
    """

    def __init__(self, weight: Variable) -> None:
        super().__init__(weight.path, weight.shape[0])
        self.weight = weight
        self.variables: list[Variable] = []
        self.has_other_writer = False
        self.watch([weight])

    def __len__(self) -> int:
        return self.weight.shape[0]

    @property
    def row_bytes(self) -> int:
        return sum(bytes_in_row(tf_variable_of(variable)) for variable in self.variables)

    def watch(self, variables: list[Variable]) -> None:
        known = set(map(id, self.variables))
        for variable in variables:
            if id(variable) not in known:
                before_each_write(tf_variable_of(variable), self._note_write)
                self.variables.append(variable)

    def forget_changes(self) -> None:
        super().forget_changes()
        self.is_rewritten = self.has_other_writer

    def _note_write(self) -> None:
        self.is_rewritten = True
        self.has_other_writer |= not tf.executing_eagerly()


class PlainTables:
    """Those of a model that are worth updating by rows. Keras 2 does that by itself.

    Attributes:
        is_lazy: Whether the user lets momentum and weight decay skip the unused rows.
    """

    def __init__(self, *, is_lazy: bool = False) -> None:
        self.is_lazy = is_lazy
        self._by_weight: dict[int, PlainTable] = {}

    def all(self) -> list[PlainTable]:
        return list(self._by_weight.values())

    def of(self, weight: Variable) -> PlainTable | None:
        return self._by_weight.get(id(tf_variable_of(weight)))

    def find_in(self, model: Model) -> None:
        """Call it whenever more of the model, or an optimizer, may have been built."""
        api = keras_api_of(model)
        if self.is_lazy and api is not KERAS_3:
            raise ModelError("`lazy_embeddings=True` needs a model of Keras 3. Leave it out.")
        layers = api.layers(model) if api is KERAS_3 else []
        for weight in (embedding_weight(layer, api.keras) for layer in layers):
            if weight is not None and self._wants(weight) and self.of(weight) is None:
                self._by_weight[id(tf_variable_of(weight))] = PlainTable(weight)
        for table in self.all():
            for optimizer in api.built_optimizers(model):
                table.watch(list(slots_of(api.unwrapped(optimizer), table.weight).values()))

    def without_all(self, variables: list[Variable]) -> list[Variable]:
        return self._without(variables, lambda _: True)

    def without_followed(self, variables: list[Variable]) -> list[Variable]:
        """Leaves out those whose changes are all known by their marks."""
        return self._without(variables, lambda table: not table.is_rewritten)

    def without_sparse(self, variables: list[Variable]) -> list[Variable]:
        """Leaves out those that no traced step has been seen to write, except by rows."""
        return self._without(variables, lambda table: not table.has_other_writer)

    def _without(self, variables: list[Any], is_left: Callable[[PlainTable], bool]) -> list[Any]:
        left = {id(variable) for one in self.all() if is_left(one) for variable in one.variables}
        return [variable for variable in variables if id(variable) not in left]

    def _wants(self, weight: Variable) -> bool:
        return self.is_lazy or math.prod(weight.shape) > SMALL_TABLE
