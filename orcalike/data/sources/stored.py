"""A table that was read once into Ray's object store, for many fits in any process."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray

from orcalike.cluster.context import Context
from orcalike.cluster.ray_session import ANYWHERE
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.pack_task import as_arrow
from orcalike.data.sources.base import Block, NewColumns, TableSource
from orcalike.utils.timeouts import FETCH_TIMEOUT_S


class StoredSource(TableSource):
    """The blocks of another source, kept in Ray's object store."""

    def __init__(
        self, source: TableSource, columns: Sequence[str], context: Context, argument: str
    ) -> None:
        self.own_columns, self.time_zone = source.own_columns, source.time_zone
        self.origins: list[Any] = []  # the registered datasets that it came from
        self._schema = pa.schema(map(source.schema.field, columns))
        with source.blocks(columns, context) as blocks:
            self._blocks = [block for block in blocks if block.rows]
        if not self._blocks:
            raise no_rows(argument)

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        first = _first_rows.options(name="orcalike.head").remote(self._blocks[0].ref, rows)
        return ray.get(first, timeout=FETCH_TIMEOUT_S).select(list(columns))

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], context: Context) -> Iterator[Iterator[Block]]:
        yield iter(self._blocks)  # packing takes its columns by name

    def with_columns(self, new: NewColumns) -> Any:
        raise TypeError("A stored table is only ever trained and scored on.")


@ray.remote(**ANYWHERE)
def _first_rows(block: Any, rows: int) -> pa.Table:
    table = as_arrow(block)
    return table.take(list(range(min(rows, len(table)))))
