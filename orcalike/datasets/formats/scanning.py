"""Shares the first reading of text files among Ray's tasks, and cuts large files into parts."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.cluster.settings import running_context
from orcalike.datasets.lazy_table import ReadTask
from orcalike.errors import DataError
from orcalike.io.files import File

T = TypeVar("T")

_PART_BYTES = 32 * 2**20
_SCAN_ON_DRIVER_BYTES = 64 * 2**20
_SCAN_TIMEOUT_S = 6 * 3600
_FEW_FILES = 8  # more keep a cluster busy without sharing out their parts
_LINES_TO_LEAVE_A_QUOTE = 1000
# Those in which a line feed's byte is always a line feed, and any line can be decoded by itself.
_CUTTABLE_ENCODINGS = ("ascii", "utf-8", "cp125", "iso8859")


@dataclass(frozen=True)
class FilePart:
    """Whole lines of a text file, in bytes. Without a size it is the whole file."""

    start: int = 0
    size: int | None = None
    first_line: int = 1


WHOLE = FilePart()
PartScanner = Callable[[Callable[[FilePart], Any], list[FilePart]], list[Any]]


def scan_files(scan: Callable[[File, PartScanner], T], files: list[File]) -> list[T]:
    """On the cluster where that pays and there is one, else here."""
    is_large = sum(file.size for file in files) >= _SCAN_ON_DRIVER_BYTES
    pays = is_large and running_context() is not None
    scanner = functools.partial(_scan_parts, on_cluster=pays and len(files) <= _FEW_FILES)
    return list(_each(lambda file: scan(file, scanner), files, on_cluster=pays))


def cut(file: File, encoding: str, quote: str | None = None, from_line: int = 1) -> list[FilePart]:
    """Cuts where a row seems to end. A `PartScanner` mends a cut that is inside one."""
    is_large = file.size >= 2 * _PART_BYTES and encoding.startswith(_CUTTABLE_ENCODINGS)
    if not is_large or not file.can_be_read_in_parts():
        return [WHOLE]
    parts, start, line = [], 0, 1
    with file.open() as stream:
        while file.size - start >= 2 * _PART_BYTES:
            stream.seek(start)
            chunk = stream.read(_PART_BYTES)
            chunk = chunk[: _end_of_last_row(chunk, quote)]
            after = line + chunk.count(b"\n") + chunk.count(b"\r") - chunk.count(b"\r\n")
            if not chunk or after < from_line:
                break
            parts.append(FilePart(start, len(chunk), line))
            start, line = start + len(chunk), after
    return [*parts, FilePart(start, file.size - start, line)]


def read_tasks(
    file: File,
    rows: Mapping[FilePart, int],
    read: Callable[[FilePart, pa.Schema], Iterator[pa.Table]],
) -> list[ReadTask]:
    before = [None, *itertools.accumulate(rows.values())]
    return [
        ReadTask(functools.partial(read, part), part.size or file.size, before[number], str(file))
        for number, part in enumerate(rows)
    ]


def _end_of_last_row(chunk: bytes, quote: str | None) -> int:
    """The last line end after an even number of quotes, or else the last of all."""
    last = end = chunk.rfind(b"\n") + 1
    if quote is None:
        return last
    quotes = chunk.count(mark := quote.encode(), 0, end)
    for _ in range(_LINES_TO_LEAVE_A_QUOTE):
        if not quotes % 2:
            return end or last
        start = chunk.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - chunk.count(mark, start, end), start
    return last


def _scan_parts(
    scan: Callable[[FilePart], T], parts: list[FilePart], *, on_cluster: bool
) -> list[T]:
    """A part that starts at a row and can be read to its end shows that the next starts at one.

    From the first that cannot, the rest is read in one piece, which fails only if the file is bad.
    """
    if len(parts) == 1:
        return [scan(parts[0])]

    def attempt(part: FilePart) -> T | None:
        try:
            return scan(part)
        except DataError:
            return None

    scans: list[T] = []
    for part, result in zip(parts, _each(attempt, parts, on_cluster=on_cluster), strict=True):
        if result is None:
            rest = parts[-1].start + (parts[-1].size or 0) - part.start
            return [*scans, scan(FilePart(part.start, rest, part.first_line))]
        scans.append(result)
    return scans


def _each(function: Callable[[Any], T], items: Sequence[Any], *, on_cluster: bool) -> Iterable[T]:
    if not on_cluster or len(items) == 1:
        return map(function, items)
    from orcalike.cluster.ray.tasks import submit

    with explaining_task_failures("scanning files"):
        scans = [submit(function, item) for item in items]
        return [scan.get(_SCAN_TIMEOUT_S) for (scan,) in scans]
