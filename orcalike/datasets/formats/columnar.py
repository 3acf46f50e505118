"""A table in Parquet or ORC files, whose schemas may have grown over time."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from orcalike.datasets.lazy_table import LazyTable, ReadTask, conform, widened, with_types
from orcalike.io.files import File

_FOOTERS_AT_A_TIME = 16
_WITHOUT_VIEWS = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")

Footer = tuple[pa.Schema, list[Any]]  # with parts that have a `file`, a `size` and `read`


def scan_columnar(
    files: list[File],
    column_types: Mapping[str, pa.DataType],
    inspect: Callable[[File], Footer],
) -> LazyTable:
    footers = read_footers(files, inspect)
    schema = pa.schema([])
    for file, (own, _) in zip(files, footers, strict=True):
        fields = {f.name: column_types.get(f.name, _decoded(f.type)) for f in own}
        kept = {name: kind for name, kind in fields.items() if not _PANDAS_INDEX.fullmatch(name)}
        schema = widened(schema, pa.schema(kept), file)

    partitions = [_partition_values(file) for file in files]
    for name in dict.fromkeys(name for values in partitions for name in values):
        if not schema.get_all_field_indices(name):
            texts = [values[name] or "0" for values in partitions if name in values]
            whole = all(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text) for text in texts)
            schema = schema.append(pa.field(name, pa.int64() if whole else pa.string()))
    tasks = [
        ReadTask(functools.partial(_read, task, values), task.size, file=str(task.file))
        for values, (_, file_parts) in zip(partitions, footers, strict=True)
        for task in file_parts
    ]
    return LazyTable(with_types(schema, column_types), tuple(tasks))


def read_footers(files: list[File], inspect: Callable[[File], Footer]) -> list[Footer]:
    with ThreadPoolExecutor(_FOOTERS_AT_A_TIME) as pool:
        return list(pool.map(inspect, files))


def _decoded(kind: pa.DataType) -> pa.DataType:
    """Few of Arrow's functions take views, and files differ in their dictionaries."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return _WITHOUT_VIEWS.get(kind.id, kind)


def _partition_values(file: File) -> dict[str, str | None]:
    pairs = [folder.partition("=") for folder in file.name.split("/")[:-1]]
    return {
        unquote(name): None if value == _NULL_PARTITION else unquote(value)
        for name, equals, value in pairs
        if equals
    }


def _read(task: Any, partition: dict[str, str | None], schema: pa.Schema) -> Iterator[pa.Table]:
    for table in task.read(schema.names):
        for name, value in partition.items():
            if name not in table.column_names:
                column = pa.repeat(pa.scalar(value, pa.string()), table.num_rows)
                table = table.append_column(name, column)
        yield conform(table, schema, task.file)
