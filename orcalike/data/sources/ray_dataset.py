"""A Ray Dataset."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import ray

from orcalike.cluster.context import Context
from orcalike.cluster.failures import explaining_ray_failures
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.pack_task import as_arrow
from orcalike.data.sources.base import Block, NewColumns, T, TableSource, blocks_of
from orcalike.data.sources.handles import in_object_store
from orcalike.data.sources.ray_data import in_order

_ROWS_TO_LEARN_TYPES = 100


class RayDatasetSource(TableSource):
    """A Ray Dataset, read in the order of its blocks."""

    def __init__(self, dataset: "ray.data.Dataset", argument: str) -> None:
        self._dataset, self._argument = in_order(dataset), argument

    @functools.cached_property
    def schema(self) -> pa.Schema:
        with explaining_ray_failures(f"reading `{self._argument}`"):
            schema = self._dataset.schema()
        if schema is None or not schema.names:
            raise no_rows(self._argument)
        if isinstance(schema.base_schema, pa.Schema):
            return schema.base_schema
        return self.head(schema.names, _ROWS_TO_LEARN_TYPES).schema  # blocks are pandas frames

    def first(self, rows: int) -> "RayDatasetSource":
        return RayDatasetSource(self._dataset.limit(rows), self._argument)

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        with explaining_ray_failures(f"reading `{self._argument}`"):
            blocks = blocks_of(self._dataset.select_columns(list(columns)).limit(rows))
            tables = [as_arrow(ray.get(block.ref)) for block in blocks if block.rows]
        if not tables:
            raise no_rows(self._argument)
        return pa.concat_tables(tables, promote_options="permissive")

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], context: Context) -> Iterator[Iterator[Block]]:
        whole = set(columns) == set(self.schema.names)  # selecting would copy every block
        yield blocks_of(self._dataset if whole else self._dataset.select_columns(list(columns)))

    def share(self, value: T) -> Callable[[], T]:
        return in_object_store(value)

    def with_columns(self, new: NewColumns) -> "ray.data.Dataset":
        return with_columns(self._dataset, new)


def with_columns(dataset: "ray.data.Dataset", new: NewColumns) -> "ray.data.Dataset":
    def orcalike_predict(table: pa.Table) -> pa.Table:
        if not table.num_columns:
            return table
        for field, column in zip(new.fields, new.compute(table), strict=True):
            table = table.append_column(field, column)
        return table

    return dataset.map_batches(orcalike_predict, batch_format="pyarrow", batch_size=None)
