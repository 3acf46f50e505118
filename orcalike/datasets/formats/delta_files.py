"""Reads a Delta table's files as its log says: renamed, widened and without deleted rows."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.nested_types import FieldKey, converted, field_with_leaves
from orcalike.data.sources.parquet import RowGroups, inspect_parquet
from orcalike.datasets.formats.columnar import read_footers
from orcalike.datasets.lazy_table import LazyTable, ReadTask
from orcalike.errors import DataError
from orcalike.io.files import File

_Keys = tuple[FieldKey, FieldKey]


@dataclass(frozen=True)
class DataFile:
    """What the log says of one file."""

    file: File
    partition: dict[str, pa.Scalar]
    deleted: np.ndarray  # the positions of rows


def scan_delta(files: list[DataFile], schema: pa.Schema, column_mapping: str) -> LazyTable:
    try:
        footers = read_footers([one.file for one in files], inspect_parquet)
    except DataError as error:
        raise DataError(
            f"{error} `VACUUM` removes the files of a Delta table's old versions."
        ) from None
    tasks, keys = [], _KEYS[column_mapping.casefold()]
    for one, (stored, parts) in zip(files, footers, strict=True):
        if keys is _KEYS["id"] and not any(_FIELD_ID in (x.metadata or {}) for x in stored):
            raise DataError(f"{one.file} lacks the ids by which its table finds its columns.")
        first = 0
        for part in parts:
            deleted = one.deleted[(first <= one.deleted) & (one.deleted < first + part.rows)]
            own = dataclasses.replace(one, deleted=deleted - first)
            read = functools.partial(_read, part, own, stored, keys)
            tasks.append(ReadTask(read, part.size, file=str(one.file)))
            first += part.rows
    nullable = pa.schema(field_with_leaves(field, lambda kind: kind) for field in schema)
    return LazyTable(nullable, tuple(tasks))


def _read(
    part: RowGroups, of: DataFile, stored: pa.Schema, keys: _Keys, schema: pa.Schema
) -> Iterator[pa.Table]:
    wanted = {keys[1](field) for field in schema if field.name not in of.partition}
    kept, first = np.ones(part.rows, bool), 0
    kept[of.deleted] = False
    for read in part.read([field.name for field in stored if keys[0](field) in wanted]):
        rows = converted(as_one_array(read.to_struct_array()), pa.struct(schema), _widened, keys)
        columns = dict(zip(schema.names, rows.flatten(), strict=True))
        columns |= {name: pa.repeat(x, len(rows)) for name, x in of.partition.items()}
        table, own = pa.table(columns, schema=schema), kept[first : first + len(rows)]
        first += len(rows)
        yield table if own.all() else table.filter(own)


def _widened(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow casts an integer only to a decimal that could hold any of its type."""
    is_whole = pa.types.is_integer(values.type) and pa.types.is_decimal(kind)
    return (values.cast(pa.decimal128(20, 0)) if is_whole else values).cast(kind)


def _key(entry: bytes, field: pa.Field) -> str:
    return (field.metadata or {}).get(entry, field.name.encode()).decode().casefold()


_FIELD_ID = b"PARQUET:field_id"
# For each kind of column mapping, how a field is known in a file and in the table's schema.
_KEYS = {
    mapping: (functools.partial(_key, in_file), functools.partial(_key, in_schema))
    for mapping, in_file, in_schema in [
        ("none", b"", b""),
        ("name", b"", b"delta.columnMapping.physicalName"),
        ("id", _FIELD_ID, b"delta.columnMapping.id"),
    ]
}
