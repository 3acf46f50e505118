"""What an input must offer to be trained on as a table."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray

from orcalike.cluster.ray_data import in_order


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
class Pieces:
    """A table in pieces that any process can read again, so that none has to be stored."""

    read: Callable[[int], pa.Table]
    count: int
    size: int  # of all pieces; this and `largest` are estimates, in bytes
    largest: int


class TableSource(abc.ABC):
    """Rows with named columns, in a fixed order."""

    own_columns: OwnColumns | None = None

    def pieces(self, columns: Sequence[str]) -> Pieces | None:
        return None

    @property
    @abc.abstractmethod
    def schema(self) -> pa.Schema: ...

    @abc.abstractmethod
    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        """A few rows on the driver, from which a model without an `Input` gets its shapes."""

    @abc.abstractmethod
    def blocks(self, columns: Sequence[str]) -> contextlib.AbstractContextManager[Iterator[Block]]:
        """All rows in order. Blocks can be fetched while the context lasts."""

    @abc.abstractmethod
    def with_columns(self, new: NewColumns) -> Any:
        """The user's data, in its own kind and untouched, with the new columns beside it."""


class ProvidesSource(abc.ABC):
    """The base of our own datasets, which `feed` cannot import."""

    @abc.abstractmethod
    def as_source(self) -> TableSource: ...


def blocks_of(dataset: "ray.data.Dataset") -> Iterator[Block]:
    for bundle in in_order(dataset).iter_internal_ref_bundles():
        for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            yield Block(ref, metadata.num_rows, metadata.size_bytes)


def as_arrow(block: Any) -> pa.Table:
    """Ray Data's blocks are Arrow tables or pandas frames."""
    if isinstance(block, pa.Table):
        return block
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(block).to_arrow()
