"""Converts a Spark DataFrame once, for use many times. The names are Petastorm's."""

import collections
import contextlib
import functools
import json
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orcalike.cluster.spark.jobs import run_spark_job
from orcalike.cluster.spark.sessions import is_dataframe
from orcalike.data.sources.base import ProvidesSource, TableSource
from orcalike.data.sources.parquet import inspect_parquet
from orcalike.data.sources.spark.files import ROW_GROUP_BYTES, read_back
from orcalike.data.sources.spark.frame import SparkSource
from orcalike.data.sources.spark.staging import stage, staging_root
from orcalike.datasets.formats.columnar import scan_columnar
from orcalike.datasets.lazy_table import LazyTableSource
from orcalike.datasets.tf_batches import tf_batches
from orcalike.errors import ArgumentError, DataError, StorageError
from orcalike.io import locations, storage
from orcalike.io.files import File
from orcalike.io.listing import list_files
from orcalike.patches.spark import with_plain_names
from orcalike.utils.checks import check_int, check_optional_int, counted, type_name
from orcalike.utils.redaction import redacted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

FORMAT_VERSION = 1
_MANIFEST = "orcalike-converter.json"
_DATA_PREFIX = "rows-"


class SparkConverter(ProvidesSource):
    """A DataFrame's rows as Parquet files. Pass it as `data`, or call `make_tf_dataset`.

    It holds no Spark object, so creators may capture it.
    """

    def __init__(self, folder: str, manifest: dict[str, Any], dtype: str | None) -> None:
        self._folder, self._manifest, self._dtype = folder, manifest, dtype

    def __len__(self) -> int:
        return self._manifest["rows"]

    @contextlib.contextmanager
    def make_tf_dataset(
        self,
        batch_size: int | None = None,
        prefetch: int | None = None,
        num_epochs: int | None = None,
        workers_count: int | None = None,
        shuffling_queue_capacity: int | None = None,
        cur_shard: int | None = None,
        shard_count: int | None = None,
    ) -> Iterator[Any]:
        """Reads the rows in this process. Use it in a `with` statement.

        Args:
            batch_size: The number of rows in a batch. The default is 32.
            prefetch: The number of batches to read ahead. By default TensorFlow decides.
            num_epochs: The number of passes over the rows. With `None` they repeat without end.
            workers_count: It is accepted as in Petastorm and ignored, because Arrow chooses its own
                threads.
            shuffling_queue_capacity: The number of rows in a shuffle buffer. By default there is
                none.
            cur_shard: The shard to read, counting from 0.
            shard_count: The number of shards. Each is a stretch of consecutive rows, and their
                sizes differ by one at most.

        Returns:
            A context manager that gives a `tf.data.Dataset`. Each batch is a named tuple of
            tensors.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            DataError: The converter has no rows, or its files are gone.
        """
        if (cur_shard is None) != (shard_count is None):
            raise ArgumentError("Give both `cur_shard` and `shard_count`, or neither.")
        shards = check_optional_int("shard_count", shard_count) or 1
        shard = check_optional_int("cur_shard", cur_shard, minimum=0) or 0
        if shard >= shards:
            raise ArgumentError(f"`cur_shard` counts from 0, so it must be below {shards}.")
        batch_size = check_optional_int("batch_size", batch_size) or 32
        rows = range(len(self) * shard // shards, len(self) * (shard + 1) // shards)

        dataset = tf_batches(self._files(), rows, self._dtype)
        if check_optional_int("shuffling_queue_capacity", shuffling_queue_capacity, minimum=0):
            dataset = dataset.unbatch().shuffle(shuffling_queue_capacity).batch(batch_size)
        else:
            dataset = dataset.rebatch(batch_size)
        dataset = dataset.repeat(check_optional_int("num_epochs", num_epochs))
        batch = collections.namedtuple("Batch", list(dataset.element_spec), rename=True)  # type: ignore[misc]
        dataset = dataset.map(lambda columns: batch(*columns.values()))
        yield dataset.prefetch(-1 if prefetch is None else prefetch)

    def delete(self) -> None:
        """Removes the files that the conversion wrote, and no others."""
        storage.delete_file(locations.join(self._folder, _MANIFEST))
        storage.delete_folder(locations.join(self._folder, self._manifest["data"]))
        if not storage.names_in(self._folder):
            storage.delete_folder(self._folder)

    def as_source(self) -> TableSource:
        return LazyTableSource(scan_columnar(self._files(), {}, inspect_parquet))

    def __repr__(self) -> str:
        return f"<SparkConverter: {counted(len(self), 'row')} in {redacted(self._folder)}>"

    def _files(self) -> list[File]:
        files = list_files(locations.join(self._folder, self._manifest["data"]))
        if len(files) != self._manifest["files"]:
            raise DataError(
                f"The converter's files in {redacted(self._folder)} are gone: it was "
                "deleted or replaced, or it had no `path` and its context was shut down. Call "
                "`make_spark_converter` again."
            )
        return files


def make_spark_converter(
    df: "DataFrame | None",
    path: locations.Location | None = None,
    *,
    parquet_row_group_size_bytes: int = ROW_GROUP_BYTES,
    compression_codec: str | None = None,
    dtype: str | None = "float32",
) -> SparkConverter:
    """Writes a DataFrame as Parquet once, so that fits and trials need not compute it again.

    Args:
        df: The DataFrame, or `None` to open what an earlier program left in `path`.
        path: A directory or URI that outlasts this program. Files that are already there are reused
            if they have the same rows as `df`, which takes one scan of `df` to find out. Without a
            path, the files stay in the staging directory until `delete` or shutdown.
        parquet_row_group_size_bytes: The size of the Parquet row groups.
        compression_codec: A codec that Spark knows. The default is Snappy.
        dtype: The dtype of floating-point columns in `make_tf_dataset`. With `None` they keep their
            own.

    Returns:
        The converter.

    Raises:
        ArgumentError: An argument has a value or a type that cannot be used.
        DataError: Spark failed while computing `df`.
        StorageError: `path` cannot be written, or `df` is `None` and `path` holds no converter.
    """
    if dtype not in ("float32", "float64", None):
        raise ArgumentError(f"`dtype` must be 'float32', 'float64' or None, got {dtype!r}.")
    row_group_bytes = check_int("parquet_row_group_size_bytes", parquet_row_group_size_bytes)
    folder = None if path is None else locations.absolute(path)
    earlier = None if folder is None else _read_manifest(folder)
    if df is None and folder is not None:
        if earlier is None:
            raise StorageError(f"There is no converter in {redacted(folder)}.")
        return SparkConverter(folder, earlier, dtype)
    if df is None or not is_dataframe(df):
        raise ArgumentError(f"`df` must be a Spark DataFrame, got a {type_name(df)}.")
    SparkSource(df, "df").check_has_rows_now("df")

    run = functools.partial(run_spark_job, df.sparkSession, "df")
    lasting = folder is not None
    if folder is None:
        from orcalike.cluster.context import init

        context = init()
        root = staging_root(df, context.settings, context.scratch)
        folder = locations.join(root, f"converter-{uuid.uuid4().hex}")
        context.on_shutdown(lambda: storage.delete_folder(folder))
    elif (
        earlier
        and _is_whole(folder, earlier)
        and earlier["fingerprint"] == run(lambda: _fingerprint(df))
    ):
        return SparkConverter(folder, earlier, dtype)
    storage.check_writable(folder, "path")
    manifest = run(lambda: _convert(df, folder, row_group_bytes, compression_codec, lasting))
    # The manifest changes last, so that a crash leaves the earlier conversion whole.
    storage.write_bytes(locations.join(folder, _MANIFEST), json.dumps(manifest).encode())
    if earlier is not None:
        storage.delete_folder(locations.join(folder, earlier["data"]))
    return SparkConverter(folder, manifest, dtype)


def _convert(
    df: "DataFrame", folder: str, row_group_bytes: int, codec: str | None, lasting: bool
) -> dict[str, Any]:
    name = f"{_DATA_PREFIX}{uuid.uuid4().hex}"
    data = locations.join(folder, name)
    try:
        files = stage(df, data, row_group_bytes, codec or "snappy")
        return {
            "format_version": FORMAT_VERSION,
            "data": name,
            "files": len(files),
            "rows": sum(part.rows for file in files for part in inspect_parquet(file)[1]),
            # From the files, because `df` may give other rows when it is computed again.
            "fingerprint": _fingerprint(read_back(df, data)) if lasting else None,
        }
    except BaseException:
        storage.delete_folder(data)
        raise


def _fingerprint(df: "DataFrame") -> str:
    """Of the schema and the rows, in any order."""
    from pyspark.sql import functions

    plain = with_plain_names(df)
    values = []
    for field in plain.schema:
        column = functions.col(field.name)
        has_map = "map<" in field.dataType.simpleString()  # which Spark does not hash
        # The hash skips nulls, so (null, 1) would equal (1, null).
        values += [functions.to_json(column) if has_map else column, column.isNull()]
    total = functions.sum(functions.xxhash64(*values).cast("decimal(38,0)"))
    rows, checksum = plain.agg(functions.count("*"), total).first()
    return f"{df.schema.simpleString()} {rows} {checksum}"


def _is_whole(folder: str, manifest: dict[str, Any]) -> bool:
    return len(list_files(locations.join(folder, manifest["data"]))) == manifest["files"]


def _read_manifest(folder: str) -> dict[str, Any] | None:
    if _MANIFEST not in storage.names_in(folder):
        return None
    location = locations.join(folder, _MANIFEST)
    try:
        manifest = json.loads(storage.read_bytes(location))
        newer = manifest["format_version"] > FORMAT_VERSION
        # This name is deleted on replacement, so it must be one of ours.
        ours = newer or uuid.UUID(manifest["data"].removeprefix(_DATA_PREFIX))
    except (AttributeError, KeyError, TypeError, ValueError):
        ours = newer = False
    if newer or not ours:
        problem = "from a later orcalike; upgrade" if newer else "damaged; delete the directory"
        raise StorageError(f"{redacted(location)} is {problem}, or choose another `path`.")
    return manifest
