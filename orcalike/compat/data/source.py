"""XShards as a table that the estimator can read."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from orcalike.compat.data import bridge, rows
from orcalike.compat.data.shard import SparkXShards
from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.binding import no_rows
from orcalike.data.sources.arrays import ArraySource
from orcalike.data.sources.base import NewColumns, T, TableSource
from orcalike.data.sources.in_memory import InMemorySource, PandasSource
from orcalike.data.sources.spark.frame import SparkSource
from orcalike.errors import DataError
from orcalike.patches.spark import broadcast
from orcalike.utils.checks import type_name

_SAMPLE_ROWS = 100


class ShardSource(TableSource):
    """`attach(shard, outputs)` makes the shards of a prediction.

    Attributes:
        sample: The first rows of the first shard that has any.
    """

    def __init__(
        self, shards: SparkXShards, argument: str, attach: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self._argument, self._attach, self._run = argument, attach, shards._run
        self._rdd = shards.rdd.filter(lambda shard: rows.count(shard) != 0)
        samples = self._run(rows.first_few, self._rdd.map(_first_rows), 1)
        if not samples:
            raise no_rows(argument)
        self.sample = samples[0]
        self._sample = _in_memory(self.sample, argument)
        self.own_columns = self._sample.own_columns

    @property
    def schema(self) -> pa.Schema:
        return self._sample.schema

    @property
    def names(self) -> list[str]:
        return []  # none is in the way of a prediction, which replaces an earlier one

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        return self._sample.head(columns, rows)

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        """The tables cross Spark as bytes, so that no tensor becomes a row of its."""
        argument = self._argument
        tables = self._rdd.map(lambda shard: _in_memory(shard, argument).table(columns))
        pieces = SparkSource(bridge.as_pieces(tables), argument)
        with pieces.partitions(["piece"], store) as readers:
            yield store.read([(functools.partial(_unpacked, one), size) for one, size in readers])

    def handle_of(self, value: T) -> Callable[[], T]:
        return broadcast(self._rdd.context, value)

    def with_columns(self, new: NewColumns) -> SparkXShards:
        attach, argument = self._attach, self._argument
        assert attach is not None

        def predict(shard: Any) -> Any:
            return attach(shard, new.as_arrays([_in_memory(shard, argument).table(new.inputs)]))

        return SparkXShards(self._rdd.map(predict))


def _inputs_and_labels(shard: Any) -> tuple[Any, ...]:
    """Of a shard of arrays. A dict without `x` is all input, as a custom `train_step` takes it."""
    if isinstance(shard, Mapping) and "x" in shard:
        return (shard["x"], shard["y"]) if "y" in shard else (shard["x"],)
    return shard if isinstance(shard, tuple) else (shard,)


def _first_rows(shard: Any) -> Any:
    return shard if rows.count(shard) is None else rows.cut(shard, 0, _SAMPLE_ROWS)


def _in_memory(shard: Any, argument: str) -> InMemorySource:
    if isinstance(shard, pd.DataFrame):
        return PandasSource(shard)
    if not isinstance(shard, Mapping | tuple | list) and not hasattr(shard, "shape"):
        raise DataError(
            f"A shard of `{argument}` is a {type_name(shard)}. Shards must be pandas frames, or "
            "dicts {'x': ..., 'y': ...} of NumPy arrays; make them with `transform_shard`."
        )
    return ArraySource(_inputs_and_labels(shard), argument)


def _unpacked(read: Callable[[], Any]) -> Iterator[pa.Table]:
    return (table for pieces in read() for table in bridge.tables_in(pieces))
