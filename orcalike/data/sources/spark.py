"""A Spark DataFrame."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orcalike.cluster.context import init
from orcalike.cluster.failures import explaining_spark_failures
from orcalike.cluster.spark import runs_on_raydp, with_plain_names
from orcalike.data.columns.types import DECLARED_TYPE
from orcalike.data.sources.base import Block, NewColumns, TableSource, blocks_from
from orcalike.data.sources.ray_data import ReadFunction, grouped
from orcalike.data.sources.raydp import spark_to_ray
from orcalike.data.sources.staging import staged
from orcalike.errors import ArgumentError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_PREDICTED_BYTES = 8 * 2**20  # at a time; Spark's own batches are too small to fill the model's


class SparkSource(TableSource):
    def __init__(self, df: "DataFrame", argument: str) -> None:
        if df.isStreaming:
            raise ArgumentError(
                f"`{argument}` is a streaming DataFrame, which has no end. Use `spark.read`, or "
                "call the estimator inside `foreachBatch`."
            )
        if df.sparkSession.sparkContext._jsc is None:
            raise ArgumentError(
                f"`{argument}` belongs to a Spark session that has been stopped. Make the "
                "DataFrame again from `orcalike.init().spark`."
            )
        self._df = df
        self._argument = argument

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([_arrow_field(field) for field in self._df.schema])

    def first(self, rows: int) -> "SparkSource":
        return SparkSource(self._df.limit(min(rows, 2**31 - 1)), self._argument)

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        with explaining_spark_failures(self._argument):
            batches = self._select(columns).limit(rows)._collect_as_arrow()
        return pa.Table.from_batches(batches) if batches else self.schema.empty_table()

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str]) -> Iterator[Iterator[Block]]:
        with self.partitions(columns) as readers:
            yield blocks_from(readers)

    @contextlib.contextmanager
    def partitions(self, columns: Sequence[str]) -> Iterator[list[tuple[ReadFunction, int]]]:
        """A reader and a size for each."""
        with contextlib.ExitStack() as stack:
            with explaining_spark_failures(self._argument):
                df = self._select(columns)
                direct = runs_on_raydp(df.sparkSession)
                readers = stack.enter_context(spark_to_ray(df) if direct else staged(df, init()))
            yield readers

    def with_columns(self, new: NewColumns) -> "DataFrame":
        from pyspark.sql.pandas.types import from_arrow_type
        from pyspark.sql.types import StructField, StructType

        names = self._df.columns + [field.name for field in new.fields]
        aliased = with_plain_names(self._df)
        added = [StructField(f.name, from_arrow_type(f.type)) for f in new.fields]
        schema = StructType(aliased.schema.fields + added)
        positions = [self._df.columns.index(name) for name in new.inputs]

        def append(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for group in grouped(batches, lambda batch: batch.nbytes, _PREDICTED_BYTES):
                inputs = pa.Table.from_batches(group).select(positions).rename_columns(new.inputs)
                columns, first = new.compute(inputs), 0
                for batch in group:
                    own = [column.slice(first, len(batch)) for column in columns]
                    first += len(batch)
                    yield pa.record_batch(batch.columns + own, names=schema.names)

        return aliased.mapInArrow(append, schema).toDF(*names)

    def _select(self, columns: Sequence[str]) -> "DataFrame":
        aliased = with_plain_names(self._df)
        chosen = [aliased.columns[self._df.columns.index(name)] for name in columns]
        return aliased.select(*chosen).toDF(*columns)


def _arrow_field(field: Any) -> pa.Field:
    from pyspark.sql.pandas.types import to_arrow_type

    try:
        arrow_type = to_arrow_type(field.dataType)
    except TypeError:
        arrow_type = pa.null()  # unusable as a feature, which the binding says by its Spark name
    return pa.field(field.name, arrow_type, metadata={DECLARED_TYPE: field.dataType.simpleString()})
