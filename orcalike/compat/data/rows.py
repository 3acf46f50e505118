"""The rows of a shard: a pandas object, an array, a list, or a dict or tuple of such."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd


def count(shard: Any) -> int | None:
    """`None` for a shard that has no rows to speak of."""
    if isinstance(shard, pd.DataFrame | pd.Series) or getattr(shard, "ndim", 0) > 0:
        return len(shard)
    if _is_nest(shard):
        counts = {count(part) for part in (shard.values() if isinstance(shard, dict) else shard)}
        return counts.pop() if len(counts) == 1 else None
    return len(shard) if isinstance(shard, list) else None


def cut(shard: Any, start: int, stop: int) -> Any:
    return _by_part(lambda part: (part.iloc if hasattr(part, "iloc") else part)[start:stop], shard)


def joined(shards: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        if isinstance(parts[0], list):
            return [row for part in parts for row in part]
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        return pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)

    return _by_part(join, *shards)


def first_few(rdd: Any, count: int) -> list[Any]:
    """Like `take`, which leaves a partition half read and so costs Spark its Python worker."""
    found: list[Any] = []
    left, at_once = list(range(rdd.getNumPartitions())), 1
    while left and len(found) < count:
        found += rdd.context.runJob(rdd, lambda items: _drained(items, count), left[:at_once])
        left, at_once = left[at_once:], 4 * at_once
    return found[:count]


def _drained(items: Iterator[Any], count: int) -> list[Any]:
    return [item for number, item in enumerate(items) if number < count]


def shuffled(pieces: Any, partitions: int) -> Any:
    """Turns an RDD of `((partition, position), piece)` into one with a shard a partition."""

    def assemble(arrived: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
        if in_order := [piece for _, piece in sorted(arrived, key=lambda pair: pair[0])]:
            yield joined(in_order)

    return pieces.partitionBy(partitions, lambda key: key[0]).mapPartitions(assemble)


def evenly(rdd: Any, counts: list[int], partitions: int) -> Any:
    """The same rows in the same order, in shards whose sizes differ by one at most."""
    starts = np.cumsum([0, *counts]).tolist()
    bounds = [starts[-1] * number // partitions for number in range(partitions + 1)]

    def pieces(numbered: tuple[Any, int]) -> Iterator[tuple[tuple[int, int], Any]]:
        shard, number = numbered
        first, last = starts[number], starts[number + 1]
        for target in range(partitions):
            start, stop = max(bounds[target], first), min(bounds[target + 1], last)
            if start < stop:
                yield (target, number), cut(shard, start - first, stop - first)

    return shuffled(rdd.zipWithIndex().flatMap(pieces), partitions)


def _is_nest(shard: Any) -> bool:
    if isinstance(shard, list):  # or a list of rows
        return bool(shard) and all(getattr(part, "ndim", 0) for part in shard)
    return isinstance(shard, dict | tuple)


def _by_part(function: Callable[..., Any], shard: Any, *others: Any) -> Any:
    if not _is_nest(shard):
        return function(shard, *others)
    if isinstance(shard, Mapping):
        return {key: _by_part(function, shard[key], *(x[key] for x in others)) for key in shard}
    return type(shard)(_by_part(function, *parts) for parts in zip(shard, *others, strict=True))
