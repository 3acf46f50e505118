"""`bigdl.orca.data.pandas`: files as XShards of pandas frames.

Text is read by orcalike's own readers, unless an option needs Spark's.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from orcalike.cluster.failures import explaining_spark_failures
from orcalike.cluster.spark.sessions import quoted
from orcalike.compat.context import OrcaContext
from orcalike.compat.data import bridge, rows
from orcalike.compat.data.shard import SparkXShards
from orcalike.compat.data.utils import finished_shards
from orcalike.data.columns.names import check_all_exist
from orcalike.data.sources.spark.files import spark_path
from orcalike.datasets import TabularDataset
from orcalike.datasets.formats.csv_dialect import WHITESPACE
from orcalike.datasets.lazy_table import LazyTable
from orcalike.errors import ArgumentError, StorageError
from orcalike.io.files import File
from orcalike.io.listing import Paths, absolute_paths, find_files, list_files
from orcalike.io.transaction_logs import HasTransactionLog
from orcalike.utils.checks import listing

# Orca's and Spark's names, and ours.
_OWN_OPTIONS = {
    "sep": "separator",
    "delimiter": "separator",
    "quotechar": "quote",
    "quote": "quote",
    "nullValue": "null_values",
    "na_values": "null_values",
    "multiLine": "multiline",
    **{name: name for name in ("encoding", "decimal", "skip_rows", "skip_lines", "bad_rows")},
    **{name: name for name in ("separator", "null_values", "multiline", "records")},
}
_SPARK_NAMES = {"quotechar": "quote", "escapechar": "escape"}
_TEXT = (str, object, "str", "object", "string")
_ONLY = {"parse_dates": False, "mangle_dupe_cols": True, "inferSchema": True}


def read_csv(file_path: Paths, **kwargs: Any) -> SparkXShards:
    """Takes `header`, `names`, `usecols`, `dtype`, `index_col`, `squeeze` and reader options."""
    if OrcaContext.pandas_read_backend == "pandas":
        return _by_pandas(pd.read_csv, file_path, kwargs)
    header = kwargs.pop("header", "infer")
    if header not in ("infer", 0, None) or header is False:
        raise ArgumentError(f"`header` must be 'infer', 0 or None, got {header!r}.")
    kwargs["header"] = header == 0 or (header == "infer" and kwargs.get("names") is None)
    return _read("csv", file_path, **kwargs)


def read_json(file_path: Paths, **kwargs: Any) -> SparkXShards:
    """Like `read_csv`, for JSON Lines. As in Spark, the columns are sorted by name."""
    if OrcaContext.pandas_read_backend == "pandas":
        return _by_pandas(pd.read_json, file_path, kwargs)
    options = {name: value for name, value in kwargs.items() if name not in ("lines", "orient")}
    return _read("json", file_path, **options)


def read_parquet(
    file_path: Paths, columns: list[str] | None = None, schema: Any = None, **options: Any
) -> SparkXShards:
    """As in Orca, every integer is an int64."""
    df = _by_spark("parquet", file_path, schema, options)
    check_all_exist(df.columns, columns or (), "columns")
    df = df.select(*map(quoted, columns or df.columns))

    def widen(frame: pd.DataFrame) -> pd.DataFrame:
        return frame.astype(dict.fromkeys(frame.select_dtypes(np.integer), "int64"))

    return SparkXShards(bridge.spark_to_frames(df).map(widen))


def _read(
    kind: str,
    paths: Paths,
    names: Any = None,
    usecols: Any = None,
    dtype: Any = None,
    index_col: Any = None,
    squeeze: bool = False,
    **options: Any,
) -> SparkXShards:
    for name, only in _ONLY.items():
        if options.pop(name, only) != only:
            raise ArgumentError(f"`{name}` can only be {only}. Use `transform_shard` for the rest.")
    schema, names = (names, None) if isinstance(names, str) else (None, names)
    # Spark reads `\\t` in a separator as a tab.
    has_escape = "\\" in (separator := options.get("sep", ",")) and separator != WHITESPACE
    is_ours = set(options) <= {"header", *_OWN_OPTIONS} and not has_escape
    if is_ours and schema is None:
        in_file, read = _our_reader(kind, paths, options)
    else:
        df = _by_spark(kind, paths, schema, options)
        in_file, read = df.columns, functools.partial(_spark_reader, kind, paths, options, df)
    numbered = options.get("header") is False and schema is None
    shown = [str(n) for n in range(len(in_file))] if numbered else in_file
    chosen = _chosen(shown, names, usecols)
    kinds = dtype if isinstance(dtype, Mapping) else dict.fromkeys(chosen, dtype)
    named = [key for key in kinds if not isinstance(key, int)]
    check_all_exist([*chosen.values(), *shown], named, "dtype")
    # Read as text from the start, so that 1.10 stays 1.10.
    as_text = [in_file[n] for n, name in chosen.items() if _is_text(kinds.get(name, kinds.get(n)))]
    frames, labels = read([in_file[n] for n in chosen], as_text), list(chosen.values())
    frames = frames.map(lambda frame: frame.set_axis(labels, axis=1))
    return finished_shards(frames, squeeze, index_col, dtype, chosen)


def _chosen(columns: list[str], names: Any, usecols: Any) -> dict[int, str]:
    """The name of each position that is kept."""
    if names is not None and len(set(names := list(names))) < len(names):
        raise ArgumentError(f"`names` must be distinct, got {listing(names)}.")
    renames_all = names is not None and len(names) == len(columns)
    columns = names if renames_all else columns
    if usecols is None or callable(usecols):
        kept = [n for n, name in enumerate(columns) if usecols is None or usecols(name)]
    elif all(isinstance(n, int | np.integer) and 0 <= n < len(columns) for n in usecols):
        kept = sorted(set(map(int, usecols)))
    else:
        check_all_exist(columns, wanted := dict.fromkeys(usecols), "usecols")
        kept = [n for n, name in enumerate(columns) if name in wanted]
    if names is None or renames_all:
        return {n: columns[n] for n in kept}
    if len(names) != len(kept):
        raise ArgumentError(f"`names` has {len(names)} names, for {len(kept)} columns.")
    return dict(zip(kept, names, strict=True))


def _is_text(kind: Any) -> bool:
    return any(kind is one or (isinstance(kind, str) and kind == one) for one in _TEXT)


def _our_reader(
    kind: str, paths: Paths, options: Mapping[str, Any]
) -> tuple[list[str], Callable[[list[str], list[str]], Any]]:
    make: Any = TabularDataset.from_json_files
    if kind == "csv":
        make = functools.partial(TabularDataset.from_delimited_files, header=options["header"])
    given = {_OWN_OPTIONS[name]: value for name, value in options.items() if name != "header"}
    if kind == "json":
        given.pop("multiline", None)  # it reads both forms
    table = make(paths, **given)

    def read(columns: list[str], as_text: list[str]) -> Any:
        retyped = dict.fromkeys(as_text, "string")
        lazy_table = (make(paths, **given, column_types=retyped) if retyped else table)._lazy_table
        schema = lazy_table.select(columns).schema
        parts = [LazyTable(schema, (task,)) for task in lazy_table.tasks]
        numbers = OrcaContext.get_spark_context().parallelize(range(len(parts)), len(parts))
        return numbers.map(lambda number: bridge.to_frame(parts[number].to_arrow()))

    return (sorted if kind == "json" else list)(table.schema.names), read


def _spark_reader(
    kind: str, paths: Paths, options: Any, df: Any, columns: list[str], as_text: list[str]
) -> Any:
    from pyspark.sql.types import StringType, StructField, StructType

    fields = [StructField(f.name, StringType()) if f.name in as_text else f for f in df.schema]
    df = _by_spark(kind, paths, StructType(fields), options)
    return bridge.spark_to_frames(df).map(lambda frame: frame[columns])


def _by_spark(kind: str, paths: Paths, schema: Any, options: Mapping[str, Any]) -> Any:
    # Spark's own defaults turn a bad row into nulls, and misread the "" of a quoted field.
    strict = {"mode": "FAILFAST", "inferSchema": True, "escape": '"'} if kind != "parquet" else {}
    given = {_SPARK_NAMES.get(name, name): value for name, value in options.items()}
    reader, locations = OrcaContext.get_spark_session().read, absolute_paths(paths)
    for location in locations:
        _refuse_tables_with_logs(location)
    with explaining_spark_failures("file_path"):
        return reader.load(list(map(spark_path, locations)), kind, schema, **strict | given)


def _refuse_tables_with_logs(location: str) -> None:
    try:
        list_files(location, refuse_logs=True)
    except HasTransactionLog as error:
        if error.log != "_spark_metadata":  # which is the one log that Spark's file readers heed
            raise
    except StorageError:
        pass  # Spark may reach what Arrow cannot, and otherwise says why not


def _by_pandas(read: Any, paths: Paths, options: dict[str, Any]) -> SparkXShards:
    squeeze, files = options.pop("squeeze", False), find_files(paths)
    context = OrcaContext.get_spark_context()

    def read_one(file: File) -> pd.DataFrame:
        with file.open_decompressed() as stream:
            return read(stream, **options)

    def read_all(group: list[File]) -> pd.DataFrame:
        frames = list(map(read_one, group))
        return pd.concat(frames) if options.get("index_col") is not None else rows.joined(frames)

    groups = context.parallelize(files, min(len(files), context.defaultParallelism)).glom()
    return finished_shards(groups.filter(len).map(read_all), squeeze, None, None, None)
