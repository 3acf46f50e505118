"""A table that has not been read: its schema, and how to read each part of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orcalike.data.blocks import Block, BlockStore, Readers, ReadFunction
from orcalike.data.columns.names import check_all_exist
from orcalike.data.sources.base import FILE, NewColumns, T, TableSource
from orcalike.errors import ArgumentError, DataError

if TYPE_CHECKING:
    import ray


@dataclass(frozen=True)
class ReadTask:
    """One part of a table. `read` yields consecutive tables with the fields that it is given."""

    read: Callable[[pa.Schema], Iterator[pa.Table]]
    size: int
    rows_before: int | None = None  # in the same file, for a text file's parts after the first
    file: str | None = None  # as it may be shown


@dataclass(frozen=True)
class LazyTable:
    """A schema, and the tasks that read the table's rows in order."""

    schema: pa.Schema
    tasks: tuple[ReadTask, ...]

    def select(self, columns: Sequence[str]) -> "LazyTable":
        return LazyTable(pa.schema(map(self.schema.field, columns)), self.tasks)

    def tables(self) -> Iterator[pa.Table]:
        """Reads in this process."""
        for task in self.tasks:
            yield from task.read(self.schema)

    def first(self, rows: int) -> "LazyTable":
        read, size = functools.partial(_first, self.tasks, rows), sum(t.size for t in self.tasks)
        return LazyTable(self.schema, (ReadTask(read, size),))

    def to_arrow(self) -> pa.Table:
        return pa.concat_tables([self.schema.empty_table(), *self.tables()])

    def to_ray(self) -> "ray.data.Dataset":
        from orcalike.data.sources.ray.reading import dataset_from_readers

        return dataset_from_readers(self.readers(), self.schema)

    def readers(self) -> Readers:
        return [(functools.partial(task.read, self.schema), task.size) for task in self.tasks]


class LazyTableSource(TableSource):
    """A lazy table as the input of an estimator."""

    def __init__(self, lazy_table: LazyTable) -> None:
        self.lazy_table = lazy_table

    @property
    def schema(self) -> pa.Schema:
        return self.lazy_table.schema

    def readers(self, columns: Sequence[str]) -> list[ReadFunction]:
        return [read for read, _ in self.lazy_table.select(columns).readers()]

    def first(self, rows: int) -> "LazyTableSource":
        return LazyTableSource(self.lazy_table.first(rows))

    def with_origins(self) -> "LazyTableSource":
        schema = self.schema.append(pa.field(FILE, pa.string()))
        tasks = self.lazy_table.tasks
        own = (replace(task, read=functools.partial(_with_file, task)) for task in tasks)
        return LazyTableSource(LazyTable(schema, tuple(own)))

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        return self.lazy_table.select(columns).first(rows).to_arrow()

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        yield store.read(self.lazy_table.select(columns).readers())

    def handle_of(self, value: T) -> Callable[[], T]:
        from orcalike.data.sources.ray.dataset import in_object_store

        return in_object_store(value)

    def with_columns(self, new: NewColumns) -> "ray.data.Dataset":
        from orcalike.data.sources.ray.dataset import with_columns

        return with_columns(self.lazy_table.to_ray(), new)


def _with_file(task: ReadTask, schema: pa.Schema) -> Iterator[pa.Table]:
    for table in task.read(pa.schema(field for field in schema if field.name != FILE)):
        files = pa.repeat(pa.scalar(task.file, pa.string()), len(table))
        yield table.append_column(FILE, files).select(schema.names)


def _first(tasks: tuple[ReadTask, ...], rows: int, schema: pa.Schema) -> Iterator[pa.Table]:
    if rows:
        for table in LazyTable(schema, tasks).tables():
            yield table.slice(0, rows)
            rows -= table.num_rows
            if rows <= 0:
                return


def conform(table: pa.Table, schema: pa.Schema, origin: object) -> pa.Table:
    """Gives the table these fields: in their order, widened, and null where it lacks one."""
    if table.schema == schema:
        return table
    columns, present = [], set(table.column_names)
    for field in schema:
        if field.name not in present:
            columns.append(pa.nulls(table.num_rows, field.type))
            continue
        try:
            columns.append(table[field.name].cast(field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"Column {field.name!r} in {origin} cannot be read as {field.type} ({error}). "
                "Choose its type with `column_types`."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def widened(schema: pa.Schema, other: pa.Schema, origin: object) -> pa.Schema:
    """The fields of both, each with a type that holds the values of both."""
    if schema == other:
        return schema
    fields = {field.name: field.type for field in schema}
    for field in other:
        if (known := fields.setdefault(field.name, field.type)) == field.type:
            continue
        try:
            both = [pa.schema({field.name: kind}) for kind in (known, field.type)]
            fields[field.name] = pa.unify_schemas(both, promote_options="permissive")[0].type
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            raise DataError(
                f"Column {field.name!r} has type {field.type} in {origin}, and {known} before "
                f"that. Choose one, for example `column_types={{{field.name!r}: 'string'}}`."
            ) from None
    return pa.schema(fields)


def parse_column_types(column_types: Mapping[str, Any] | None) -> dict[str, pa.DataType]:
    aliases = {str: "string", int: "int64", float: "float64", bool: "bool", "str": "string"}
    aliases.update({"int": "int64", "float": "float64", "date": "date32"})
    try:
        given = {name: aliases.get(kind, kind) for name, kind in (column_types or {}).items()}
        return {field.name: field.type for field in pa.schema(given)}
    except (AttributeError, TypeError, ValueError):
        raise ArgumentError(
            "`column_types` must map names to Arrow types or their names, like "
            f"{{'zip': 'string', 'age': 'int32'}}; got {column_types!r}."
        ) from None


def with_types(schema: pa.Schema, column_types: Mapping[str, pa.DataType]) -> pa.Schema:
    check_all_exist(schema.names, column_types, "column_types")
    return pa.schema({f.name: column_types.get(f.name, f.type) for f in schema})
