"""A lazy table in files or in a database."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from orcalike.data.sources.base import ProvidesSource, TableSource
from orcalike.data.sources.parquet import inspect_parquet
from orcalike.datasets import selection
from orcalike.datasets.formats.columnar import scan_columnar
from orcalike.datasets.formats.csv_dialect import CsvOptions
from orcalike.datasets.formats.delimited import scan_delimited
from orcalike.datasets.formats.json_files import scan_json
from orcalike.datasets.formats.orc import inspect_orc
from orcalike.datasets.formats.sql import SqlQuery
from orcalike.datasets.formats.text import check_encoding, is_smaller_than
from orcalike.datasets.lazy_table import LazyTable, LazyTableSource, parse_column_types
from orcalike.datasets.lineage import describe_origin, marked, origins_of
from orcalike.datasets.reference import Reference
from orcalike.datasets.to_spark import lazy_table_to_spark
from orcalike.errors import ArgumentError, needing_extra
from orcalike.io.listing import Paths
from orcalike.io.locations import Location, absolute
from orcalike.model.building.seeding import new_seed
from orcalike.utils import markup
from orcalike.utils.checks import check_int, check_optional_int, counted

if TYPE_CHECKING:
    import pandas as pd
    import ray
    from pyiceberg.table import Table
    from pyspark.sql import DataFrame

ColumnTypes = Mapping[str, Any]

_PREVIEW_BYTES, _PREVIEW_ROWS = 16 * 2**20, 5


class TabularDataset(ProvidesSource):
    """A reference to a table, never a copy of it. Every method returns a new dataset.

    Creating one lists its files. The first use reads text files and queries through once, to
    learn each column's type from all of its values.

    Example:
        >>> table = TabularDataset.from_delimited_files("data/*.csv").drop_columns("id")
        >>> train, test = table.random_split(0.8, seed=0)
        >>> est.fit(train, validation_data=test, feature_cols=["a", "b"], label_cols="y")
    """

    def __init__(
        self, scan: Callable[[], LazyTable], description: str, reference: Reference | None = None
    ) -> None:
        self._scan, self._description, self.reference = scan, description, reference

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
        """Refers to CSV, TSV or similar files. Options that you leave out are detected per file.

        Args:
            paths: Files, directories or globs, as local paths or URIs. Files may be compressed.
            separator: Any text, such as `"::"`. `" "` stands for a run of spaces, and `r"\\s+"` for
                one of spaces and tabs. By default a tab, semicolon, comma or bar is recognised.
            header: Whether the first row names the columns. Without a header they are called
                `column_1`, `column_2` and so on.
            skip_rows: The number of lines above the table.
            skip_lines: Lines to leave out of each file, counting from 1. The last line with text is
                -1.
            encoding: The text encoding. UTF-8, UTF-16 and mostly Windows-1252 need none.
            decimal: The decimal mark, `"."` or `","`.
            quote: The quote character, or `None` if quotes are ordinary text.
            multiline: `True` accepts every line break inside quotes, and `False` accepts none. By
                default one is refused if it looks as though a stray quote had joined two rows.
            null_values: More spellings of a missing value, such as `"?"`.
            bad_rows: What to do with a row that has too few or too many fields: `"error"`,
                `"skip"`, or `"pad"` to fill a short row with nulls.
            column_types: A dict from column names to Arrow types or their names, such as `{"zip":
                "string"}`.

        Returns:
            The dataset.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: A path matches no file.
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
        suffixes = (".csv", ".tsv", ".tab", ".psv")
        reference = Reference.to_files("delimited", paths, suffixes, dict(vars(options)))
        lazy_table = functools.partial(scan_delimited, reference.files, options)
        return cls(lazy_table, counted(len(reference.files), "delimited file"), reference)

    @classmethod
    def from_json_files(
        cls,
        paths: Paths,
        *,
        records: str | None = None,
        encoding: str | None = None,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """Refers to JSON Lines, arrays of objects, or files of one object. Each object is a row.

        Args:
            paths: Files, directories or globs, as local paths or URIs. Files may be compressed.
            records: The key under which an object holds the rows, as in `{"data": [...]}`.
            encoding: The text encoding. UTF-8, UTF-16 and mostly Windows-1252 need none.
            column_types: A dict from column names to Arrow types or their names, such as `{"zip":
                "string"}`.

        Returns:
            The dataset.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: A path matches no file.
        """
        options: dict[str, Any] = {
            "records": records,
            "encoding": check_encoding(encoding),
            "column_types": parse_column_types(column_types),
        }
        reference = Reference.to_files("json", paths, (".json", ".jsonl", ".ndjson"), options)
        lazy_table = functools.partial(scan_json, reference.files, **options)
        return cls(lazy_table, counted(len(reference.files), "JSON file"), reference)

    @classmethod
    def from_parquet_files(cls, paths: Paths, *, column_types: ColumnTypes | None = None) -> Self:
        """Refers to Parquet files. Subdirectories that are named `key=value` become columns.

        Args:
            paths: Files, directories or globs, as local paths or URIs.
            column_types: A dict from column names to Arrow types or their names, such as `{"zip":
                "string"}`.

        Returns:
            The dataset.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: A path matches no file.
        """
        types = parse_column_types(column_types)
        options = {"column_types": types}
        reference = Reference.to_files("parquet", paths, (".parquet", ".parq", ".pq"), options)
        lazy_table = functools.partial(scan_columnar, reference.files, types, inspect_parquet)
        return cls(lazy_table, counted(len(reference.files), "Parquet file"), reference)

    @classmethod
    def from_orc_files(cls, paths: Paths, *, column_types: ColumnTypes | None = None) -> Self:
        """Refers to ORC files. Subdirectories that are named `key=value` become columns.

        Args:
            paths: Files, directories or globs, as local paths or URIs.
            column_types: A dict from column names to Arrow types or their names.

        Returns:
            The dataset.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: A path matches no file.
        """
        types = parse_column_types(column_types)
        reference = Reference.to_files("orc", paths, (".orc",), {"column_types": types})
        lazy_table = functools.partial(scan_columnar, reference.files, types, inspect_orc)
        return cls(lazy_table, counted(len(reference.files), "ORC file"), reference)

    @classmethod
    def from_libsvm_files(
        cls, paths: Paths, *, num_features: int | None = None, zero_based: bool = False
    ) -> Self:
        """Refers to files in LIBSVM's format. It needs the `libsvm` extra.

        Args:
            paths: Files, directories or globs, as local paths or URIs. Files may be compressed.
            num_features: The size of the vectors. By default it is just large enough for these
                files, so pass it if training and test files are read separately.
            zero_based: Whether the first feature has the index 0, and not 1.

        Returns:
            A dataset with the columns `label`, `features` and, if the files have it, `qid`.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: A path matches no file.
        """
        with needing_extra("`from_libsvm_files`", "scikit-learn", "libsvm"):
            from orcalike.datasets.formats.libsvm import scan_libsvm

        options: dict[str, Any] = {
            "num_features": check_optional_int("num_features", num_features),
            "zero_based": bool(zero_based),
        }
        reference = Reference.to_files("libsvm", paths, (".libsvm", ".svm"), options)
        lazy_table = functools.partial(scan_libsvm, reference.files, **options)
        return cls(lazy_table, counted(len(reference.files), "LIBSVM file"), reference)

    @classmethod
    def from_delta(cls, path: Location, version: int | None = None) -> Self:
        """Refers to one version of a Delta table. It needs the `delta` extra.

        Args:
            path: The table's directory, as a local path or a URI.
            version: The version to read. The default is the latest at the time of this call, and
                later commits do not change the dataset.

        Returns:
            The dataset.

        Raises:
            ArgumentError: The table has no such version.
            StorageError: There is no Delta table at `path`.
            DataError: The table uses a feature that orcalike cannot read.
        """
        with needing_extra("`from_delta`", "deltalake", "delta"):
            from orcalike.datasets.formats.delta import DeltaVersion

        table = DeltaVersion(absolute(path), check_optional_int("version", version, minimum=0))
        reference = Reference.to_table("delta", table, {"version": table.version})
        return cls(table.lazy_table, f"version {table.version} of a Delta table", reference)

    @classmethod
    def from_iceberg(cls, table: "Table | Location", snapshot_id: int | None = None) -> Self:
        """Refers to one snapshot of an Iceberg table. It needs the `iceberg` extra.

        Args:
            table: A table from `pyiceberg`'s `catalog.load_table(name)`, the path or URI of a
                `.metadata.json` file, or the directory of a table that has no catalog.
            snapshot_id: The snapshot to read. The default is the current one, and later commits do
                not change the dataset. An earlier snapshot has the columns of its own time.

        Returns:
            The dataset.

        Raises:
            ArgumentError: The table has no such snapshot, or its directory is given though it has
                a catalog.
            StorageError: There is no Iceberg table there.
            DataError: The table uses a feature that `pyiceberg` cannot read.
        """
        with needing_extra("`from_iceberg`", "pyiceberg", "iceberg"):
            from orcalike.datasets.formats.iceberg import IcebergSnapshot

        snapshot_id = check_optional_int("snapshot_id", snapshot_id, minimum=-(2**63))
        found = IcebergSnapshot(table, snapshot_id)
        reference = Reference.to_table("iceberg", found, {"snapshot_id": found.version})
        return cls(found.lazy_table, f"snapshot {found.version} of an Iceberg table", reference)

    @classmethod
    def from_sql_query(
        cls,
        query: str,
        connect: Callable[[], Any],
        *,
        parameters: Sequence[Any] | Mapping[str, Any] | None = None,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """Refers to the result of a query, which runs again at each use.

        Args:
            query: A SELECT statement, with the database driver's placeholders for `parameters`.
                Give it an `ORDER BY`, so that the rows keep their order.
            connect: A function that returns a DB-API connection, such as `lambda:
                sqlite3.connect(path)`, or a connection, session or engine of SQLAlchemy.
            parameters: Values that the database driver binds. They are never pasted into the query.
            column_types: A dict from column names to Arrow types or their names, such as `{"zip":
                "string"}`.

        Returns:
            The dataset.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            ShippingError: `connect` holds something that cannot be serialized.
        """
        sql = SqlQuery.of(query, connect, parameters, parse_column_types(column_types))
        options = {"query": query, "parameters": parameters, "column_types": sql.column_types}
        return cls(sql.lazy_table, "a SQL query", Reference(kind="sql", options=options))

    @property
    def schema(self) -> pa.Schema:
        """The columns and their Arrow types."""
        return self._lazy_table.schema

    def keep_columns(self, columns: str | Sequence[str]) -> "TabularDataset":
        """Selects columns. A name that does not exist is an error when the dataset is read.

        Args:
            columns: A name or a list of names.

        Returns:
            A dataset with only these columns, in this order.
        """
        names = _names(columns)
        return self._then(["keep_columns", names], functools.partial(selection.keep, names))

    def drop_columns(self, columns: str | Sequence[str]) -> "TabularDataset":
        """Leaves columns out. A name that does not exist is an error when the dataset is read.

        Args:
            columns: A name or a list of names.

        Returns:
            A dataset with all other columns.
        """
        names = _names(columns)
        return self._then(["drop_columns", names], functools.partial(selection.drop, names))

    def take(self, count: int) -> "TabularDataset":
        """Selects rows from the start.

        Args:
            count: The number of rows.

        Returns:
            A dataset with the first `count` rows.

        Raises:
            ArgumentError: `count` is negative or not an integer.
        """
        count = check_int("count", count, minimum=0)
        return self._then(["take", count], lambda lazy_table: lazy_table.first(count))

    def random_split(
        self, percentage: float, seed: int | None = None
    ) -> tuple["TabularDataset", "TabularDataset"]:
        """Divides the rows at random between two datasets.

        Args:
            percentage: The probability, between 0 and 1, that a row goes to the first dataset.
            seed: Makes the split repeatable.

        Returns:
            Two datasets that together hold every row once.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
        """
        if not isinstance(percentage, float) or not 0 < percentage < 1:
            raise ArgumentError(
                f"`percentage` must lie between 0 and 1, such as 0.8; got {percentage!r}."
            )
        seed = new_seed() if seed is None else check_int("seed", seed, minimum=0)
        # With the chain of steps in it, a second split with the same seed is independent.
        steps = self.reference.steps if self.reference else ()
        key = (seed, sum(name == "random_split" for name, *_ in steps))

        def half(side: int) -> "TabularDataset":
            split = functools.partial(selection.split, percentage, key, side == 0)
            return self._then(["random_split", percentage, seed, side], split)

        return half(0), half(1)

    def to_arrow(self) -> pa.Table:
        """Reads all rows into this process's memory.

        Returns:
            An Arrow table.

        Raises:
            DataError: A file or the query cannot be read as a table.
        """
        return self._lazy_table.to_arrow()

    def to_pandas(self) -> "pd.DataFrame":
        """Reads all rows into this process's memory.

        Returns:
            A pandas DataFrame. An integer column with missing values stays exact, as `Int64`.

        Raises:
            DataError: A file or the query cannot be read as a table.
        """
        import pandas as pd

        table = self.to_arrow()
        frame = table.to_pandas()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_signed_integer(column.type) and column.null_count:
                frame[name] = column.to_pandas(types_mapper=lambda _: pd.Int64Dtype())
        return marked(frame, origins_of(self))

    def to_ray(self) -> "ray.data.Dataset":
        """Converts the dataset for Ray Data, calling `orcalike.init()` if necessary.

        Returns:
            A lazy Ray Dataset that keeps the order of the rows.

        Raises:
            DataError: A file or the query cannot be read as a table.
        """
        return self._lazy_table.to_ray()

    def to_spark(self) -> "DataFrame":
        """Converts the dataset for Spark, whose executors then read the files.

        Returns:
            A lazy DataFrame of `orcalike.init().spark`.

        Raises:
            DataError: A file or the query cannot be read as a table.
            ClusterError: Spark did not start.
        """
        return marked(lazy_table_to_spark(self._lazy_table), origins_of(self))

    def as_source(self) -> TableSource:
        return LazyTableSource(self._lazy_table)

    def __repr__(self) -> str:
        return f"<TabularDataset: {self._description}>"

    def _repr_html_(self) -> str:
        facts = {"Source": self._description, **describe_origin(self)}
        if "_lazy_table" not in vars(self) and not self._is_small():
            return markup.card("TabularDataset", {**facts, "Columns": "read at first use"})
        header = [f"{field.name} ({field.type})" for field in self.schema]
        rows = zip(*self.take(_PREVIEW_ROWS).to_arrow().to_pydict().values(), strict=True)
        return markup.card("TabularDataset", facts) + markup.table(header, rows)

    def _is_small(self) -> bool:
        if self.reference is None or self.reference.kind == "sql":
            return False
        is_small = sum(self.reference.sizes) < _PREVIEW_BYTES
        return is_small and is_smaller_than(_PREVIEW_BYTES, self.reference.files)

    @functools.cached_property
    def _lazy_table(self) -> LazyTable:
        return self._scan()

    def _then(self, step: list[Any], change: Callable[[LazyTable], LazyTable]) -> "TabularDataset":
        reference = self.reference and self.reference.then(step)
        description = f"{self._description}, {step[0]}"
        return TabularDataset(lambda: change(self._lazy_table), description, reference)


def _names(columns: str | Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
