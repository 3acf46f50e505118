"""Lets Spark's executors read a layout, with our readers and not with Spark's own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from orcalike.cluster.context import init
from orcalike.cluster.ray_data import grouped
from orcalike.datasets.layout import Layout

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_PARTITION_BYTES = 32 * 2**20


def layout_to_spark(layout: Layout) -> "DataFrame":
    from pyspark.sql.pandas.types import from_arrow_schema

    groups = list(grouped(layout.parts, lambda part: part.size, _PARTITION_BYTES))
    schema = pa.schema({f"c{n}": _for_spark(field.type) for n, field in enumerate(layout.schema)})

    def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for number in batch.column(0).to_pylist():
                for table in Layout(layout.schema, tuple(groups[number])).tables():
                    renamed = table.rename_columns(schema.names)
                    yield from renamed.cast(schema).combine_chunks().to_batches()

    numbers = init().spark.range(0, len(groups), 1, max(len(groups), 1))
    spark_schema = from_arrow_schema(schema, prefer_timestamp_ntz=True)
    return numbers.mapInArrow(read, spark_schema).toDF(*layout.schema.names)


def _for_spark(kind: pa.DataType) -> pa.DataType:
    """The nearest type that Spark 3.5 takes from Arrow."""
    if pa.types.is_dictionary(kind):
        return _for_spark(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _for_spark(kind.storage_type)
    if pa.types.is_map(kind):
        return pa.map_(_for_spark(kind.key_type), _for_spark(kind.item_type))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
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
