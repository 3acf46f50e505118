"""Lets Spark's executors read a lazy table, with our readers and not with Spark's own."""

import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.nested_types import converted, with_leaves
from orcalike.datasets.lazy_table import LazyTable
from orcalike.errors import DataError
from orcalike.utils.grouping import grouped_by_size

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_PARTITION_BYTES = 32 * 2**20


def lazy_table_to_spark(lazy_table: LazyTable) -> "DataFrame":
    from orcalike.cluster.context import init

    groups = list(grouped_by_size(lazy_table.tasks, _PARTITION_BYTES, lambda task: task.size))

    def read(numbers: pa.RecordBatch) -> Iterator[pa.Table]:
        for number in numbers.column(0).to_pylist():
            yield from LazyTable(lazy_table.schema, tuple(groups[number])).tables()

    numbers = init().spark.range(0, len(groups), 1, max(len(groups), 1))
    return arrow_to_spark(numbers, read, lazy_table.schema)


def arrow_to_spark(
    seeds: "DataFrame", read: Callable[[pa.RecordBatch], Iterator[pa.Table]], schema: pa.Schema
) -> "DataFrame":
    """The tables that `read` gives, on the executors, for the rows of `seeds`."""
    from pyspark.sql.pandas.types import from_arrow_schema

    plain = pa.schema({f"c{n}": _spark_type(field) for n, field in enumerate(schema)})

    def convert(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for table in (table for batch in batches for table in read(batch)):
            for part in table.combine_chunks().to_batches():
                pairs = zip(part.columns, plain.types, strict=True)
                yield pa.record_batch(
                    [converted(x, kind, _cast) for x, kind in pairs], schema=plain
                )

    spark_schema = from_arrow_schema(plain, prefer_timestamp_ntz=True)
    return seeds.mapInArrow(convert, spark_schema).toDF(*schema.names)


def _spark_type(field: pa.Field) -> pa.DataType:
    def nearest(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_union(kind) or pa.types.is_interval(kind):
            raise DataError(
                f"Column {field.name!r} has type {field.type}, which Spark lacks. Leave it out "
                "with `drop_columns`."
            )
        return _nearest(kind)

    return with_leaves(field.type, nearest)


def _nearest(kind: pa.DataType) -> pa.DataType:
    """The nearest type that Spark 3.5 takes from Arrow."""
    if isinstance(kind, pa.UuidType) or pa.types.is_time(kind):
        return pa.string()
    if isinstance(kind, pa.BaseExtensionType):
        return _nearest(kind.storage_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_duration(kind):
        return pa.duration("us")
    if pa.types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string()
    return pa.binary() if pa.types.is_fixed_size_binary(kind) else _SUBSTITUTES.get(kind, kind)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(values.type, pa.UuidType):
        return pa.array([x and str(uuid.UUID(bytes=x)) for x in values.storage.to_pylist()], kind)
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    return pc.cast(values, options=pc.CastOptions(kind, allow_time_truncate=True))


_SUBSTITUTES = {
    pa.null(): pa.string(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.date64(): pa.date32(),
}
