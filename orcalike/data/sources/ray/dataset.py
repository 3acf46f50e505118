"""A Ray Dataset."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray

from orcalike.cluster.context import init
from orcalike.cluster.failures import explaining_task_failures
from orcalike.cluster.ray import tasks
from orcalike.data.blocks import Block, BlockStore, fetch
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.pack_task import as_arrow
from orcalike.data.columns.python_values import table_of
from orcalike.data.sources import sorting
from orcalike.data.sources.base import NewColumns, T, TableSource
from orcalike.data.sources.ray.reading import blocks_of, dataset_of_blocks, in_order
from orcalike.data.sources.ray.sorting import sorted_blocks

_ROWS_TO_LEARN_TYPES = 100
_ONE_KEY = "__orcalike_all"
_RAYS_OWN = ("ray.data.arrow_pickled_object", "ray.data.arrow_variable_shaped_tensor")


class RayDatasetSource(TableSource):
    """A Ray Dataset, read in the order of its blocks."""

    def __init__(self, dataset: "ray.data.Dataset", argument: str) -> None:
        self._dataset = in_order(dataset)
        self._argument = argument

    @functools.cached_property
    def schema(self) -> pa.Schema:
        if not self._in_rays_types:
            return self._own_schema
        seen = self.head(self._in_rays_types, _ROWS_TO_LEARN_TYPES).schema
        return pa.schema(
            seen.field(x.name) if x.name in seen.names else x for x in self._own_schema
        )

    @functools.cached_property
    def _own_schema(self) -> pa.Schema:
        with explaining_task_failures(f"reading `{self._argument}`"):
            schema = self._dataset.schema()
        if schema is None or not schema.names:
            raise no_rows(self._argument)
        if isinstance(schema.base_schema, pa.Schema):
            return schema.base_schema
        return self._head_of(self._dataset, _ROWS_TO_LEARN_TYPES).schema  # blocks are pandas frames

    @property
    def _in_rays_types(self) -> list[str]:
        return [field.name for field in self._own_schema if _is_rays_own(field.type)]

    def first(self, rows: int) -> "RayDatasetSource":
        return RayDatasetSource(self._dataset.limit(rows), self._argument)

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        return _in_plain_types(self._head_of(self._dataset.select_columns(list(columns)), rows))

    def _head_of(self, dataset: "ray.data.Dataset", rows: int) -> pa.Table:
        with explaining_task_failures(f"reading `{self._argument}`"):
            blocks = blocks_of(dataset.limit(rows))
            tables = [as_arrow(block.ref.get()) for block in blocks if block.rows]
        if not tables:
            raise no_rows(self._argument)
        return pa.concat_tables(tables, promote_options="permissive")

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        whole = set(columns) == set(self.schema.names)  # selecting would copy every block
        dataset = self._dataset if whole else self._dataset.select_columns(list(columns))
        if set(columns) & set(self._in_rays_types):
            dataset = dataset.map_batches(_in_plain_types, batch_format="pyarrow", batch_size=None)
        yield blocks_of(dataset)

    def handle_of(self, value: T) -> Callable[[], T]:
        return in_object_store(value)

    def with_columns(self, new: NewColumns) -> "ray.data.Dataset":
        def compute(table: pa.Table) -> list[pa.Array]:
            return new.compute(_in_plain_types(table.select(new.inputs)))

        return with_columns(self._dataset, dataclasses.replace(new, compute=compute))


def _is_rays_own(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) in _RAYS_OWN


def _in_plain_types(table: pa.Table) -> pa.Table:
    """Ray has types of its own for arrays of different lengths, and for objects such as vectors."""
    for number, field in enumerate(table.schema):
        if _is_rays_own(field.type):
            rows = [row for part in table.column(number).chunks for row in part.to_numpy(False)]
            plain = table_of({field.name: rows})
            table = table.set_column(number, plain.field(0), plain.column(0))
    return table


def with_columns(dataset: "ray.data.Dataset", new: NewColumns) -> "ray.data.Dataset":
    def orcalike_predict(block: Any) -> pa.Table:
        is_arrow = isinstance(block, pa.Table)
        table = block if is_arrow else _as_ray_would(block)
        if not table.num_columns:
            return table
        inputs = block if is_arrow else as_arrow(block.rename(columns=str)[list(new.inputs)])
        return new.added_to(table, new.compute(inputs))

    if new.together is not None:
        dataset = _with_whole_keys(dataset, new.together)
    return dataset.map_batches(orcalike_predict, batch_format=None, batch_size=None)


def _with_whole_keys(dataset: "ray.data.Dataset", keys: tuple[str, ...]) -> "ray.data.Dataset":
    """It computes the Dataset, since a lazy one has no numbers that would keep its rows' order."""
    with explaining_task_failures("bringing the rows of each group or series together"):
        blocks = [block for block in blocks_of(dataset) if block.rows]
        if not blocks:
            return dataset
        firsts = itertools.accumulate((block.rows for block in blocks), initial=0)
        blocks = sorting.as_blocks(
            sorting.computed(tasks.submit, _numbered, block.ref, first)
            for block, first in zip(blocks, firsts, strict=False)
        )
        key = keys[0] if keys else _ONE_KEY
        blocks = list(sorted_blocks(blocks, [key]))
        blocks = sorting.with_whole_keys(blocks, key, tasks.submit)
    whole = dataset_of_blocks([block.ref for block in blocks])
    return whole.map_batches(_unnumbered, batch_format="pyarrow", batch_size=None)


def _numbered(block: Any, first_row: int) -> pa.Table:
    table = block if isinstance(block, pa.Table) else _as_ray_would(block)
    return sorting.numbered(table.append_column(_ONE_KEY, pa.repeat(False, len(table))), first_row)


def _unnumbered(table: pa.Table) -> pa.Table:
    return table.drop_columns([_ONE_KEY, sorting.ROW_NUMBER])


def _as_ray_would(frame: Any) -> pa.Table:
    """The user's columns keep the types that Ray gives them, where it can."""
    from ray.data.block import BlockAccessor

    columns = {}
    for name in frame.columns:
        try:
            columns[str(name)] = BlockAccessor.for_block(frame[[name]]).to_arrow().column(0)
        except Exception:
            columns[str(name)] = as_arrow(frame[[name]]).column(0)
            if columns[str(name)].type == pa.null():
                raise
    return pa.table(columns)


def in_object_store(value: T) -> Callable[[], T]:
    if not ray.is_initialized():
        init()  # or Ray would start by itself, with none of our settings
    return functools.partial(fetch, tasks.put(value), "the model")
