"""What an input must offer to be trained on as a table."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from orcalike.data.blocks import Block, BlockStore, ReadFunction
from orcalike.data.columns.series import Windowing
from orcalike.errors import ArgumentError
from orcalike.patches.spark import CacheEntry

T = TypeVar("T")

FILE = "__orcalike_file"
UNREADABLE = "__orcalike_unreadable"  # why a row has no values, or null


@dataclass(frozen=True)
class NewColumns:
    """Columns to add to a table: `compute` gives one array for each of `fields`, from `inputs`."""

    inputs: tuple[str, ...]
    fields: tuple[pa.Field, ...]
    compute: Callable[[pa.Table], list[pa.Array]]
    # The same values for consecutive tables, as the model's own arrangement of NumPy arrays.
    as_arrays: Callable[[Iterable[pa.Table]], Any]
    # With these, it needs all rows that agree in them in one table, and in their order.
    together: tuple[str, ...] | None = None
    chooses_rows: bool = False  # whether a last array says which rows the result is to have

    @property
    def all_fields(self) -> list[pa.Field]:
        return [*self.fields, *[pa.field("is_chosen", pa.bool_())] * self.chooses_rows]

    def added_to(self, table: pa.Table, arrays: Sequence[Any]) -> pa.Table:
        for field, column in zip(self.fields, arrays, strict=False):
            table = table.append_column(field, column)
        return table.filter(arrays[-1]) if self.chooses_rows else table


@dataclass(frozen=True)
class OwnColumns:
    """For input that says by its form what is a feature, a label and a weight."""

    features: Any
    labels: Any = None
    weight: str | None = None


@dataclass(frozen=True, kw_only=True)
class LazyBlocks:
    """A table in blocks of a few rows, which any process can read again, so none must be stored."""

    reads: Sequence[Callable[[], pa.Table]]
    size: int  # of all blocks, as an estimate in bytes


class TableSource(abc.ABC):
    """Rows with named columns, in a fixed order."""

    own_columns: OwnColumns | None = None
    has_rows_now = True  # and not later, as a stream has
    time_zone: str | None = None  # in which its engine shows timestamps
    transform: Any = None  # which turns its blocks into the columns of its schema
    windowing: Windowing | None = None  # if its examples are windows over its rows
    proportions: Any = None  # in which it draws from its `parts`, if it is a mixture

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

    def parts(self) -> list["TableSource"]:
        return [self]

    def readers(self, columns: Sequence[str]) -> list[ReadFunction] | None:
        """Functions with which any process can read the table's parts, if it has such."""
        return None

    def first(self, rows: int) -> "TableSource":
        """A source that starts with the same so many rows, and is as short as is easy."""
        return self

    def lazy_blocks(self, columns: Sequence[str]) -> LazyBlocks | None:
        return None

    def with_origins(self) -> "TableSource":
        """The same rows with what else tells the user where each is from, such as its `FILE`."""
        return self

    def marking_unreadable(self) -> "TableSource":
        """Where a file cannot be decoded, its blocks have a row that is marked `UNREADABLE`."""
        return self

    def handle_of(self, value: T) -> Callable[[], T]:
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
        self, columns: Sequence[str], store: BlockStore
    ) -> contextlib.AbstractContextManager[Iterator[Block]]:
        """All rows in order. Blocks can be fetched while the context lasts."""

    @abc.abstractmethod
    def with_columns(self, new: NewColumns) -> Any:
        """The user's data, in its own kind and untouched, with the new columns beside it."""


class ProvidesSource(abc.ABC):
    """The base class of our own datasets, which this package cannot import."""

    @abc.abstractmethod
    def as_source(self) -> TableSource: ...
