"""One snapshot of an Iceberg table. `pyiceberg` plans the scan, and reads each file in a task."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyiceberg.exceptions import ValidationError
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan, PyArrowFile, PyArrowFileIO, schema_to_pyarrow
from pyiceberg.schema import Schema
from pyiceberg.table import FileScanTask, StaticTable, Table

from orcalike.data.columns.nested_types import converted, field_with_leaves
from orcalike.datasets.lazy_table import LazyTable, ReadTask
from orcalike.errors import ArgumentError, DataError, StorageError, reported_as
from orcalike.io import filesystems, locations, storage
from orcalike.io.retries import patiently
from orcalike.io.transaction_logs import ICEBERG_METADATA
from orcalike.utils.checks import listing

_OPENED_AS = "orcalike.location"
_GROWTH = 4  # a guess at how much larger a file's rows are in memory
_FAILURES = (OSError, ValueError, NotImplementedError, pa.ArrowException)


class IcebergSnapshot:
    """A table at the snapshot that was asked for, or else at its current one.

    Attributes:
        location: Its metadata file, which never changes.
        version: The id of the snapshot, or `None` where nothing has been written yet.
    """

    def __init__(self, table: Any, snapshot_id: int | None) -> None:
        if isinstance(table, Table):
            self.location = locations.with_access_of("", table.metadata_location)
        else:
            self.location = _metadata_file(locations.absolute(table, "table"))
            table = _opened(self.location)
        current = table.metadata.current_snapshot_id
        known = [snapshot.snapshot_id for snapshot in table.snapshots()]
        if snapshot_id is not None and snapshot_id not in known:
            raise ArgumentError(
                f"The Iceberg table has no snapshot {snapshot_id}, or it has expired. Its "
                f"snapshots are {listing(reversed(known), limit=5) or 'none'}."
            )
        self.id, self.version = str(table.metadata.table_uuid), snapshot_id or current
        # The schema may have changed since the current snapshot, which is read with the new one.
        scan = table.scan(snapshot_id=None if self.version == current else self.version)
        with reported_as(DataError, f"Cannot read the Iceberg table {self.location}", *_FAILURES):
            self._tasks = patiently(lambda: list(scan.plan_files()))
        self.sizes = [task.file.file_size_in_bytes for task in self._tasks]
        history: dict[str, Any] = {"snapshots": [], "snapshot_log": [], "metadata_log": []}
        self._table = table.metadata.model_copy(update=history), table.io, scan.projection()

    def lazy_table(self) -> LazyTable:
        fields = schema_to_pyarrow(self._table[2], include_field_ids=False)
        schema = pa.schema(field_with_leaves(field, lambda kind: kind) for field in fields)
        tasks = [
            ReadTask(
                functools.partial(_read, *self._table, task),
                _GROWTH * size,
                file=task.file.file_path,
            )
            for task, size in zip(self._tasks, self.sizes, strict=True)
        ]
        return LazyTable(schema, tuple(tasks))


class FileIO(PyArrowFileIO):
    """Reaches a table's files with the login and options of the URI by which it was opened."""

    def new_input(self, location: str) -> PyArrowFile:
        whole = locations.with_access_of(self.properties[_OPENED_AS], location)
        filesystem, path = filesystems.resolve(whole)
        return PyArrowFile(location=location, path=path, fs=filesystem)


def _opened(location: str) -> Table:
    properties = {"py-io-impl": f"{__name__}.{FileIO.__name__}", _OPENED_AS: location}
    uri = locations.Uri.of(location)
    literal = f"{uri.scheme}://{uri.host}{uri.literal_path}"
    try:
        return patiently(lambda: StaticTable.from_metadata(literal, properties))
    except (*_FAILURES, ValidationError) as error:
        raise StorageError(
            f"Cannot read the Iceberg metadata {location} ({str(error)[:300]}). A table may delete "
            "old metadata; its snapshots can still be read through `catalog.load_table(name)`."
        ) from None


def _metadata_file(location: str) -> str:
    if locations.without_query(location)[0].endswith(".metadata.json"):
        return location
    folder = locations.join(location, "metadata")
    names = [name for name in storage.names_in(folder) if re.fullmatch(ICEBERG_METADATA, name)]
    if not names:
        raise StorageError(
            f"There is no Iceberg table at {location}. Give a table of `pyiceberg`, a "
            "`.metadata.json` file, or the directory that holds `metadata`."
        )
    newest = max(names, key=lambda name: int(re.findall(r"\d+", name)[0]))
    if not newest.startswith("v"):  # only a table without a catalog commits by these names
        raise ArgumentError(
            f"Only its catalog knows which state of {location} is committed. Pass "
            "`pyiceberg.catalog.load_catalog(...).load_table(name)`, or one metadata file. The "
            f"newest is {locations.join(folder, newest)}."
        )
    return locations.join(folder, newest)


def _read(
    metadata: Any, io: Any, declared: Any, task: FileScanTask, schema: pa.Schema
) -> Iterator[pa.Table]:
    # `pyiceberg` takes from the manifest neither a required column nor a field of a struct.
    fields = [declared.find_field(x).model_copy(update={"required": False}) for x in schema.names]
    partition = zip(metadata.specs()[task.file.spec_id].fields, task.file.partition, strict=False)
    known = {x.source_id: value for x, value in partition if str(x.transform) == "identity"}
    known = {number: value for number, value in known.items() if value is not None}
    scan = ArrowScan(metadata, io, Schema(*fields), AlwaysTrue())
    with reported_as(DataError, f"Cannot read {task.file.file_path}", *_FAILURES):
        batches = patiently(lambda: list(scan.to_record_batches([task])))
    for batch in batches:
        pairs = zip((converted(batch[x.name], x.type) for x in schema), fields, strict=True)
        yield pa.table([_completed(known, *pair) for pair in pairs], schema=schema)


def _completed(known: dict[int, Any], values: pa.Array, field: Any) -> pa.Array:
    if known.keys().isdisjoint(Schema(field).field_ids):
        return values
    if field.field_id in known:
        return values.fill_null(known[field.field_id]) if values.null_count else values
    inner = map(functools.partial(_completed, known), values.flatten(), field.field_type.fields)
    return pa.StructArray.from_arrays(list(inner), values.type.names)
