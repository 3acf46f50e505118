"""Divides a materialized table into training and validation rows, without reading it again."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.block_tasks import map_blocks, results_of, tensor_reader
from orcalike.data.batches.materialize import MaterializedTable
from orcalike.data.batches.views import view_of
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.binding import check_exists
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.flat_values import offsets_of, positions_within
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.row_hashes import mixed, row_hashes
from orcalike.data.columns.types import column_name, declared_type
from orcalike.errors import ArgumentError, DataError
from orcalike.model.signature import TensorSpec
from orcalike.utils.checks import counted
from orcalike.utils.references import Ref

_BUCKET_ROWS = 2**24  # whose hashes one task sorts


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

    def split(
        self, table: MaterializedTable, store: BlockStore, seed: int
    ) -> tuple[MaterializedTable, MaterializedTable]:
        """Both parts are views of the table's blocks. The driver holds one bit for each row."""
        with explaining_task_failures(f"applying `{self.argument}`"):
            if self.fraction is None:
                held_out, table = _flagged(table, store), _without_flags(table)
            else:
                held_out = _drawn(table, store, self.fraction, seed)
        parts = view_of(table, [~bits for bits in held_out]), view_of(table, held_out)
        for part, purpose in zip(parts, ("training", "validation"), strict=True):
            if part.rows == 0:
                raise DataError(
                    f"`{self.argument}={self.column or self.fraction!r}` leaves none of the "
                    f"{counted(table.rows, 'row')} for {purpose}. Change it, or pass more rows."
                )
        return parts


def _flagged(table: MaterializedTable, store: BlockStore) -> list[np.ndarray]:
    """For each block that has rows, one bit for each."""
    read = tensor_reader(table, len(table.binding.mappings) - 1)
    return results_of(
        map_blocks(table, store, lambda x: np.packbits(np.hstack(list(read(x))) != 0))
    )


def _without_flags(table: MaterializedTable) -> MaterializedTable:
    *mappings, _ = table.binding.mappings
    load, kept = table.load, list(range(len(mappings)))
    if table.transform is None:
        table = replace(table, load=lambda number: load(number).select(kept))
    return replace(table, binding=Binding(tuple(mappings), table.binding.layout))


def _drawn(
    table: MaterializedTable, store: BlockStore, fraction: float, seed: int
) -> list[np.ndarray]:
    hashes = map_blocks(table, store, functools.partial(_hashes, _weight_column(table)))
    buckets = -(-table.rows // _BUCKET_ROWS)
    draws = [store.submit(_draw, hashes, n, buckets, fraction, seed) for n in range(buckets)]
    each = (draw.get() for (draw,) in draws)
    return functools.reduce(lambda left, right: list(map(np.bitwise_or, left, right)), each)


def _weight_column(table: MaterializedTable) -> int | str | None:
    """The number or the name of the blocks' column that is there only for the weights."""
    mappings = table.binding.mappings
    number = next((n for n, mapping in enumerate(mappings) if mapping.role == "weight"), None)
    if number is None or table.transform is None:
        return number
    (name,) = mappings[number].conversion.roots(mappings[number].columns)
    others = Binding(mappings[:number], ()).columns
    return None if name in {*table.transform.reads, *table.transform.makes, *others} else name


def _hashes(weight: int | str | None, block: pa.Table) -> np.ndarray:
    """A row with each row's hash. With weights, a second one has the hashes of those."""
    if weight is None:
        return row_hashes(block)[None]
    number = weight if isinstance(weight, int) else block.column_names.index(weight)
    return np.stack([row_hashes(block.remove_column(number)), row_hashes(block.select([number]))])


def _draw(hashes: list[Ref], bucket: int, buckets: int, fraction: float, seed: int) -> Any:
    """A row's chance comes from its values, since partitioning changes its place.

    Equal rows meet in one bucket, where they are numbered, so that they need not share one fate.
    A weight decides only that numbering, so that adding weights moves no row.
    """
    blocks = results_of(hashes)
    places = [np.flatnonzero(block[0] % buckets == bucket) for block in blocks]
    chosen = np.hstack([block[:, rows] for block, rows in zip(blocks, places, strict=True)])
    own, order = chosen[0], np.lexsort(chosen[::-1])
    repeats = np.unique(own, return_counts=True)[1]
    salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    keys = mixed(mixed(own[order] ^ salt) + positions_within(repeats).astype(np.uint64))
    is_drawn = np.zeros(len(own), bool)
    is_drawn[order[np.argsort(keys)[: round(fraction * len(own))]]] = True
    bits, starts = [], offsets_of(np.array(list(map(len, places))))
    for block, rows, start in zip(blocks, places, starts, strict=False):
        flags = np.zeros(block.shape[1], bool)
        flags[rows] = is_drawn[start : start + len(rows)]
        bits.append(np.packbits(flags))
    return bits
