"""Several tables as one input, which draws from them in given proportions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NoReturn

import pyarrow as pa

from orcalike.data.blocks import BlockStore
from orcalike.data.columns.types import DECLARED_TYPE, declared_type
from orcalike.data.sources.base import NewColumns, TableSource
from orcalike.errors import ArgumentError

MOST_ROWS = 3 * 10**9  # whose square fits in 64 bits


@dataclass(frozen=True)
class Proportions:
    """The weights of a mixture's tables, which add up to 1, and the rows of one pass."""

    weights: tuple[Fraction, ...]
    rows: int | None

    def of_all_rows(self) -> "Proportions":
        return Proportions(self.weights, None)

    def draws(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """From tables of these sizes. By default they just suffice to draw every row."""
        pairs = zip(sizes, self.weights, strict=True)
        total = self.rows or math.ceil(max(size / weight for size, weight in pairs))
        if max(total, *sizes) > MOST_ROWS:
            raise ArgumentError(
                f"A pass of this `mix` would involve {max(total, *sizes):,} rows, and the limit is "
                f"{MOST_ROWS:,}. Pass a smaller `rows`, or smaller tables."
            )
        exact = [total * weight for weight in self.weights]
        draws = list(map(math.floor, exact))
        by_remainder = sorted(range(len(draws)), key=lambda number: draws[number] - exact[number])
        for number in by_remainder[: total - sum(draws)]:
            draws[number] += 1
        if 0 in draws:
            raise ArgumentError(
                f"With `rows={total}`, `mix` would draw nothing from input {draws.index(0)}. Raise "
                "`rows`, or that input's weight."
            )
        return tuple(draws)


class MixedSource(TableSource):
    """It has the columns that all of its tables have. Each of those is read by itself."""

    def __init__(self, tables: Sequence[TableSource], proportions: Proportions) -> None:
        self._tables = list(tables)
        self.proportions = proportions
        self.own_columns = tables[0].own_columns
        self.has_rows_now = all(table.has_rows_now for table in tables)
        self.time_zone = next(filter(None, (table.time_zone for table in tables)), None)

    def parts(self) -> list[TableSource]:
        return self._tables

    def marking_unreadable(self) -> "MixedSource":
        return MixedSource([one.marking_unreadable() for one in self._tables], self.proportions)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        schemas = [table.schema for table in self._tables]
        names = (n for n in schemas[0].names if all(x.names.count(n) == 1 for x in schemas))
        return pa.schema(_common([schema.field(name) for schema in schemas]) for name in names)

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        return self._tables[0].head(columns, rows)

    def blocks(self, columns: Sequence[str], store: BlockStore) -> NoReturn:
        raise TypeError("A mixture's tables are read one by one.")

    def with_columns(self, new: NewColumns) -> NoReturn:
        raise ArgumentError("A `mix` has no rows of its own to predict. Pass each of its inputs.")


def _common(fields: list[pa.Field]) -> pa.Field:
    """Where there is no such type, the column's use is refused with the types that it has."""
    plain = [pa.schema({field.name: field.type}) for field in fields]
    if all(schema == plain[0] for schema in plain):
        return fields[0]
    try:
        return pa.unify_schemas(plain, promote_options="permissive").field(0)
    except pa.ArrowException:
        types = " or ".join(dict.fromkeys(map(declared_type, fields)))
        return pa.field(fields[0].name, pa.null(), metadata={DECLARED_TYPE: f"{types}, by input"})
