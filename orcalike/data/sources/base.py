"""What an input must offer to be trained on as a table."""

import abc
import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import ray

from orcalike.cluster.context import Context
from orcalike.cluster.ray_session import ANYWHERE
from orcalike.data.sources.ray_data import (
    ReadFunction,
    dataset_from_readers,
    in_order,
    object_store_bytes,
)
from orcalike.data.sources.spark_cache import CacheEntry
from orcalike.errors import ArgumentError
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.timeouts import FETCH_TIMEOUT_S

T = TypeVar("T")

_SMALL_BYTES, _EXACTLY_SMALL_BYTES = 2**20, 2**30
_TASK_BYTES = 16 * 2**20
_MAX_TASK_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Block:
    """Consecutive rows, as a table in Ray's object store."""

    ref: "ray.ObjectRef"
    rows: int
    size: int


@dataclass(frozen=True)
class NewColumns:
    """Columns to add to a table: `compute` gives one array for each of `fields`, from `inputs`."""

    inputs: tuple[str, ...]
    fields: tuple[pa.Field, ...]
    compute: Callable[[pa.Table], list[pa.Array]]
    # The same values for consecutive tables, as the model's own arrangement of NumPy arrays.
    as_arrays: Callable[[Iterable[pa.Table]], Any]


@dataclass(frozen=True)
class OwnColumns:
    """For input that says by its form what is a feature, a label and a weight."""

    features: Any
    labels: Any = None
    weight: str | None = None


@dataclass(frozen=True, kw_only=True)
class LazyBlocks:
    """A table in blocks that any process can read again, so that none has to be stored."""

    read: Callable[[int], pa.Table]
    count: int
    size: int  # of all blocks; this and `largest` are estimates, in bytes
    largest: int


class TableSource(abc.ABC):
    """Rows with named columns, in a fixed order."""

    own_columns: OwnColumns | None = None
    has_rows_now = True  # and not later, as a stream has
    time_zone: str | None = None  # in which its engine shows timestamps
    transform: Any = None  # which turns its blocks into the columns of its schema

    @property
    def names(self) -> list[str]:
        """Of the columns that the user's data has."""
        return self.schema.names

    def check_has_rows_now(self, argument: str) -> None:
        if not self.has_rows_now:
            raise ArgumentError(
                f"`{argument}` is a streaming DataFrame, which only `predict` takes, and only for "
                "a model whose inputs are known. Use `spark.read`, or call the estimator inside "
                "`foreachBatch`."
            )

    def readers(self, columns: Sequence[str]) -> list[ReadFunction] | None:
        """Functions with which any process can read the table's parts, if it has such."""
        return None

    def first(self, rows: int) -> "TableSource":
        """A source that starts with the same so many rows, and is as short as is easy."""
        return self

    def lazy_blocks(self, columns: Sequence[str]) -> LazyBlocks | None:
        return None

    def share(self, value: T) -> Callable[[], T]:
        """Returns a small handle, with which whatever computes `with_columns` gets the value."""
        return lambda: value

    def cache_entry(self) -> CacheEntry | None:
        """Where the user has cached these rows, which cannot change while that entry exists."""
        return None

    @property
    @abc.abstractmethod
    def schema(self) -> pa.Schema: ...

    @abc.abstractmethod
    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        """A few rows on the driver, from which a model without an `Input` gets its shapes."""

    @abc.abstractmethod
    def blocks(
        self, columns: Sequence[str], context: Context
    ) -> contextlib.AbstractContextManager[Iterator[Block]]:
        """All rows in order. Blocks can be fetched while the context lasts."""

    @abc.abstractmethod
    def with_columns(self, new: NewColumns) -> Any:
        """The user's data, in its own kind and untouched, with the new columns beside it."""


class ProvidesSource(abc.ABC):
    """The base class of our own datasets, which this package cannot import."""

    @abc.abstractmethod
    def as_source(self) -> TableSource: ...


def blocks_of(dataset: "ray.data.Dataset") -> Iterator[Block]:
    for bundle in in_order(dataset).iter_internal_ref_bundles():
        for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            yield Block(ref, metadata.num_rows, metadata.size_bytes)


def blocks_from(readers: list[tuple[ReadFunction, int]], *, exact: bool = False) -> Iterator[Block]:
    """A small table is read by plain tasks, which saves the seconds of starting Ray Data.

    It may be far larger if the sizes are `exact`, and each task's output is therefore bounded.
    """
    sizes = [size for _, size in readers]
    limit = min(_EXACTLY_SMALL_BYTES, object_store_bytes() // 8) if exact else _SMALL_BYTES
    if sum(sizes) > limit or max(sizes, default=0) > _MAX_TASK_BYTES:
        yield from blocks_of(dataset_from_readers(readers))
        return
    groups = grouped_by_size(readers, _TASK_BYTES, lambda reader: reader[1])
    task = _read_all.options(name="orcalike.read")
    pending = collections.deque(task.remote([read for read, _ in group]) for group in groups)
    try:
        while pending:
            table, measures = pending.popleft()
            yield Block(table, *ray.get(measures, timeout=FETCH_TIMEOUT_S))
    finally:
        for table, _ in pending:
            ray.cancel(table)


@ray.remote(num_returns=2, **ANYWHERE)
def _read_all(readers: list[ReadFunction]) -> tuple[pa.Table, tuple[int, int]]:
    tables = [table for read in readers for table in read()]
    whole = pa.concat_tables(tables) if tables else pa.table({})
    return whole, (whole.num_rows, whole.nbytes)
