"""Reads the table of one argument, in the way that its examples need."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orcalike.data.batches.holdout import Holdout
from orcalike.data.batches.kept_tables import kept_tables
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.materialize import materialize
from orcalike.data.batches.mixing import mixed
from orcalike.data.batches.skipping import ReadableRows, RowCheck, Tally
from orcalike.data.batches.sorted_rows import materialize_groups
from orcalike.data.batches.windows import Windows, materialize_windows
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import Packed
from orcalike.data.sources.base import TableSource


@dataclass(frozen=True, kw_only=True)
class TableReading:
    """Its tables last until `stack` is closed.

    Attributes:
        keys: By which the rows are sorted into groups or series.
        tally: Where to count the rows that cannot be read, if those are to be skipped.
        decode: Raises for such rows as only the model's own operations can tell.
        asides: Columns whose own numbers are to come first in each packed table.
    """

    binding: Binding
    keys: list[ColumnMapping]
    argument: str
    blocks: BlockStore
    stack: contextlib.ExitStack
    tally: Tally | None = None
    decode: Callable[[Packed], object] | None = None
    asides: Sequence[ColumnMapping] = ()

    def tables(
        self, source: TableSource, holdout: Holdout | None, seed: int
    ) -> dict[str, Manifest]:
        """A mixture is drawn after the split, so that no repeated row is on both sides of it."""
        sides = self._sides(source, holdout, seed)
        if source.proportions is None:
            return {name: table for name, (table,) in sides.items()}
        proportions = [source.proportions, source.proportions.of_all_rows()]
        return {
            name: mixed(tables, own, seed)
            for (name, tables), own in zip(sides.items(), proportions, strict=False)
        }

    def training_rows(
        self, source: TableSource, holdout: Holdout | None, seed: int
    ) -> list[Manifest]:
        """Each of them once, also if a mixture or windows repeat it."""
        tables = self._sides(source, holdout, seed)["data"]
        return [x.assembly.rows_covered() if isinstance(x.assembly, Windows) else x for x in tables]

    def _sides(
        self, source: TableSource, holdout: Holdout | None, seed: int
    ) -> dict[str, list[Manifest]]:
        parts = list(map(self._read, source.parts()))
        if holdout is None:
            return {self.argument: parts}
        pairs = [holdout.split(part, self.blocks, seed) for part in parts]
        return {"data": [x for x, _ in pairs], "validation_data": [x for _, x in pairs]}

    def _read(self, source: TableSource) -> Manifest:
        if self.tally is None:
            return self._examples_of(source)
        group = self.keys[0] if self.keys else None
        check = RowCheck(source.transform, self.binding, group, self.decode)
        readable = ReadableRows(source, check, self.blocks, self.argument)
        table = self._examples_of(readable)
        self.tally.add(readable.tally)
        return table

    def _examples_of(self, source: TableSource) -> Manifest:
        common = self.blocks, self.argument
        binding = self.binding.with_mappings([*self.asides, *self.binding.mappings])
        if source.windowing is not None:
            reading = materialize_windows(source, binding, self.keys, *common)
        elif self.keys:
            reading = materialize_groups(source, binding, self.keys[0], *common)
        elif self.asides and source.transform is None:  # a transform's table keeps its raw rows
            reading = materialize(source, binding, *common)
        else:
            return self._rows_of(source)
        return self.stack.enter_context(reading)

    def _rows_of(self, source: TableSource) -> Manifest:
        kept = kept_tables(self.blocks)
        before = source.cache_entry()
        table = kept.find(before, self.binding, source.transform) if before else None
        if table is not None:
            return table
        reading = materialize(source, self.binding, self.blocks, self.argument)
        table = self.stack.enter_context(reading)
        # This reading may have filled the cache. It must not have overlapped with a refresh.
        entry = source.cache_entry()
        if entry and before in (None, entry):
            kept.keep(entry, self.binding, table.lasting())
        return table
