"""Lets Spark's executors read a lazy table, with our readers and not with Spark's own."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from orcalike.cluster.context import init
from orcalike.data.columns.types import is_list
from orcalike.datasets.lazy_table import LazyTable
from orcalike.utils.grouping import grouped_by_size

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_PARTITION_BYTES = 32 * 2**20


def lazy_table_to_spark(lazy_table: LazyTable) -> "DataFrame":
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

    plain = pa.schema({f"c{n}": _for_spark(field.type) for n, field in enumerate(schema)})

    def convert(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for table in (table for batch in batches for table in read(batch)):
            yield from table.rename_columns(plain.names).cast(plain).combine_chunks().to_batches()

    spark_schema = from_arrow_schema(plain, prefer_timestamp_ntz=True)
    return seeds.mapInArrow(convert, spark_schema).toDF(*schema.names)


def _for_spark(kind: pa.DataType) -> pa.DataType:
    """The nearest type that Spark 3.5 takes from Arrow."""
    if pa.types.is_dictionary(kind):
        return _for_spark(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _for_spark(kind.storage_type)
    if pa.types.is_map(kind):
        return pa.map_(_for_spark(kind.key_type), _for_spark(kind.item_type))
    if is_list(kind):
        return pa.list_(_for_spark(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _for_spark(field.type) for field in kind})
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_duration(kind):
        return pa.duration("us")
    return _SUBSTITUTES.get(kind, kind)


_SUBSTITUTES = {
    pa.null(): pa.string(),
    pa.large_string(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.float16(): pa.float32(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.date64(): pa.date32(),
}
