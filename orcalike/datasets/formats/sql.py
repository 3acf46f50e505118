"""The result of a SQL query, through any DB-API driver."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
from more_itertools import duplicates_everseen

from orcalike.datasets.formats.records import records_to_table
from orcalike.datasets.lazy_table import LazyTable, ReadTask, conform, widened, with_types
from orcalike.errors import ArgumentError, DataError, reported_as
from orcalike.shipping.serialization import SerializedCode, serialize
from orcalike.utils.checks import is_instance, listing, type_name

_FETCH_ROWS = 4096
_ORIGIN, _PLACE = "the query's result", "The query's result, row "


@dataclass(frozen=True)
class SqlQuery:
    """A query, with the function that opens a connection for it."""

    query: str
    connect: SerializedCode = field(repr=False)  # it may hold a password
    parameters: Any
    column_types: Mapping[str, pa.DataType]

    @classmethod
    def of(cls, query: str, connect: Callable[[], Any], *rest: Any) -> Self:
        if not isinstance(query, str):
            raise ArgumentError(f"`query` must be a string, got a {type_name(query)}.")
        if not callable(connect) or hasattr(connect, "cursor"):
            raise ArgumentError(
                f"`connect` is a {type_name(connect)}. It must be a function that opens a "
                "connection, so that a worker can open its own: `lambda: sqlite3.connect(path)`."
            )
        return cls(query, serialize(connect, {"connect": connect}), *rest)

    def lazy_table(self) -> LazyTable:
        schema, size = pa.schema([]), 0
        for table in self._tables():
            schema, size = widened(schema, table.schema, _ORIGIN), size + table.nbytes
        return LazyTable(with_types(schema, self.column_types), (ReadTask(self._read, size),))

    def _read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        return (conform(table, schema, _ORIGIN) for table in self._tables())

    def _tables(self) -> Iterator[pa.Table]:
        """At least one, so that a result without rows still has its columns."""
        failing = reported_as(DataError, "The query failed", Exception)
        # Closed without a commit: reading must change nothing.
        with failing, _driver_connection(self.connect.load()()) as connection:
            cursor = connection.cursor()
            cursor.execute(self.query, *([] if self.parameters is None else [self.parameters]))
            rows = cursor.fetchmany(_FETCH_ROWS)
            names, first = _column_names(cursor), 1
            while rows or first == 1:
                records = [_as_record(row, names) for row in rows]
                numbers = range(first, first + len(rows))
                yield records_to_table(records, self.column_types, names, _PLACE, numbers)
                rows, first = cursor.fetchmany(_FETCH_ROWS), first + max(len(rows), 1)


@contextlib.contextmanager
def _driver_connection(opened: Any) -> Iterator[Any]:
    """The DB-API connection, which SQLAlchemy's engines, sessions and connections wrap."""
    with contextlib.ExitStack() as stack:
        if is_instance(opened, "sqlalchemy", "Engine"):
            opened = opened.connect()
        stack.callback(opened.close)
        if is_instance(opened, "sqlalchemy.orm", "Session"):
            opened = opened.connection()
        yield opened.connection if is_instance(opened, "sqlalchemy", "Connection") else opened


def _as_record(row: Any, names: list[str]) -> dict[str, Any]:
    """A driver may give dicts, whose keys it may have spelled in its own way."""
    if isinstance(row, Mapping):
        row = [row[name] for name in names] if set(names) <= set(row) else row.values()
    return dict(zip(names, row, strict=True))


def _column_names(cursor: Any) -> list[str]:
    names = [column[0] for column in cursor.description or ()]
    if not names:
        raise DataError("The query returns no table. It must be a SELECT.")
    if repeated := sorted(set(duplicates_everseen(names))):
        raise DataError(f"The query has several columns named {listing(repeated)}. Use AS.")
    return names
