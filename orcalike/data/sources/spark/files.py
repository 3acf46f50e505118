"""Has Spark write and read Parquet files, also in a store for which it has no Hadoop connector."""

import inspect
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import peekable

from orcalike.cluster.failures import NO_CONNECTOR
from orcalike.data.columns.types import DECLARED_TYPE
from orcalike.data.sources.parquet import inspect_parquet
from orcalike.errors import ArgumentError
from orcalike.io import locations, storage
from orcalike.io.files import File
from orcalike.io.listing import list_files
from orcalike.patches.spark import with_plain_names
from orcalike.utils.grouping import grouped_by_size

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


ROW_GROUP_BYTES = 32 * 2**20
_HADOOP_SCHEMES = {"s3": "s3a", "gcs": "gs"}


def spark_path(location: str) -> str:
    """Hadoop takes a bare path to be on its default filesystem, and reads no escapes or options."""
    uri = locations.Uri.of(location)
    if uri.login or uri.query:
        raise ArgumentError(
            f"Spark's own readers take no login or options in a URI, as {location} has. Put them "
            "in Spark's settings, such as `spark.hadoop.fs.s3a.endpoint`."
        )
    if uri.scheme == "dbfs":
        return f"dbfs:/{(uri.host + uri.path).lstrip('/')}"
    return f"{_HADOOP_SCHEMES.get(uri.scheme, uri.scheme)}://{uri.host}{uri.literal_path}"


def write_parquet(df: "DataFrame", folder: str, row_group_bytes: int, codec: str) -> int:
    """Returns the fewest files that there must then be. Their names keep the order of the rows."""
    if not _hadoop_reaches(df.sparkSession, folder):
        return _write_with_arrow(df, folder, row_group_bytes, codec)
    options = {
        "parquet.block.size": row_group_bytes,
        # By default it first looks at the size after 100 rows, which may be gigabytes.
        "parquet.page.size.row.check.min": 4,
        "compression": codec,
    }
    df.write.options(**options).parquet(spark_path(folder))
    return 1  # even if there are no rows


def read_back(df: "DataFrame", folder: str) -> "DataFrame":
    """The rows that `write_parquet` wrote for this DataFrame."""
    session = df.sparkSession
    names = df.columns
    if _hadoop_reaches(session, folder):
        return session.read.schema(df.schema).parquet(_without_wildcards(spark_path(folder)))
    files: list[File] = list_files(folder)
    schema = with_plain_names(df).schema

    def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number in (n for batch in batches for n in batch.column(0).to_pylist()):
            for part in inspect_parquet(files[number])[1]:
                for table in part.read(names):
                    yield from table.rename_columns(schema.names).to_batches()

    return session.range(0, len(files), 1, len(files)).mapInArrow(read, schema).toDF(*names)


def _hadoop_reaches(session: "SparkSession", folder: str) -> bool:
    uri = locations.Uri.of(folder)
    if uri.login or uri.query:
        return False
    if uri.scheme == "file":
        return True
    try:
        _ = session.read.schema("a int").parquet(_without_wildcards(spark_path(folder))).schema
    except Exception as error:  # most often that the folder does not exist yet
        return NO_CONNECTOR.search(str(error)) is None
    return True


def _without_wildcards(path: str) -> str:
    return re.sub(r"[][{}*?\\]", r"\\\g<0>", path)


def _write_with_arrow(df: "DataFrame", folder: str, row_group_bytes: int, codec: str) -> int:
    names = df.columns
    codec = "none" if codec.lower() == "uncompressed" else codec

    def write(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        groups = grouped_by_size(batches, row_group_bytes, lambda batch: batch.nbytes)
        tables = peekable(pa.Table.from_batches(x).rename_columns(names) for x in groups)
        if tables:
            # A task that runs again replaces its own file.
            with (
                storage.replacing(_part(folder, TaskContext.get().partitionId())) as stream,
                pq.ParquetWriter(stream, tables.peek().schema, compression=codec) as writer,
            ):
                for table in tables:
                    writer.write_table(table)
            yield pa.record_batch([[True]], names=["written"])

    count = len(with_plain_names(df).mapInArrow(write, "written boolean").collect())
    if count:
        return count
    with storage.replacing(_part(folder, 0)) as stream:
        pq.write_table(arrow_schema(df).empty_table(), stream)
    return 1


def _part(folder: str, number: int) -> str:
    return locations.join(folder, f"part-{number:05d}.parquet")


def arrow_schema(df: "DataFrame") -> pa.Schema:
    from pyspark.errors import PySparkException
    from pyspark.sql.pandas.types import to_arrow_type

    # Spark 4.2 must be told the zone that earlier versions assume.
    zone = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}

    def arrow_field(field: Any) -> pa.Field:
        try:
            kind = to_arrow_type(field.dataType, **zone)
        except (TypeError, ValueError, PySparkException):
            kind = pa.null()  # unusable as a feature, which the binding says by its Spark name
        return pa.field(field.name, kind, metadata={DECLARED_TYPE: field.dataType.simpleString()})

    return pa.schema(map(arrow_field, df.schema))
