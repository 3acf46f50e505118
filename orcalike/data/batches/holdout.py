"""Divides a table into training and validation rows, without reading it again."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.block_tasks import map_sections, tensor_reader
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.random_split import drawn_flags
from orcalike.data.batches.views import divided, sections_of
from orcalike.data.batches.windows import Windows
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.names import check_exists
from orcalike.data.columns.types import column_name, declared_type
from orcalike.errors import ArgumentError, DataError
from orcalike.model.signature import TensorSpec
from orcalike.utils.checks import counted
from orcalike.utils.references import Ref


@dataclass(frozen=True)
class Holdout:
    """The rows of `data` for validation: a random `fraction`, or those that `column` marks."""

    fraction: float | None = None
    column: str | None = None

    @classmethod
    def checked(cls, fraction: object, column: object, has_other: bool) -> "Holdout | None":
        fraction = None if isinstance(fraction, int | float) and fraction == 0 else fraction
        if (fraction is not None) + (column is not None) + has_other > 1:
            raise ArgumentError(
                "Pass only one of `validation_data`, `validation_split` and `validation_col`."
            )
        if column is not None:
            if not isinstance(name := column_name(column), str):
                raise ArgumentError(f"`validation_col` must be one name, got {column!r}.")
            return cls(column=name)
        if fraction is None:
            return None
        if not isinstance(fraction, float | np.floating) or not 0 < fraction < 1:
            raise ArgumentError(
                f"`validation_split` must be a fraction between 0 and 1, got {fraction!r}."
            )
        return cls(fraction=float(fraction))

    @property
    def argument(self) -> str:
        return "validation_split" if self.column is None else "validation_col"

    def with_flags(self, binding: Binding, schema: pa.Schema, conversion: Conversion) -> Binding:
        """Adds `column` as a last tensor, which is in no batch."""
        if self.column is None:
            return binding
        schema = conversion.schema_of(schema)
        check_exists(schema.names, self.column, self.argument)
        field = schema.field(self.column)
        if not pa.types.is_boolean(field.type):
            raise DataError(
                f"Column {self.column!r} in `validation_col` has type {declared_type(field)}. It "
                "must be boolean, and true in the rows for validation."
            )
        spec = TensorSpec(name=self.argument, dtype="float32", shape=())
        flags = ColumnMapping(
            role="weight",
            spec=spec,
            columns=(self.column,),
            dtype="float32",
            conversion=conversion.only([self.column]),
        )
        return Binding((*binding.mappings, flags), binding.layout)

    def split(self, table: Manifest, store: BlockStore, seed: int) -> tuple[Manifest, Manifest]:
        """Both parts are views of the table's blocks."""
        with explaining_task_failures(f"applying `{self.argument}`"):
            if self.fraction is None:
                parts = divided(_without_last(table), _flagged(table, store), store)
            elif isinstance(table.assembly, Windows):
                parts = table.assembly.split(self.fraction)
            else:
                flags = drawn_flags(table, store, self.fraction, seed)
                has_key = table.binding.mappings[-1].role == "key"
                parts = divided(_without_last(table) if has_key else table, flags, store)
        for part, purpose in zip(parts, ("training", "validation"), strict=True):
            if part.rows == 0:
                raise DataError(
                    f"`{self.argument}={self.column or self.fraction!r}` leaves none of the "
                    f"{counted(table.rows, 'row')} for {purpose}. Change it, or pass more rows."
                )
        return parts


def _flagged(table: Manifest, store: BlockStore) -> list[Ref]:
    read = tensor_reader(table, len(table.binding.mappings) - 1)
    by_section = map_sections(sections_of(table), store, lambda x: np.hstack(list(read(x))) != 0)
    return [store.submit(_as_bits, *of_blocks)[0] for of_blocks in by_section]


def _as_bits(*of_tasks: list[np.ndarray]) -> np.ndarray:
    return np.packbits(np.hstack([flags for task in of_tasks for flags in task]))


def _without_last(table: Manifest) -> Manifest:
    *mappings, _ = table.binding.mappings
    if table.transform is None:
        reads = (functools.partial(_without_last_column, one.read) for one in table.entries)
        entries = [replace(one, read=read) for one, read in zip(table.entries, reads, strict=True)]
        table = replace(table, entries=entries)
    return replace(table, binding=Binding(tuple(mappings), table.binding.layout))


def _without_last_column(read: Callable[[], pa.Table]) -> pa.Table:
    block = read()
    return block.remove_column(block.num_columns - 1)
