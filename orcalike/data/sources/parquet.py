"""Reads Parquet files in parts of bounded size."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import duplicates_everseen

from orcalike.data.columns.nested_types import field_with_leaves
from orcalike.errors import DataError
from orcalike.io.file_kinds import opened_as
from orcalike.io.files import File
from orcalike.utils.grouping import grouped_by_size, widening

_PART_BYTES = 64 * 2**20
_BATCH_BYTES = 4 * 2**20
_PROBE_ROWS, _MAX_BATCH_ROWS = 8, 65_536


@dataclass(frozen=True)
class RowGroups:
    """Consecutive row groups of one file."""

    file: File
    row_groups: tuple[int, ...]
    rows: int
    size: int  # an estimate, in memory

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Those of the columns that this file has."""
        with opened_as("Parquet", self.file) as stream:
            # With a buffer, a row group is read as it is needed, not all at once.
            reader = _reader(stream, buffer_size=2**20, pre_buffer=False)
            schema = _schema_of(reader)
            known = set(schema.names)
            present = [name for name in columns if name in known]
            if not present:  # a table without columns would forget its number of rows
                yield pa.table({"": pa.nulls(self.rows)})
                return
            batches = functools.partial(
                reader.iter_batches, row_groups=list(self.row_groups), columns=present
            )
            # Repeated strings are stored once, so only reading shows how large rows are.
            probe = next(batches(_PROBE_ROWS), None)
            row_bytes = probe.nbytes // probe.num_rows if probe else 0
            row_bytes = max(row_bytes, self.size // max(self.rows, 1), 1)
            rows = _BATCH_BYTES * widening(len(present)) // row_bytes
            for batch in batches(min(max(rows, 1), _MAX_BATCH_ROWS)):
                table = pa.Table.from_batches([batch]).replace_schema_metadata()
                own = pa.schema(map(schema.field, table.column_names))
                yield table if table.schema == own else table.cast(own)


def inspect_parquet(file: File) -> tuple[pa.Schema, list[RowGroups]]:
    """Reads the footer only."""
    with opened_as("Parquet", file) as stream:
        reader = _reader(stream)
        schema, metadata = _schema_of(reader), reader.metadata
    if repeated := list(duplicates_everseen(schema.names)):
        raise DataError(f"{file} has several columns named {repeated[0]!r}. Rename the others.")
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    sizes = list(map(_decoded_size, groups))
    parts = []
    for numbers in grouped_by_size(range(len(groups)), _PART_BYTES, sizes.__getitem__):
        rows = sum(groups[number].num_rows for number in numbers)
        parts.append(RowGroups(file, numbers, rows, sum(sizes[number] for number in numbers)))
    return schema, parts


def _reader(stream: IO[bytes], **options: Any) -> pq.ParquetFile:
    # In nanoseconds, which are Arrow's default, the years outside 1677 to 2262 wrap around.
    return pq.ParquetFile(stream, coerce_int96_timestamp_unit="us", **options)


def _schema_of(reader: pq.ParquetFile) -> pa.Schema:
    """Spark writes timestamps as INT96. They are instants, though Arrow gives them no zone."""
    schema = reader.schema_arrow.remove_metadata()
    if "int96" not in repr(reader.schema):  # far quicker than a look at each column
        return schema
    stored = (column.physical_type for column in reader.schema)

    def with_zones(kind: pa.DataType) -> pa.DataType:
        return pa.timestamp("us", "UTC") if next(stored) == "INT96" else kind

    zoned = [field_with_leaves(field, with_zones) for field in schema]
    return pa.schema(
        new if "tz=" in str(new.type) else old for old, new in zip(schema, zoned, strict=True)
    )


def _decoded_size(group: pq.RowGroupMetaData) -> int:
    chunks = map(group.column, range(group.num_columns))
    return sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
