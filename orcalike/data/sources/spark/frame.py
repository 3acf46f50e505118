"""A Spark DataFrame."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from orcalike.cluster.spark.jobs import check_session, run_spark_job
from orcalike.cluster.spark.sessions import check_spark, is_on_ray, time_zone_of
from orcalike.data.blocks import Block, BlockStore, Readers
from orcalike.data.sources.base import FILE, NewColumns, T, TableSource
from orcalike.data.sources.spark.files import arrow_schema
from orcalike.data.sources.spark.together import with_columns_of_keys
from orcalike.data.sources.spark.udf import allow_vectors, udf_of_struct
from orcalike.patches.spark import (
    CacheEntry,
    broadcast,
    cache_entry,
    collect,
    is_connect,
    with_plain_names,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class SparkSource(TableSource):
    """A Spark DataFrame. The runtime knows the way by which its rows reach it."""

    def __init__(self, df: "DataFrame", argument: str) -> None:
        check_spark()
        check_session(df.sparkSession, argument)
        self._df = df
        self._argument = argument
        self.has_rows_now = not df.isStreaming

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return arrow_schema(self._df)

    @functools.cached_property
    def time_zone(self) -> str:  # type: ignore[override]
        return time_zone_of(self._df.sparkSession)

    def first(self, rows: int) -> "SparkSource":
        return SparkSource(self._df.limit(min(rows, 2**31 - 1)), self._argument)

    def with_origins(self) -> "SparkSource":
        from pyspark.sql import functions

        return SparkSource(self._df.withColumn(FILE, functions.input_file_name()), self._argument)

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        batches = self._run(lambda: collect(self._select(columns).limit(rows)))
        return pa.Table.from_batches(batches) if batches else self.schema.empty_table()

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        with self.partitions(columns, store) as readers:
            yield store.read(readers, exact=is_on_ray(self._df.sparkSession))

    @contextlib.contextmanager
    def partitions(self, columns: Sequence[str], store: BlockStore) -> Iterator[Readers]:
        with contextlib.ExitStack() as stack:
            yield self._run(lambda: stack.enter_context(store.readers_of(self._select(columns))))

    def handle_of(self, value: T) -> Callable[[], T]:
        if is_connect(self._df.sparkSession):  # which has no broadcast
            return super().handle_of(value)
        return broadcast(self._df.sparkSession.sparkContext, value)

    def with_columns(self, new: NewColumns) -> "DataFrame":
        from pyspark.sql import functions

        allow_vectors(self._df.sparkSession, self.schema)
        plain = with_plain_names(self._df)
        aliases = plain.columns
        names = self._df.columns + [field.name for field in new.fields]
        if new.together is not None:
            keys = [aliases[number] for number in self._positions(new.together)]
            needed = [aliases[number] for number in self._positions(new.inputs)]
            return with_columns_of_keys(plain, keys, needed, new).toDF(*names)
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
