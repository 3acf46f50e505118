"""A table that was read once into a block store, for many fits in any process."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.pack_task import as_arrow
from orcalike.data.sources.base import NewColumns, TableSource


class StoredSource(TableSource):
    """The blocks of another source, kept in a block store."""

    def __init__(
        self, source: TableSource, columns: Sequence[str], store: BlockStore, argument: str
    ) -> None:
        self.own_columns, self.time_zone = source.own_columns, source.time_zone
        self._submit = store.submit
        self.origins: list[Any] = []  # the registered datasets that it came from
        self._schema = pa.schema(map(source.schema.field, columns))
        with source.blocks(columns, store) as blocks:
            self._blocks = [block for block in blocks if block.rows]
        if not self._blocks:
            raise no_rows(argument)

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        (first,) = self._submit(_first_rows, self._blocks[0].ref, rows)
        return first.get().select(list(columns))

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        yield iter(self._blocks)  # packing takes its columns by name

    def with_columns(self, new: NewColumns) -> Any:
        raise TypeError("A stored table is only ever trained and scored on.")


def _first_rows(block: Any, rows: int) -> pa.Table:
    table = as_arrow(block)
    return table.take(list(range(min(rows, len(table)))))
