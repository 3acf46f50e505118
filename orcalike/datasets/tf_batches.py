"""Reads Parquet files as a `tf.data.Dataset`, in this process and without Ray."""

import collections
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from orcalike.data.batches.tensors import batch_spec, rows_at_once, to_batch
from orcalike.data.columns.flat_values import read_flat_values
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import pack
from orcalike.data.columns.types import conversion_hint, element_type, is_time, is_vector, kind_of
from orcalike.data.sources.parquet import RowGroups, inspect_parquet
from orcalike.errors import DataError, warn
from orcalike.io.files import File
from orcalike.model.signature import TensorSpec
from orcalike.utils.lazy_tf import tf

_ROWS_TO_LEARN_SHAPES = 4096


def tf_batches(files: list[File], rows: range, float_dtype: str | None) -> Any:
    """These rows in batches of any size, as ordered dicts. Arrays of any length are ragged."""
    parts = [part for file in files for part in inspect_parquet(file)[1] if part.rows]
    if not parts:
        raise DataError("The converter has no rows.")
    names = []
    for field in inspect_parquet(files[0])[0]:
        if kind_of(field.type) is None or is_time(element_type(field.type)):
            message = f"Left out column {field.name!r}, which no tensor can hold."
            warn(f"{message} {conversion_hint(field)}")
        else:
            names.append(field.name)
    # From the start of the table whatever the shard, so that all shards have one shape.
    head = pa.concat_tables(_read(parts, names, range(_ROWS_TO_LEARN_SHAPES), max_tables=2))
    mappings = [_mapping(name, head[name], float_dtype) for name in names]
    binding = Binding(tuple(pack(head, mappings)[1]), tuple(range(len(mappings))))
    at_once = rows_at_once(binding)

    def generate() -> Iterator[tuple[Any, ...]]:
        for table in _read(parts, names, rows):
            packed, shaped = pack(table, mappings)
            for start in range(0, packed.num_rows, at_once):
                run = packed.slice(start, at_once)
                yield to_batch(run, Binding(tuple(shaped), binding.layout))

    dataset = tf.data.Dataset.from_generator(generate, output_signature=batch_spec(binding))
    return dataset.map(lambda *values: collections.OrderedDict(zip(names, values, strict=True)))


def _read(
    parts: list[RowGroups], names: list[str], rows: range, max_tables: int | None = None
) -> Iterator[pa.Table]:
    position = count = 0
    for part in parts:
        end = position + part.rows
        if position < rows.stop and end > rows.start:
            for table in part.read(names):
                wanted = table[max(rows.start - position, 0) : max(rows.stop - position, 0)]
                position += table.num_rows
                if wanted.num_rows:
                    yield wanted.select(names)
                    count += 1
                if position >= rows.stop or count == max_tables:
                    return
        position = end


def _mapping(name: str, column: pa.ChunkedArray, float_dtype: str | None) -> ColumnMapping:
    element = pa.float64() if is_vector(column.type) else element_type(column.type)
    if kind_of(column.type) == "text":
        dtype = "string"
    elif pa.types.is_decimal(element):
        dtype = "int64" if element.scale == 0 else float_dtype or "float64"
    else:
        dtype = element.to_pandas_dtype().__name__
        dtype = (float_dtype or dtype) if pa.types.is_floating(element) else dtype
    shape = read_flat_values(name, column).shape
    spec = TensorSpec(name=name, dtype=dtype, shape=shape, ragged=None in shape)
    return ColumnMapping(role="input", spec=spec, columns=(name,), dtype=dtype)
