"""The methods of XShards whose shards are pandas frames."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import pandas as pd

from orcalike.cluster.failures import explaining_spark_failures
from orcalike.cluster.spark.sessions import quoted
from orcalike.compat.data import bridge, rows
from orcalike.data.columns.names import check_exists
from orcalike.errors import ArgumentError, DataError
from orcalike.utils.checks import check_optional_int

Names = str | Sequence[str]


def _left_to_spark(name: str, instead: str) -> Callable[..., Any]:
    def method(self: object, *arguments: Any, **options: Any) -> Any:
        raise ArgumentError(
            f"orcalike's XShards have no `{name}`. Use `to_spark_df().{instead}`, and "
            "`spark_df_to_pd_sparkxshards` for the way back."
        )

    return method


class FrameMethods(abc.ABC):
    """The part of `SparkXShards` that needs the shards to be pandas frames."""

    rdd: Any

    max_values = _left_to_spark("max_values", "agg({column: 'max'})")
    deduplicates = _left_to_spark("deduplicates", "distinct()")
    group_by = _left_to_spark("group_by", "groupBy(...).agg(...)")
    concat_to_pdf = _left_to_spark("concat_to_pdf", "toPandas()")
    sample_to_pdf = _left_to_spark("sample_to_pdf", "sample(...).toPandas()")
    describe = _left_to_spark("describe", "summary()")
    drop_missing_value = _left_to_spark("drop_missing_value", "drop(...)` or `.dropna()")

    def get_schema(self) -> dict[str, Any] | None:
        """Of the first shard; `None` unless that is a frame."""
        sample = self._sample()
        if not isinstance(sample, pd.DataFrame):
            return None
        return {"columns": list(map(str, sample.columns)), "dtypes": sample.dtypes}

    def head(self, n: int = 5) -> pd.DataFrame:
        """From the first shard only."""
        self.check_columns([], "head")
        return self._run(rows.first_few, self.rdd.map(lambda frame: frame.head(n)), 1)[0]

    def select(self, cols: Names) -> Self:
        names = self.check_columns(cols, "cols")
        return self._like(self.rdd.map(lambda frame: frame[names]))

    def partition_by(self, cols: Names, num_partitions: int | None = None) -> Self:
        """Rows with equal values in these columns share a shard."""
        names = self.check_columns(cols, "cols")
        count = check_optional_int("num_partitions", num_partitions) or self.rdd.getNumPartitions()

        def pieces(numbered: tuple[pd.DataFrame, int]) -> Iterator[Any]:
            frame, number = numbered
            # One shard may hold 1 where another, which has nulls, holds 1.0.
            keys = frame[names].apply(
                lambda x: x.astype(float) + 0.0 if x.dtype.kind in "iuf" else x
            )
            homes = pd.util.hash_pandas_object(keys, index=False).to_numpy() % count
            return (((int(home), number), part) for home, part in frame.groupby(homes))

        return self._succeeded_by(rows.shuffled(self.rdd.zipWithIndex().flatMap(pieces), count))

    def unique(self) -> Any:
        """Of shards that are Series, as in `shards["column"].unique()`."""
        if not isinstance(self._sample(), pd.Series):
            raise DataError("`unique` is for one column of pandas frames: `shards[name].unique()`.")
        return rows.joined(self._run(self.rdd.map(pd.Series.drop_duplicates).collect)).unique()

    def sort_values(self, col_names: Names | None = None, ascending: Any = True) -> Self:
        """Over all shards; by default on every column."""
        df = self.to_spark_df()
        names = df.columns if col_names is None else self.check_columns(col_names, "col_names")
        return self._like(bridge.spark_to_frames(df.sort(*map(quoted, names), ascending=ascending)))

    def merge(self, right: "FrameMethods", how: str = "inner", on: Names | None = None) -> Self:
        """Spark's join, with its order of columns; by default on the columns that both have."""
        ours, theirs = self.to_spark_df(), right.to_spark_df()
        shared = [name for name in ours.columns if name in theirs.columns]
        keys = shared if on is None else right.check_columns(self.check_columns(on, "on"), "on")
        if not keys and how != "cross":
            raise ArgumentError(
                "The two have no column in common. For all pairs, pass how='cross'."
            )
        with explaining_spark_failures("XShards"):
            joined = ours.crossJoin(theirs) if how == "cross" else ours.join(theirs, keys, how)
        return self._like(bridge.spark_to_frames(joined))

    def sample(
        self, frac: float, replace: bool = False, weights: Any = None, random_state: Any = None
    ) -> Self:
        """pandas's `sample`, in each shard."""
        self.check_columns([], "sample")
        options = {"replace": replace, "weights": weights, "random_state": random_state}
        return self._like(self.rdd.map(lambda frame: frame.sample(frac=frac, **options)))

    def get_null_sum(self) -> pd.DataFrame:
        """A row for each column: `col` and `total`."""
        self.check_columns([], "get_null_sum")
        counts = self._run(self.rdd.map(lambda frame: frame.isna().sum()).collect)
        totals = pd.concat(counts).groupby(level=0, sort=False).sum()
        return pd.DataFrame({"col": totals.index, "total": totals.to_numpy()})

    def assembleFeatureLabelCols(self, featureCols: Names, labelCols: Names) -> Self:
        """Shards `{"x": (rows, features), "y": (rows, labels)}`."""
        x = self.check_columns(featureCols, "featureCols")
        y = self.check_columns(labelCols, "labelCols")
        frames, matrix = self.rdd.filter(len), bridge.matrix
        return self._like(frames.map(lambda frame: {"x": matrix(frame, x), "y": matrix(frame, y)}))

    def to_spark_df(self) -> Any:
        """A lazy DataFrame, without the index. NaN becomes null."""
        self.check_columns([], "to_spark_df")
        return self._run(bridge.frames_to_spark, self.rdd)

    def check_columns(self, columns: Names, argument: str) -> list[str]:
        """Returns them as a list, once sure that the shards are frames which have them."""
        if not isinstance(sample := self._sample(), pd.DataFrame):
            raise DataError(f"`{argument}` needs XShards of pandas frames, and these hold none.")
        names: Any = list(columns) if isinstance(columns, list | tuple | pd.Index) else [columns]
        for name in names:
            if name not in sample.columns:
                check_exists(list(map(str, sample.columns)), name, argument)
        return names

    def _sample(self) -> Any:
        """The first shard without its rows, if it is pandas's."""
        if "_first" not in vars(self):
            empty = self.rdd.map(lambda x: x.iloc[:0] if hasattr(x, "iloc") else None)
            self._first = (self._run(rows.first_few, empty, 1) or [None])[0]
        return self._first

    @abc.abstractmethod
    def _like(self, rdd: Any) -> Self: ...

    @abc.abstractmethod
    def _succeeded_by(self, rdd: Any) -> Self: ...

    @abc.abstractmethod
    def _run(self, action: Callable[..., Any], *arguments: Any) -> Any: ...
