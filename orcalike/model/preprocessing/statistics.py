"""Summaries of a stream of values that stay small, and that can be merged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_VALUES_AT_ONCE = 2**18
_VALUES_A_TERM = 4  # that take the memory of one counted term


@dataclass
class Moments:
    """The count, mean and variance of the values so far."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0  # of the distances from the mean

    def add(self, values: np.ndarray, axes: tuple[int, ...]) -> None:
        count = math.prod(values.shape[axis] for axis in axes)
        if count:
            wide = values.astype(np.float64)
            self.merge(Moments(count, wide.mean(axes), wide.var(axes) * count))

    def merge(self, other: "Moments") -> None:
        if other.count:
            count = self.count + other.count
            gap = other.mean - self.mean
            self.squares = self.squares + other.squares + gap**2 * self.count * other.count / count
            self.mean = self.mean + gap * other.count / count
            self.count = count


class Quantiles:
    """A small summary of values, from which their quantiles can be read.

    Summaries merge in pairs of equal age, so the error grows with the logarithm of the rows.
    """

    def __init__(self, points: int) -> None:
        self._points = points
        self._levels: list[np.ndarray | None] = []  # each holds values and their weights

    @property
    def count(self) -> float:
        return sum(level[1].sum() for level in self._levels if level is not None)

    def add(self, values: np.ndarray) -> None:
        if values.size:
            self._carry(np.stack([np.sort(values, axis=None), np.ones(values.size)]), 0)

    def merge(self, other: "Quantiles") -> None:
        for number, level in enumerate(other._levels):
            if level is not None:
                self._carry(level, number)

    def boundaries(self, bins: int) -> list[float]:
        whole = _sorted([level for level in self._levels if level is not None])
        return _at(whole, np.arange(1, bins) / bins).astype(np.float32).tolist()

    def _carry(self, summary: np.ndarray, level: int) -> None:
        if summary.shape[1] > self._points:
            middles = _at(summary, (np.arange(self._points) + 0.5) / self._points)
            summary = np.stack([middles, np.full(self._points, summary[1].sum() / self._points)])
        self._levels += [None] * (level + 1 - len(self._levels))
        earlier = self._levels[level]
        self._levels[level] = summary if earlier is None else None
        if earlier is not None:
            self._carry(_sorted([earlier, summary]), level + 1)


def _sorted(summaries: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(summaries, axis=1)
    return joined[:, np.argsort(joined[0], kind="stable")]


def _at(summary: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    ends = np.cumsum(summary[1])
    return summary[0][np.searchsorted(ends, fractions * ends[-1]).clip(max=len(ends) - 1)]


class TermCounts:
    """How often each term occurs, and in how many rows, as a table: term, count, rows."""

    def __init__(self) -> None:
        self._values: list[pa.Array] = []
        self._tables: list[pa.Table] = []

    @property
    def size(self) -> int:
        """The memory that it holds, in counted terms."""
        return sum(map(len, self._values)) // _VALUES_A_TERM + sum(map(len, self._tables))

    def add(self, terms: pa.Array, row_of_each: np.ndarray | None = None) -> None:
        """Rows are counted only with `row_of_each`."""
        if row_of_each is None:
            self._values.append(terms)
            if sum(map(len, self._values)) >= _VALUES_AT_ONCE:
                self._count_values()
            return
        pairs = pa.table({"term": terms, "row": row_of_each})
        counted = pairs.group_by("term").aggregate([("row", "count"), ("row", "count_distinct")])
        names = {"term": "term", "count": "row_count", "rows": "row_count_distinct"}
        self.add_table(pa.table({ours: counted[arrows] for ours, arrows in names.items()}))

    def add_table(self, table: pa.Table) -> None:
        self._tables.append(table)
        if sum(map(len, self._tables)) > max(2 * len(self._tables[0]), _VALUES_AT_ONCE):
            self._tables = [_summed(self._tables)]

    def take(self) -> pa.Table | None:
        """All so far, which it then forgets."""
        self._count_values()
        tables = self._tables
        self._tables = []
        return _summed(tables) if tables else None

    def _count_values(self) -> None:
        values = self._values
        if values:
            self._values = []
            terms, counts = pc.value_counts(pa.chunked_array(values)).flatten()
            self.add_table(pa.table({"term": terms, "count": counts, "rows": counts}))


def most_frequent(tables: Iterable[pa.Table], limit: int | None) -> pa.Table:
    """Of tables that share no term. As in Keras, the greater of two equally frequent terms wins."""
    table = pa.concat_tables(tables)
    if limit is not None and 0 < limit < len(table):  # only those that can make it are sorted
        counts = table["count"].to_numpy()
        table = table.filter(counts >= np.partition(counts, -limit)[-limit])
    ordered = table.sort_by([("count", "descending"), ("term", "descending")])
    return ordered if limit is None else ordered.take(np.arange(min(limit, len(ordered))))


def _summed(tables: list[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    table = pa.concat_tables(tables)
    codes = table["term"].combine_chunks().dictionary_encode()  # far quicker than `group_by`
    places = codes.indices.to_numpy()
    counts, rows = (np.bincount(places, table[name]).astype(np.int64) for name in ("count", "rows"))
    return pa.table({"term": codes.dictionary, "count": counts, "rows": rows})
