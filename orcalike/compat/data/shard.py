"""XShards: an RDD of Python objects, usually one a partition."""

import builtins
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from orcalike.cluster.failures import explaining_spark_failures
from orcalike.cluster.spark.jobs import run_in_context
from orcalike.compat.context import OrcaContext, OrcaRayContext
from orcalike.compat.data import rows
from orcalike.compat.data.frame_methods import FrameMethods
from orcalike.errors import ArgumentError, DataError
from orcalike.utils.checks import check_int, check_optional_int


class SharedValue:
    """A value that every executor gets once."""

    def __init__(self, data: Any) -> None:
        self._broadcast = OrcaContext.get_spark_context().broadcast(data)

    @property
    def value(self) -> Any:
        return self._broadcast.value

    def unpersist(self) -> None:
        self._broadcast.unpersist()


class XShards:
    """Orca's two ways to create shards."""

    @staticmethod
    def partition(data: Any, num_shards: int | None = None) -> "SparkXShards":
        """Splits an array, or a tuple, list or dict of arrays, along its rows."""
        if not (total := rows.count(data)):
            raise DataError("`data` must be NumPy arrays, all with the same number of rows.")
        cluster = OrcaRayContext.get()
        default = min(cluster.num_ray_nodes * cluster.ray_node_cpu_cores, total)
        count = check_optional_int("num_shards", num_shards) or default
        if count > total:
            raise DataError(f"{total} rows cannot make {count} shards. Lower `num_shards`.")
        bounds = np.cumsum([0, *map(len, np.array_split(range(total), count))])
        shards = [rows.cut(data, bounds[n], bounds[n + 1]) for n in range(count)]
        return SparkXShards(OrcaContext.get_spark_context().parallelize(shards, count))

    @staticmethod
    def load_pickle(path: str, minPartitions: int | None = None) -> "SparkXShards":
        """Reads what `save_pickle` wrote. A pickle can run code, so read only your own."""
        with explaining_spark_failures("path"):
            return SparkXShards(OrcaContext.get_spark_context().pickleFile(path, minPartitions))


class SparkXShards(XShards, FrameMethods):
    """Unless `transient`, it is cached and computed at once, so that errors surface here."""

    def __init__(self, rdd: Any, transient: bool = False, class_name: Any = None) -> None:
        self.rdd = rdd
        self._is_lazy, self._user_cached = transient, False
        if not transient:
            self.rdd.cache()
            if OrcaContext._eager_mode:
                self.compute()

    @classmethod
    def lazy(cls, rdd: Any, class_name: Any = None) -> Self:
        return cls(rdd, transient=True)

    def transform_shard(self, func: Callable[..., Any], *args: Any) -> Self:
        return self._succeeded_by(self.rdd.map(lambda shard: func(shard, *args)))

    def collect(self) -> list[Any]:
        """The shards, not their rows."""
        return self._run(self.rdd.collect)

    def first(self) -> Any:
        if not (shards := self.take(1)):
            raise DataError("These XShards are empty.")
        return shards[0]

    def take(self, n: int) -> list[Any]:
        return self._run(rows.first_few, self.rdd, n)

    def num_partitions(self) -> int:
        return self.rdd.getNumPartitions()

    def repartition(self, num_partitions: int) -> Self:
        """Spreads the rows evenly, in their order. Shards that have no rows move whole."""
        partitions = check_int("num_partitions", num_partitions)
        counts = self._run(self.rdd.map(rows.count).collect)
        if None in counts:
            return self._succeeded_by(self.rdd.repartition(partitions))
        return self._succeeded_by(rows.evenly(self.rdd, counts, partitions))

    def split(self) -> list[Self]:
        """Shards that are tuples or lists of k parts give k XShards."""
        sizes = self.rdd.map(lambda shard: len(shard) if isinstance(shard, list | tuple) else 1)
        if len(seen := set(self._run(sizes.collect))) > 1:
            raise DataError(f"The shards have {sorted(seen)} parts, and must have one number.")
        if max(seen, default=1) == 1:
            return [self]
        parts = [self._like(self.rdd.map(operator.itemgetter(n))) for n in range(max(seen))]
        self._release()
        return parts

    def zip(self, other: "SparkXShards") -> Self:
        """Pairs of shards."""
        if not isinstance(other, SparkXShards) or self._shape() != other._shape():
            raise ArgumentError("`other` must be XShards with as many shards in each partition.")
        pairs = self.rdd.glom().zip(other.rdd.glom())
        zipped = self._succeeded_by(pairs.flatMap(lambda both: builtins.zip(*both, strict=True)))
        other._release()
        return zipped

    def stack_feature_labels(self) -> Self:
        """Shards that are `(feature, label)` become one float32 `{"x", "y"}` a partition."""

        def stack(pairs: Iterator[Any]) -> Iterator[dict[str, np.ndarray]]:
            if parts := list(builtins.zip(*pairs, strict=True)):
                yield {"x": np.array(parts[0], "float32"), "y": np.array(parts[1], "float32")}

        return self._like(self.rdd.mapPartitions(stack))

    def cache(self) -> Self:
        self._user_cached = True
        self.rdd.cache()
        return self

    def uncache(self) -> Self:
        self._user_cached = False
        self._release()
        return self

    def is_cached(self) -> bool:
        return self.rdd.is_cached

    def compute(self) -> Self:
        self._run(self.rdd.count)
        return self

    def to_lazy(self) -> Self:
        """From now on, what is made from these is neither cached nor computed at once."""
        self._is_lazy = True
        return self

    def save_pickle(self, path: str, batchSize: int = 10) -> Self:
        self._run(self.rdd.saveAsPickleFile, path, batchSize)
        return self

    def __len__(self) -> int:
        """As in Orca, the sum of the shards' lengths, which for a dict is its number of keys."""
        return self._run(self.rdd.map(lambda x: len(x) if hasattr(x, "__len__") else 1).sum)

    def __getitem__(self, key: Any) -> Self:
        return self.lazy(self.rdd.map(operator.itemgetter(key)))

    __iter__ = None  # or Python would index it for ever

    def _like(self, rdd: Any) -> Self:
        return type(self)(rdd, transient=self._is_lazy)

    def _succeeded_by(self, rdd: Any) -> Self:
        successor = self._like(rdd)
        if not self._is_lazy:
            self._release()
        return successor

    def _release(self) -> None:
        if self.rdd.is_cached and not self._user_cached:
            self.rdd.unpersist()

    def _shape(self) -> list[int]:
        return self._run(self.rdd.mapPartitions(lambda shards: [sum(1 for _ in shards)]).collect)

    def _run(self, action: Callable[..., Any], *arguments: Any) -> Any:
        return run_in_context(self.rdd.context, "XShards", lambda: action(*arguments))
