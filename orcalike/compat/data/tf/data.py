"""`bigdl.orca.data.tf.data`: XShards of arrays, with functions to map over their elements."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from orcalike.compat.data import rows
from orcalike.compat.data.shard import SparkXShards
from orcalike.errors import ArgumentError
from orcalike.utils.checks import type_name
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves, map_leaves


class Dataset:
    """XShards of arrays, and the functions to map over their elements."""

    def __init__(self, xshards: SparkXShards, maps: tuple[Callable[..., Any], ...] = ()) -> None:
        self._xshards, self._maps = xshards, maps

    @classmethod
    def from_tensor_slices(cls, xshards: SparkXShards) -> Self:
        if not isinstance(xshards, SparkXShards):
            raise ArgumentError(f"`xshards` must be XShards, got a {type_name(xshards)}.")
        return cls(xshards)

    @classmethod
    def from_feature_table(cls, tbl: Any) -> Self:
        raise ArgumentError("orcalike has no Friesian tables. Pass `tbl.df` to the estimator.")

    def map(self, map_func: Callable[..., Any]) -> Self:
        """`map_func` runs on each element, in `tf.data`, once for each call of an estimator."""
        return type(self)(self._xshards, (*self._maps, map_func))

    def get_xshards(self) -> SparkXShards:
        """Lazy XShards of the mapped elements."""
        if not (maps := self._maps):
            return self._xshards
        filled = self._xshards.rdd.filter(rows.count)
        return SparkXShards.lazy(filled.map(lambda shard: _mapped(shard, maps)))


def _mapped(shard: Any, maps: tuple[Callable[..., Any], ...]) -> Any:
    dataset = tf.data.Dataset.from_tensor_slices(_with_tuples(shard))
    for function in maps:
        dataset = dataset.map(function)
    batch = dataset.batch(len(leaves(shard)[0])).get_single_element()
    return map_leaves(lambda tensor: np.asarray(tensor.numpy()), batch)


def _with_tuples(nest: Any) -> Any:
    """`tf.data` would stack a list into one tensor."""
    if isinstance(nest, dict):
        return {key: _with_tuples(part) for key, part in nest.items()}
    return tuple(map(_with_tuples, nest)) if isinstance(nest, list | tuple) else nest
