"""One version of a Delta table. `deltalake` reads its log, and our Parquet reader its files.

`deltalake` can also read the rows, but only in one process and in no fixed order.
"""

import re
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from orcalike.datasets.formats.delta_access import for_deltalake
from orcalike.datasets.formats.delta_files import DataFile, scan_delta
from orcalike.datasets.lazy_table import LazyTable
from orcalike.errors import ArgumentError, DataError, OrcalikeError, StorageError
from orcalike.io import filesystems, locations
from orcalike.io.files import File
from orcalike.io.retries import patiently
from orcalike.utils.checks import listing

# A feature that is not among these may change what the files mean.
_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}


class DeltaVersion:
    """A table at the version that was asked for, or else at its latest."""

    def __init__(self, location: str, version: int | None) -> None:
        self.location = location
        try:
            table = _opened(location, version)
            features = set(table.protocol().reader_features or ())
            if unknown := sorted(features - _KNOWN_FEATURES):
                raise _unreadable(location, f"it uses {listing(unknown)}")
            # Only where there may be any, since it refuses this call for a table with wider types.
            deleted = _deleted_rows(table) if "deletionVectors" in features else {}
            self.version, metadata = table.version(), table.metadata()
            self._schema = pa.schema(table.schema().to_arrow())
            self._files = _data_files(table, location, deleted)
        except OrcalikeError:
            raise
        except (DeltaError, OSError) as error:
            raise _unreadable(location, _reason(error)) from None
        self.id, self.sizes = str(metadata.id), [one.file.size for one in self._files]
        self._mapping = metadata.configuration.get("delta.columnMapping.mode", "none")

    def lazy_table(self) -> LazyTable:
        return scan_delta(self._files, self._schema, self._mapping)


def _opened(location: str, version: int | None) -> DeltaTable:
    address, options = for_deltalake(location)
    try:
        return patiently(lambda: DeltaTable(address, version, options))
    except TableNotFoundError:
        raise StorageError(
            f"There is no Delta table at {location}. Give the directory that holds `_delta_log`."
        ) from None
    except DeltaError as error:
        if version is None or "udt" in str(error):
            raise
        raise ArgumentError(
            f"Cannot open version {version} of {location} ({_reason(error)}). Its latest "
            f"version is {_opened(location, None).version()}, and old ones expire."
        ) from None


def _reason(error: Exception) -> str:
    """Its causes come on coloured lines of their own."""
    if "table type: 'udt'" in str(error):
        return "it has a column of Spark ML's vectors, or of another user-defined type"
    return re.sub(r"\s*\x1b\[31m.\x1b\[0m", ":", str(error)).strip().partition("\n")[0][:500]


def _unreadable(location: str, reason: str) -> DataError:
    return DataError(
        f"`deltalake` cannot read the table {location} ({reason}). Read it with "
        "`spark.read.format('delta')`, and pass the DataFrame."
    )


def _data_files(table: DeltaTable, location: str, deleted: dict[str, np.ndarray]) -> list[DataFile]:
    """Oldest first, so that a version's rows have one order however its log was compacted."""
    actions = pa.table(table.get_add_actions())
    if not actions.num_rows:
        return []
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    filesystem, root = filesystems.resolve(location)
    files = []
    partitions = (
        actions["partition"] if "partition" in actions.column_names else [{}] * len(actions)
    )
    columns = actions["path"].to_pylist(), actions["size_bytes"].to_pylist(), partitions
    for uri, size, partition in zip(*columns, strict=True):
        name = unquote(uri)
        if locations.is_uri(name):  # a shallow clone keeps the files of another table
            whole = locations.with_access_of(location, name)
            file = File(*filesystems.resolve(whole), size, name, whole)
        else:
            uri, path = f"{table.table_uri.rstrip('/')}/{uri}", f"{root.rstrip('/')}/{name}"
            file = File(filesystem, path, size, name, locations.join(location, name))
        files.append(DataFile(file, dict(partition), deleted.pop(_key(uri), np.zeros(0, int))))
    if deleted:
        raise DataError(f"The log of {location} deletes rows of an unknown file, {min(deleted)}.")
    return files


def _deleted_rows(table: DeltaTable) -> dict[str, np.ndarray]:
    """The positions in each file that its deletion vector marks."""
    deleted = {}
    for batch in map(pa.record_batch, table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            deleted[_key(uri)] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
    return deleted


def _key(uri: str) -> str:
    return unquote(locations.absolute(uri))
