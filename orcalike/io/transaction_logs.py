"""Recognises tables whose directory also holds deleted rows, old versions and unfinished writes."""

import contextlib
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow.fs as pafs

from orcalike.errors import DataError
from orcalike.io import locations
from orcalike.io.filesystems import resolve
from orcalike.io.retries import STORE_ERRORS

ICEBERG_METADATA = r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?"


class _Log(NamedTuple):
    """A kind of table, the pattern of the files in its log, and the call that reads it."""

    table: str
    files: str
    call: str


# By the name of the log's directory.
_LOGS = {
    "_delta_log": _Log("a Delta table", ".+", "TabularDataset.from_delta({!r})"),
    "metadata": _Log("an Iceberg table", ICEBERG_METADATA, "TabularDataset.from_iceberg({!r})"),
    ".hoodie": _Log("a Hudi table", ".+", "spark.read.format('hudi').load({!r})"),
    "_spark_metadata": _Log("the output of a Spark stream", ".+", "spark.read.load({!r}, format)"),
}
_IN_A_LOG = re.compile(
    "((?:.*/)?)(" + "|".join(f"{re.escape(name)}/{x.files}" for name, x in _LOGS.items()) + ")"
)


class HasTransactionLog(DataError):
    """Files were asked for that belong to a table with a log, whose directory is named `log`."""

    log = ""


def refuse(folder: str, listed: Iterable[str], chosen: list[str]) -> None:
    """`listed` are the names of files below the folder, and `chosen` those that would be read."""
    matches = filter(None, map(_IN_A_LOG.fullmatch, listed))
    below = {match[1]: match[2].partition("/")[0] for match in matches}
    for name in chosen if below else ():
        for end in (0, *(slash.end() for slash in re.finditer("/", name))):
            if (table := name[:end]) in below:
                raise _refusal(
                    locations.join(folder, table[:-1]) if table else folder, below[table]
                )
    # A glob does not list all that is in the folder, and the folder may be a part of a table.
    for table in _with_tables_above(folder):
        for log in _logs_in(table):
            raise _refusal(table, log)


def _with_tables_above(folder: str) -> Iterator[str]:
    yield folder
    while name := posixpath.basename(locations.Uri.of(folder).path.rstrip("/")):
        if "=" not in name and name != "data":
            return
        yield (folder := locations.split(folder)[0])


def _logs_in(folder: str) -> Iterator[str]:
    if locations.scheme_of(folder) in locations.WEB_SCHEMES:
        return
    filesystem, path = resolve(folder)
    for name, log in _LOGS.items():
        selector = pafs.FileSelector(f"{path.rstrip('/')}/{name}", allow_not_found=True)
        # The user may have the right to read the data and nothing beside it.
        with contextlib.suppress(*STORE_ERRORS, ValueError):
            if any(
                re.fullmatch(log.files, x.base_name) for x in filesystem.get_file_info(selector)
            ):
                yield name


def _refusal(folder: str, log: str) -> HasTransactionLog:
    folder = locations.without_access(folder)
    error = HasTransactionLog(
        f"{folder} is {_LOGS[log].table}. Its files may hold rows that were deleted, replaced or "
        f"never committed, and only its log says which. Read it with "
        f"`{_LOGS[log].call.format(folder)}`."
    )
    error.log = log
    return error
