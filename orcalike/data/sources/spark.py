"""A Spark DataFrame."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from orcalike.cluster.context import Context
from orcalike.cluster.raydp_session import runs_on_raydp
from orcalike.cluster.spark import is_connect, time_zone_of, with_plain_names
from orcalike.cluster.spark_jobs import check_session, run_spark_job
from orcalike.cluster.versions import check_spark
from orcalike.data.sources.base import Block, NewColumns, T, TableSource, blocks_from
from orcalike.data.sources.flight import sent_to_ray
from orcalike.data.sources.handles import broadcast
from orcalike.data.sources.ray_data import ReadFunction
from orcalike.data.sources.raydp import spark_to_ray
from orcalike.data.sources.spark_cache import CacheEntry, cache_entry
from orcalike.data.sources.spark_types import arrow_schema
from orcalike.data.sources.spark_udf import allow_vectors, udf_of_struct
from orcalike.data.sources.staging import staged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class SparkSource(TableSource):
    """A Spark DataFrame, which reaches Ray through RayDP, Arrow Flight or Parquet files."""

    def __init__(self, df: "DataFrame", argument: str) -> None:
        check_spark()
        check_session(df.sparkSession, argument)
        self._df, self._argument = df, argument
        self.has_rows_now = not df.isStreaming

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return arrow_schema(self._df)

    @functools.cached_property
    def time_zone(self) -> str:  # type: ignore[override]
        return time_zone_of(self._df.sparkSession)

    def first(self, rows: int) -> "SparkSource":
        return SparkSource(self._df.limit(min(rows, 2**31 - 1)), self._argument)

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        batches = self._run(lambda: _collect(self._select(columns).limit(rows)))
        return pa.Table.from_batches(batches) if batches else self.schema.empty_table()

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], context: Context) -> Iterator[Iterator[Block]]:
        with self.partitions(columns, context) as readers:
            yield blocks_from(readers, exact=runs_on_raydp(self._df.sparkSession))

    @contextlib.contextmanager
    def partitions(
        self, columns: Sequence[str], context: Context
    ) -> Iterator[list[tuple[ReadFunction, int]]]:
        """A reader and a size for each."""

        def convert() -> list[tuple[ReadFunction, int]]:
            df = self._select(columns)
            if runs_on_raydp(df.sparkSession):
                return stack.enter_context(spark_to_ray(df))
            is_beside_ray = context.is_on_executors and not is_connect(df.sparkSession)
            return stack.enter_context(sent_to_ray(df) if is_beside_ray else staged(df, context))

        with contextlib.ExitStack() as stack:
            yield self._run(convert)

    def share(self, value: T) -> Callable[[], T]:
        if is_connect(self._df.sparkSession):  # which has no broadcast
            return super().share(value)
        return broadcast(self._df.sparkSession.sparkContext, value)

    def with_columns(self, new: NewColumns) -> "DataFrame":
        from pyspark.sql import functions

        allow_vectors(self._df.sparkSession, self.schema)
        plain = with_plain_names(self._df)
        aliases, names = plain.columns, self._df.columns + [field.name for field in new.fields]
        # As one text, since a call into Java for each column takes seconds on a wide table.
        inputs = functions.expr(
            f"struct({', '.join(aliases[n] for n in self._positions(new.inputs))})"
        )
        nested = plain.withColumn("new", udf_of_struct(new)(inputs))
        return nested.select("*", "new.*").drop("new").toDF(*names)

    def cache_entry(self) -> CacheEntry | None:
        return cache_entry(self._df)

    def _run(self, job: Callable[[], T]) -> T:
        self.check_has_rows_now(self._argument)
        return run_spark_job(self._df.sparkSession, self._argument, job)

    def _select(self, columns: Sequence[str]) -> "DataFrame":
        aliased = with_plain_names(self._df)
        aliases = aliased.columns
        return aliased.select(*(aliases[n] for n in self._positions(columns))).toDF(*columns)

    def _positions(self, columns: Sequence[str]) -> list[int]:
        return [self.schema.get_all_field_indices(name)[0] for name in columns]


def _collect(df: "DataFrame") -> list[pa.RecordBatch]:
    if hasattr(type(df), "toArrow"):  # from Spark 4
        return df.toArrow().to_batches()
    if is_connect(df.sparkSession):
        client = df.sparkSession.client
        return client.to_table(df._plan.to_proto(client))[0].to_batches()
    return df._collect_as_arrow()
