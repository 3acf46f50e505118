"""The arguments of a Spark function, as a table whose rows come later."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa

from orcalike.cluster.spark import sessions as spark
from orcalike.cluster.spark.sessions import check_spark
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.base import NewColumns, T, TableSource
from orcalike.data.sources.spark.udf import allow_vectors, udf_of_columns
from orcalike.errors import ArgumentError, ClusterError
from orcalike.patches.spark import broadcast, is_connect, running_session
from orcalike.utils.checks import counted, listing


class ArgumentsSource(TableSource):
    """Adding columns to it gives the function that computes them."""

    has_rows_now = False

    def __init__(self, raw: RawColumns, *, is_random: bool) -> None:
        if spark.installed_version() is None:
            raise ClusterError("`as_udf` needs PySpark. Run: pip install pyspark")
        check_spark()
        self._raw = raw
        self._is_random = is_random

    @property
    def schema(self) -> pa.Schema:
        return self._raw.schema

    @property
    def names(self) -> list[str]:
        return []  # the result stands alone, so no name is in its way

    def head(self, columns: Sequence[str], rows: int) -> NoReturn:
        raise TypeError("A function's arguments have no rows yet.")

    def blocks(self, columns: Sequence[str], store: BlockStore) -> NoReturn:
        self.head(columns, 0)

    def handle_of(self, value: T) -> Callable[[], T]:
        session = running_session()
        if session is None or is_connect(session):
            return super().handle_of(value)
        return broadcast(session.sparkContext, value)

    def with_columns(self, new: NewColumns) -> Any:
        raw = self._raw
        names = raw.schema.names
        usage = listing(raw.required, limit=len(names))
        usage += f", and optionally {listing(raw.optional)}" * bool(raw.optional)

        def compute(arguments: pa.Table) -> list[pa.Array]:
            count = arguments.num_columns
            if not len(raw.required) <= count <= len(names):
                given = counted(count, "argument")
                raise ArgumentError(f"The model's function got {given}. It takes {usage}.")
            return new.compute(arguments.rename_columns(names[:count]))

        allow_vectors(running_session(), raw.schema)
        udf = udf_of_columns(replace(new, compute=compute), f"Takes {usage}.")
        # Spark refuses such a function inside an aggregate, so only a random model gets one.
        return udf.asNondeterministic() if self._is_random else udf
