"""Captures what has changed in a worker's model, without reading the whole of a large table."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from orcalike.collectives.communicator import Communicator
from orcalike.embeddings import updates
from orcalike.embeddings.dynamic import dynamic_tables
from orcalike.embeddings.keyed import KeyedRows
from orcalike.embeddings.marked import MarkedRows
from orcalike.embeddings.plain import PlainTable, PlainTables
from orcalike.embeddings.rows import VECTORS, Rows
from orcalike.errors import ModelError
from orcalike.model.variables import view
from orcalike.patches.keras.layers import tf_variable_of
from orcalike.state import segments
from orcalike.state.arrays import Arrays, Key
from orcalike.state.model_state import ModelState, dynamic_stores, variable_bytes, variables_of
from orcalike.utils.lazy_tf import Model, Variable, tf

MOST_SEGMENTS = 32  # of one table, which a restart must read one after another


class Changes:
    """One worker's view of the tables, since the state that the driver has.

    The driver only adds segments. A table goes whole again when they would outgrow it, so that
    commits cost at most twice what has changed, over time.
    """

    def __init__(self, model: Model, group: Communicator, plain: PlainTables) -> None:
        self._model = model
        self._group = group
        self.plain = plain
        self._generation = 1
        self._layout: list[int] = []

    def tables(self) -> list[MarkedRows]:
        return [*self.plain.all(), *dynamic_stores(self._model).values()]

    def find_tables(self) -> None:
        """Call it whenever more of the model may have been built, which renames its variables."""
        layout = list(map(id, variables_of(self._model).values()))
        if layout != self._layout:
            self._layout = layout
            self.plain.find_in(self._model)
            if self.plain.all():
                updates.install()
            for table in dynamic_tables(self._model):
                table.divide(self._group.rank, self._group.size)
            self.rewrite_all()

    def rewrite_all(self) -> None:
        for table in self.tables():
            table.is_rewritten = True

    def start_from(self, state: ModelState) -> None:
        """For a model that has just been given the driver's state."""
        self.find_tables()
        for one in dynamic_tables(self._model):  # whose creator may have loaded a file
            one.replacements = 0
        stored = state.segments_by_table
        generations = (generation for own in stored.values() for generation, _ in own)
        self._generation = 1 + max(generations, default=0)
        for table, names in self._named():
            later = [(n, len(rows)) for n, rows in stored.get(names[0], ()) if n]
            table.segments = len(dict(later))
            table.rows_in_segments = sum(count for _, count in later)
            table.forget_changes()
            if not state.has_optimizers:
                table.is_rewritten = True

    def agree(self) -> None:
        """A collective, after which a table that any worker has rewritten is so for all."""
        if not self.tables():
            return
        self.find_tables()  # since tracing may have built an optimizer
        tables = self.tables()
        dynamic = dynamic_tables(self._model)
        own = [x.is_rewritten for x in tables] + [x.replacements for x in dynamic]
        lowest, highest = self._group.min_max(own, "compare their embeddings")
        for table, is_rewritten in zip(tables, highest, strict=False):
            table.is_rewritten = bool(is_rewritten)
        for one, differs in zip(dynamic, (lowest != highest)[len(tables) :], strict=True):
            one.replacements = 0
            if differs:
                raise ModelError(
                    f"Only some workers have set the weights of the DynamicEmbedding {one.name!r}, "
                    "and each holds a part of it. Set them on every worker."
                )

    def any_row(self) -> bool:
        """Apart from the plain tables that are rewritten, whose checksums tell."""
        rewritten = (x.is_rewritten and isinstance(x, KeyedRows) for x in self.tables())
        return any(rewritten) or any(len(x.changed_places()) for x in self.tables())

    def not_finite(self) -> list[str]:
        return [table.name for table in self.tables() if not table.is_finite()]

    def sizes(self, frozen: frozenset[str]) -> tuple[int, int]:
        """The bytes that `capture` would give: of what all workers have, and of its own shards."""
        common = variable_bytes(self._whole(frozen).values())
        own = 0
        for table in self.tables():
            if isinstance(table, KeyedRows):
                rows = len(table) if table.is_rewritten else len(table.changed_places())
                own += rows * table.row_bytes
            elif not table.is_rewritten:
                common += len(table.changed_places()) * table.row_bytes
        return common, own

    def capture(self, frozen: frozenset[str]) -> ModelState:
        """After `agree`. It leaves the `frozen` out, and its other whole variables are views."""
        arrays = {key: view(one) for key, one in self._whole(frozen).items()}
        tables = set[str]()
        continued = set(frozen)
        for table, names in self._named():
            tables.update(names)
            if not table.is_rewritten:
                continued.update(names)
            arrays |= self._segments_of(table, names)
        state = ModelState(arrays=arrays, is_built=True, tables=frozenset(tables))
        return dataclasses.replace(state, frozen=frozen, continued=frozenset(continued))

    def commit(self, frozen: frozenset[str]) -> ModelState:
        """A collective, after `agree`. The driver must get the result."""
        tables = self.tables()
        counts = [len(table.changed_places()) for table in tables]
        if tables:
            own = [*map(_is_outgrown, tables, counts), *counts, self._generation]
            _, highest = self._group.min_max(own, "choose the rows to commit")
            self._generation = int(highest[-1])
            for number, table in enumerate(tables):
                table.is_rewritten |= bool(highest[number])
                table.segments += bool(highest[len(tables) + number])
        state = self.capture(frozen)
        self._generation += 1
        for table, count in zip(tables, counts, strict=True):
            table.rows_in_segments += count
            if table.is_rewritten:
                table.segments = 0
                table.rows_in_segments = 0
            table.forget_changes()
        return state

    def _whole(self, frozen: frozenset[str]) -> dict[Key, Variable]:
        variables = variables_of(self._model)
        wanted = set(map(id, self.plain.without_followed(list(variables.values()))))
        return {
            key: x for key, x in variables.items() if id(x) in wanted and key.name not in frozen
        }

    def _named(self) -> Iterator[tuple[MarkedRows, list[str]]]:
        """With the names that a state has for it. A plain table has one for each variable."""
        names = {id(one): key.name for key, one in variables_of(self._model).items()}
        for table in self.plain.all():
            yield table, [names[id(variable)] for variable in table.variables]
        for name, store in dynamic_stores(self._model).items():
            yield store, [name]

    def _segments_of(self, table: MarkedRows, names: list[str]) -> Arrays:
        rank = self._group.rank
        size = self._group.size
        found: list[tuple[str, Rows]] = []
        places = table.changed_places()
        if isinstance(table, KeyedRows) and table.is_rewritten:
            found = [(names[0], rows) for rows in table.all_rows()]
        elif isinstance(table, KeyedRows) and len(places):
            found = [(names[0], table.rows_at(places))]
        elif isinstance(table, PlainTable) and not table.is_rewritten and len(places):
            own = np.array_split(places, size)[rank]
            columns = (np.asarray(tf.gather(tf_variable_of(x), own)) for x in table.variables)
            found = [(n, Rows.of(own, {VECTORS: x})) for n, x in zip(names, columns, strict=True)]
        generation = 0 if table.is_rewritten else self._generation
        arrays: Arrays = {}
        for name, rows in found:
            arrays |= segments.as_arrays(name, rows, generation, rank, size)
        return arrays


def _is_outgrown(table: MarkedRows, changed: int) -> bool:
    is_long = table.segments >= MOST_SEGMENTS or table.rows_in_segments + changed >= len(table)
    return changed > 0 and is_long
