"""Moves a DataFrame from any Spark session to the runtime, as Parquet files that both can reach."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from orcalike.cluster.scratch import Scratch
from orcalike.cluster.settings import Settings, running_context
from orcalike.data.blocks import Readers
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.nested_types import converted
from orcalike.data.sources.parquet import RowGroups, inspect_parquet
from orcalike.data.sources.spark.files import (
    ROW_GROUP_BYTES,
    arrow_schema,
    spark_path,
    write_parquet,
)
from orcalike.errors import ArgumentError, StorageError
from orcalike.io import locations, storage
from orcalike.io.files import File
from orcalike.io.listing import list_files
from orcalike.patches.spark import is_connect

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_PROBE_TASKS = 32  # which Spark deals to as many executors as it can
_SHARED_PLACE = (
    "in a place that every Spark and Ray node can reach. Name one with "
    "`orcalike.init(staging_dir='s3://bucket/tmp')`, or use a shared mount."
)


def staging_root(df: "DataFrame", settings: Settings, scratch: Scratch) -> str:
    """Checks that the directory can be written, before Spark does any work."""
    root = settings.staging_dir
    if root is not None:
        storage.check_writable(root, "staging_dir")
        return root
    if not is_on_this_machine(df.sparkSession):
        raise ArgumentError(f"This DataFrame must pass through Parquet files, {_SHARED_PLACE}")
    return str(scratch.path)


def is_on_this_machine(session: "SparkSession") -> bool:
    """Whether all of Spark is, and all of Ray too."""
    if running_context() is not None:
        from orcalike.cluster.ray.nodes import live_nodes

        if len(live_nodes()) > 1:
            return False
    if not is_connect(session):
        return session.sparkContext.master.startswith(("local", "ray"))
    from pyspark.errors import PySparkException

    with contextlib.suppress(PySparkException):  # a server need not tell
        is_near = session.client.host in ("localhost", "127.0.0.1", "::1")
        return is_near and session.conf.get("spark.master").startswith("local")
    return False


def stage(
    df: "DataFrame", folder: str, row_group_bytes: int = ROW_GROUP_BYTES, codec: str = "snappy"
) -> list[File]:
    """Writes the rows, and returns the files in their order."""
    if locations.Uri.of(folder).scheme == "file" and not is_on_this_machine(df.sparkSession):
        _check_shared(df.sparkSession, f"{locations.without_query(folder)[0]}-probe")
    written = write_parquet(df, folder, row_group_bytes, codec)
    files = list_files(folder)
    if len(files) < written:
        raise _not_shared(folder)
    return files


def _check_shared(session: "SparkSession", folder: str) -> None:
    """Spark reports success though it has lost what other machines wrote to their own disks."""
    try:
        session.range(0, _PROBE_TASKS, 1, _PROBE_TASKS).write.parquet(spark_path(folder))
        if len(list_files(folder)) < _PROBE_TASKS:
            raise _not_shared(folder)
    finally:
        storage.delete_folder(folder)


def _not_shared(folder: str) -> StorageError:
    return StorageError(
        f"This machine does not find all that Spark writes to {locations.split(folder)[0]}. "
        f"The files must be {_SHARED_PLACE}"
    )


@contextlib.contextmanager
def staged(df: "DataFrame", settings: Settings, scratch: Scratch) -> Iterator[Readers]:
    folder = locations.join(staging_root(df, settings, scratch), f"staged-{uuid.uuid4().hex}")
    try:
        files = stage(df, folder)
        schema = arrow_schema(df)
        parts = [part for file in files for part in inspect_parquet(file)[1]]
        yield [(functools.partial(_read, part, schema), part.size) for part in parts]
    finally:
        storage.delete_folder(folder)


def _read(part: RowGroups, schema: pa.Schema) -> Iterator[pa.Table]:
    """Spark writes an interval as a bare number of microseconds."""
    intervals = [field for field in schema if "duration[" in str(field.type)]
    for table in part.read(schema.names):
        for field in intervals:
            column = converted(as_one_array(table[field.name]), field.type)
            table = table.set_column(table.schema.get_field_index(field.name), field.name, column)
        yield table
