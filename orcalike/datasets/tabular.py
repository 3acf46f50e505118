"""A lazy table in files or in a database."""

import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import ray

from orcalike.checks import check_int, check_optional_int, counted
from orcalike.datasets.formats.csv_dialect import CsvOptions
from orcalike.datasets.formats.delimited import delimited_layout
from orcalike.datasets.formats.json_files import json_layout
from orcalike.datasets.formats.parquet_files import parquet_layout
from orcalike.datasets.formats.sql import SqlQuery
from orcalike.datasets.formats.text import check_encoding
from orcalike.datasets.layout import Layout, LayoutSource, Part, parse_column_types
from orcalike.datasets.to_spark import layout_to_spark
from orcalike.errors import ArgumentError
from orcalike.feed.binding import check_exists
from orcalike.feed.source import ProvidesSource, TableSource
from orcalike.files import Paths, find_files

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame

ColumnTypes = Mapping[str, Any]


class TabularDataset(ProvidesSource):
    """A reference to a table, never a copy of it. Every method returns a new dataset.

    Creating one lists its files. The first use reads text files and queries through once, to
    learn each column's type from all of its values.

    Example:
        >>> table = TabularDataset.from_delimited_files("data/*.csv").drop_columns("id")
        >>> train, test = table.random_split(0.8, seed=0)
        >>> est.fit(train, validation_data=test, feature_cols=["a", "b"], label_cols="y")
    """

    def __init__(self, find_layout: Callable[[], Layout], description: str) -> None:
        self._find_layout, self._description = find_layout, description

    @classmethod
    def from_delimited_files(
        cls,
        paths: Paths,
        *,
        separator: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        skip_lines: Sequence[int] = (),
        encoding: str | None = None,
        decimal: str | None = None,
        quote: str | None = "auto",
        multiline: bool | None = None,
        null_values: Sequence[str] = (),
        bad_rows: str = "error",
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """CSV, TSV and the like. What is left at its default is worked out for each file.

        Args:
            paths: Files, folders or globs, local or URIs. Files may be compressed.
            separator: One character. By default a tab, semicolon, comma or bar.
            header: Whether the first row names the columns. Without one they are `column_1`, ...
            skip_rows: The number of lines above the table.
            skip_lines: Lines to leave out of each file, counted from 1; -1 is the last with text.
            encoding: By default UTF-8, UTF-16 or Windows-1252.
            decimal: `"."` or `","`.
            quote: The quote character, or `None` where quotes are ordinary text.
            multiline: `True` accepts every quoted line break, and `False` none. By default one
                is refused where it looks as if a stray quote had joined two rows.
            null_values: More spellings of a missing value, such as `"?"`.
            bad_rows: For a row with too few or too many fields: `"error"`, `"skip"`, or `"pad"`
                to fill a short one with nulls.
            column_types: Arrow types or their names, by column, such as `{"zip": "string"}`.
        """
        options = CsvOptions(
            separator=separator,
            header=header,
            skip_rows=check_optional_int("skip_rows", skip_rows, minimum=0),
            skip_lines=skip_lines,
            encoding=check_encoding(encoding),
            decimal=decimal,
            quote=quote,
            multiline=multiline,
            null_values=(null_values,) if isinstance(null_values, str) else tuple(null_values),
            bad_rows=bad_rows,
            column_types=parse_column_types(column_types),
        )
        files = find_files(paths, (".csv", ".tsv", ".tab", ".psv"))
        layout = functools.partial(delimited_layout, files, options)
        return cls(layout, counted(len(files), "delimited file"))

    @classmethod
    def from_json_files(
        cls,
        paths: Paths,
        *,
        records: str | None = None,
        encoding: str | None = None,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """JSON Lines, arrays of objects, or one object a file. Each object is a row.

        Args:
            paths: Files, folders or globs, local or URIs. Files may be compressed.
            records: The key under which an object holds the rows, as in `{"data": [...]}`.
            encoding: By default UTF-8, UTF-16 or Windows-1252.
            column_types: Arrow types or their names, by column.
        """
        files = find_files(paths, (".json", ".jsonl", ".ndjson"))
        layout = functools.partial(
            json_layout, files, records, check_encoding(encoding), parse_column_types(column_types)
        )
        return cls(layout, counted(len(files), "JSON file"))

    @classmethod
    def from_parquet_files(cls, paths: Paths, *, column_types: ColumnTypes | None = None) -> Self:
        """Parquet files. Folders named `key=value` below a given one become columns."""
        files = find_files(paths, (".parquet", ".parq", ".pq"))
        layout = functools.partial(parquet_layout, files, parse_column_types(column_types))
        return cls(layout, counted(len(files), "Parquet file"))

    @classmethod
    def from_sql_query(
        cls,
        query: str,
        connect: Callable[[], Any],
        *,
        parameters: Sequence[Any] | Mapping[str, Any] | None = None,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """The result of a query, which runs again at each use. Give it an `ORDER BY`.

        Args:
            query: With the driver's placeholders for `parameters`.
            connect: Returns a DB-API connection, such as `lambda: sqlite3.connect(path)`.
            parameters: Bound by the database driver, never pasted into the query.
            column_types: Arrow types or their names, by column.
        """
        sql = SqlQuery.of(query, connect, parameters, parse_column_types(column_types))
        return cls(sql.layout, "a SQL query")

    @property
    def schema(self) -> pa.Schema:
        return self._layout.schema

    def keep_columns(self, columns: str | Sequence[str]) -> "TabularDataset":
        """Only these columns, in this order."""
        return self._then("keep_columns", functools.partial(_keep, _names(columns)))

    def drop_columns(self, columns: str | Sequence[str]) -> "TabularDataset":
        return self._then("drop_columns", functools.partial(_drop, _names(columns)))

    def take(self, count: int) -> "TabularDataset":
        """The first `count` rows."""
        count = check_int("count", count, minimum=0)
        return self._then("take", lambda layout: layout.first(count))

    def random_split(
        self, percentage: float, seed: int | None = None
    ) -> tuple["TabularDataset", "TabularDataset"]:
        """Two datasets that hold every row once; each row is in the first with this chance."""
        if not isinstance(percentage, float) or not 0 < percentage < 1:
            raise ArgumentError(
                f"`percentage` must lie between 0 and 1, such as 0.8; got {percentage!r}."
            )
        seed = random.randrange(2**31) if seed is None else check_int("seed", seed, minimum=0)
        # With the chain of steps in it, a second split with the same seed is independent.
        key = (seed, self._description.count("random_split"))
        first, second = (
            self._then("random_split", functools.partial(_split, percentage, key, side))
            for side in (True, False)
        )
        return first, second

    def to_arrow(self) -> pa.Table:
        """All rows, in this process's memory."""
        return self._layout.to_arrow()

    def to_pandas(self) -> "pd.DataFrame":
        """All rows, in this process's memory. Integers with gaps stay exact, as `Int64`."""
        import pandas as pd

        table = self.to_arrow()
        frame = table.to_pandas()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_signed_integer(column.type) and column.null_count:
                frame[name] = column.to_pandas(types_mapper=lambda _: pd.Int64Dtype())
        return frame

    def to_ray(self) -> "ray.data.Dataset":
        """A lazy Ray Dataset that keeps the order of rows."""
        return self._layout.to_ray()

    def to_spark(self) -> "DataFrame":
        """A lazy DataFrame of `orcalike.init().spark`, whose executors read the files."""
        return layout_to_spark(self._layout)

    def as_source(self) -> TableSource:
        return LayoutSource(self._layout)

    def __repr__(self) -> str:
        return f"<TabularDataset: {self._description}>"

    @functools.cached_property
    def _layout(self) -> Layout:
        return self._find_layout()

    def _then(self, name: str, change: Callable[[Layout], Layout]) -> "TabularDataset":
        return TabularDataset(lambda: change(self._layout), f"{self._description}, {name}")


def _names(columns: str | Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))


def _keep(names: list[str], layout: Layout) -> Layout:
    for name in names:
        check_exists(layout.schema.names, name, "columns")
    if not names:
        raise ArgumentError("That leaves the dataset with no column.")
    return layout.select(names)


def _drop(names: list[str], layout: Layout) -> Layout:
    for name in names:
        check_exists(layout.schema.names, name, "columns")
    return _keep([name for name in layout.schema.names if name not in names], layout)


def _split(chance: float, key: tuple[int, ...], first: bool, layout: Layout) -> Layout:
    parts = [
        Part(functools.partial(_sample, part, chance, (*key, number), first), part.size)
        for number, part in enumerate(layout.parts)
    ]
    return Layout(layout.schema, tuple(parts))


def _sample(
    part: Part, chance: float, seed: tuple[int, ...], first: bool, schema: pa.Schema
) -> Iterator[pa.Table]:
    generator = np.random.default_rng(seed)
    for table in part.read(schema):
        yield table.filter((generator.random(table.num_rows) < chance) == first)
