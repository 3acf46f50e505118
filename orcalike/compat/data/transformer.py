"""`bigdl.orca.data.transformer`: indexing and scaling the columns of pandas XShards."""

import abc
import collections
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from orcalike.compat.context import OrcaContext
from orcalike.compat.data.bridge import matrix
from orcalike.compat.data.shard import SharedValue, SparkXShards
from orcalike.compat.data.utils import spark_df_to_pd_sparkxshards
from orcalike.errors import ArgumentError, DataError
from orcalike.model.preprocessing.statistics import Moments

# Programs get all of these through `import *`.
__all__ = [
    "MinMaxScaler",
    "OrcaContext",
    "SparkXShards",
    "StandardScaler",
    "StringIndex",
    "StringIndexer",
    "np",
    "spark_df_to_pd_sparkxshards",
]

Names = str | Sequence[str]


class StringIndex:
    """The id of each value of a column. `df` has that column, and `id`."""

    def __init__(self, df: Any, col_name: str) -> None:
        self.col_name = col_name
        self._ids = dict(df if isinstance(df, Mapping) else df.select(col_name, "id").collect())

    @classmethod
    def from_dict(cls, indices: Mapping[Any, int], col_name: str) -> Self:
        return cls(indices, col_name)

    @property
    def df(self) -> Any:
        session = OrcaContext.get_spark_session()
        return session.createDataFrame(list(self._ids.items()), [self.col_name, "id"])

    def to_dict(self) -> dict[Any, int]:
        return dict(self._ids)

    def broadcast(self) -> None:
        """Does nothing, since `transform` always broadcasts."""


class StringIndexer:
    """Replaces each column by ids from 1, the most frequent value first, and moves it last.

    Nulls and unseen values become null. `indices` holds a `StringIndex` for each column.
    """

    def __init__(self, inputCol: Names) -> None:
        self.indices: list[StringIndex] | None = None
        self.setInputCol(inputCol)

    def setInputCol(self, inputCol: Names) -> None:
        self.inputCol = inputCol

    def fit_transform(self, shard: SparkXShards) -> SparkXShards:
        names = shard.check_columns(self.inputCol, "inputCol")
        counts = shard.rdd.flatMap(
            lambda frame: (((n, v), c) for n in names for v, c in _counts(frame[n]).items())
        )
        by_column = collections.defaultdict(list)
        for (name, value), count in shard._run(counts.reduceByKey(operator.add).collect):
            by_column[name].append((-count, type(value).__name__, value))
        self.indices = [
            StringIndex({one[2]: n for n, one in enumerate(sorted(by_column[name]), 1)}, name)
            for name in names
        ]
        return self.transform(shard)

    def transform(self, shard: SparkXShards) -> SparkXShards:
        if self.indices is None:
            raise _not_fitted(self)
        ids = SharedValue({index.col_name: index.to_dict() for index in self.indices})
        shard.check_columns([index.col_name for index in self.indices], "inputCol")
        return shard.transform_shard(_with_ids, ids)


class _Scaler(abc.ABC):
    """Appends one column of float32 arrays, with a value for each input."""

    def __init__(self, inputCol: Names | None, outputCol: str | None) -> None:
        self._line: tuple[np.ndarray, np.ndarray, Any] | None = None
        self.setInputOutputCol(inputCol, outputCol)

    def setInputOutputCol(self, inputCol: Names | None, outputCol: str | None) -> None:
        self.inputCol, self.outputCol = inputCol, outputCol

    def fit_transform(self, shard: SparkXShards) -> SparkXShards:
        names = self._inputs(shard)
        summaries = shard._run(shard.rdd.filter(len).map(lambda f: _summary(f, names)).collect)
        if not summaries:
            raise DataError("The XShards have no rows.")
        moments, lows, highs = zip(*summaries, strict=True)
        total = Moments()
        for one in moments:
            total.merge(one)
        self._line = self._fit(total, np.min(lows, axis=0), np.max(highs, axis=0))
        return self.transform(shard)

    def transform(self, shard: SparkXShards) -> SparkXShards:
        if self._line is None:
            raise _not_fitted(self)
        return shard.transform_shard(_with_scaled, self._inputs(shard), self.outputCol, self._line)

    def _inputs(self, shard: SparkXShards) -> list[str]:
        if self.inputCol is None or self.outputCol is None:
            raise ArgumentError("Give `inputCol` and `outputCol`, or call `setInputOutputCol`.")
        return shard.check_columns(self.inputCol, "inputCol")

    @abc.abstractmethod
    def _fit(self, moments: Moments, low: np.ndarray, high: np.ndarray) -> Any:
        """What to subtract, then to multiply by, and then to add."""


class MinMaxScaler(_Scaler):
    """A constant column maps to the middle."""

    def __init__(
        self,
        min: float = 0.0,
        max: float = 1.0,
        inputCol: Names | None = None,
        outputCol: str | None = None,
    ) -> None:
        super().__init__(inputCol, outputCol)
        self.min, self.max = min, max

    def _fit(self, moments: Moments, low: np.ndarray, high: np.ndarray) -> Any:
        start = np.where(high > low, self.min, (self.min + self.max) / 2)
        return low, (self.max - self.min) * _reciprocal(high - low), start


class StandardScaler(_Scaler):
    """Divides by the sample's standard deviation, and centres only `withMean`."""

    def __init__(
        self,
        withMean: bool = False,
        withStd: bool = True,
        inputCol: Names | None = None,
        outputCol: str | None = None,
    ) -> None:
        super().__init__(inputCol, outputCol)
        self.withMean, self.withStd = withMean, withStd

    def _fit(self, moments: Moments, low: np.ndarray, high: np.ndarray) -> Any:
        deviation = np.sqrt(moments.squares / max(moments.count - 1, 1)) * (high > low)
        return moments.mean * self.withMean, _reciprocal(deviation) if self.withStd else 1.0, 0.0


def _counts(column: pd.Series) -> dict[Any, int]:
    counts = column.value_counts()
    return dict(zip(counts.index[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True))


def _with_ids(frame: pd.DataFrame, ids: SharedValue) -> pd.DataFrame:
    for name, mapping in ids.value.items():
        frame[name] = frame.pop(name).astype(object).map(mapping)
    return frame


def _numbers(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    for name in names:
        if frame[name].isna().any():
            raise DataError(f"Column {name!r} has a null. Fill or drop it before scaling.")
    return matrix(frame, names).astype(np.float64)


def _summary(frame: pd.DataFrame, names: list[str]) -> tuple[Moments, np.ndarray, np.ndarray]:
    values, moments = _numbers(frame, names), Moments()
    moments.add(values, (0,))
    return moments, values.min(axis=0), values.max(axis=0)


def _with_scaled(frame: pd.DataFrame, names: list[str], output: str, line: Any) -> pd.DataFrame:
    scaled = (_numbers(frame, names) - line[0]) * line[1] + line[2] if len(frame) else np.zeros(0)
    return frame.assign(**{output: list(scaled.astype(np.float32))})


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.divide(1.0, values, out=np.zeros_like(values), where=values > 0)


def _not_fitted(transformer: object) -> ArgumentError:
    return ArgumentError(f"This {type(transformer).__name__} is empty. Call `fit_transform` first.")
