"""A table in JSON files: a scan that learns each column's type, and then typed reading."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from more_itertools import constrained_batches

from orcalike.data.columns.python_values import CONVERSION_ERRORS
from orcalike.datasets.formats import text
from orcalike.datasets.formats.json_shapes import Shape, with_text
from orcalike.datasets.formats.json_stream import JsonStream
from orcalike.datasets.formats.records import ArrowTypes, SpelledFloat, records_to_table
from orcalike.datasets.formats.scanning import (
    WHOLE,
    FilePart,
    PartScanner,
    cut,
    read_tasks,
    scan_files,
)
from orcalike.datasets.lazy_table import LazyTable, with_types
from orcalike.errors import DataError, reported_as, warn
from orcalike.io.files import File
from orcalike.utils.grouping import widening

_BATCH_CHARACTERS = 4 * 2**20
_BATCH_ROWS = 16_384  # short rows may still have a cell in many columns

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _JsonFile:
    """One JSON file, with the options for reading it.

    Attributes:
        mixed: The columns that have text in some place where the files also have other values.
    """

    file: File
    encoding: str
    records: str | None
    column_types: ArrowTypes
    mixed: frozenset[str] = frozenset()

    def scan(self, part: FilePart) -> "_Scan":
        scan = _Scan(self, {part: 0})
        for stream, lines, rows in self._batches(part, float):
            scan.rows[part] += len(rows)
            scan.has_array |= stream.has_array
            if declared := list(self.column_types):
                self._table(rows, declared, lines)  # to name the line of a misfit now
                rows = [
                    {n: None if n in self.column_types else x for n, x in row.items()}
                    for row in rows
                ]
            scan.shape.add(rows)
            # A part's keys are not judged by themselves, but there must be an end to them.
            _check_width(scan.shape, self.file)
        return scan

    def read(self, part: FilePart, schema: pa.Schema) -> Iterator[pa.Table]:
        declared = [name for name in schema.names if name in self.column_types]
        has_text = self.mixed.intersection(schema.names) or declared
        changed = f"{self.file} has changed since the dataset first read it. Create it again"
        for _, lines, rows in self._batches(part, SpelledFloat if has_text else float):
            own = self._table(rows, declared, lines)
            with reported_as(DataError, changed, *CONVERSION_ERRORS):
                columns = [
                    own[x.name] if x.name in self.column_types else self._column(rows, x)
                    for x in schema
                ]
            yield pa.table(columns, schema=schema)

    def refuse_first_misfit(self, name: str) -> None:
        """Names its line, if it is near the values that it does not suit."""
        for _, lines, rows in self._batches(WHOLE, float):
            self._table(rows, [name], lines)

    def _column(self, rows: list[Row], column: pa.Field) -> pa.Array:
        name, kind = column.name, column.type
        values = [row.get(name) for row in rows]
        return pa.array(
            [with_text(x, kind) for x in values] if name in self.mixed else values, kind
        )

    def _table(self, rows: list[Row], names: list[str], lines: list[int]) -> pa.Table:
        return records_to_table(rows, self.column_types, names, f"{self.file}, line ", lines)

    def _batches(
        self, part: FilePart, parse_float: type[float]
    ) -> Iterator[tuple[JsonStream, list[int], list[Row]]]:
        with text.open_text(self.file, self.encoding, part) as opened:
            stream = JsonStream(self.file, opened, part.first_line, parse_float)
            for group in constrained_batches(
                stream.rows(self.records), _BATCH_CHARACTERS, _BATCH_ROWS, _weight, False
            ):
                yield stream, [line for line, _, _ in group], [row for _, _, row in group]


@dataclass
class _Scan:
    """What a first reading of a file, or of a part of one, has shown."""

    source: _JsonFile
    rows: dict[FilePart, int]
    shape: Shape = field(default_factory=Shape)
    has_array: bool = False


def scan_json(
    files: list[File], records: str | None, encoding: str | None, column_types: ArrowTypes
) -> LazyTable:
    scan = functools.partial(_scan, records=records, encoding=encoding, column_types=column_types)
    scans, shape = scan_files(scan, files), Shape()
    for one in scans:
        shape.merge(one.shape)
    origin = str(files[0]) + " and the files after it" * (len(files) > 1)
    if not shape.fields:
        under = f" under `records={records!r}`" * bool(records)
        raise DataError(f"{files[0]} is empty: it has no row with a value{under}.")
    if shape.counts[dict] == 1 and not any(one.has_array for one in scans):
        _check_is_no_wrapper(shape, files[0])
    _check_width(shape, origin)
    _check_no_maps(shape, origin)
    mixed = {path: place for path, place in shape.places() if place.is_mixed}
    for path, place in mixed.items():
        _check_mixed(path, place, scans, origin)
    tasks, names = [], frozenset(path[0] for path in mixed)
    for one in scans:
        source = dataclasses.replace(one.source, mixed=names)
        tasks += read_tasks(source.file, one.rows, source.read)
    return LazyTable(with_types(pa.schema(shape.arrow_type()), column_types), tuple(tasks))


def _weight(row: tuple[int, int, Row]) -> int:
    _, characters, values = row
    return characters // widening(len(values))


def _scan(file: File, scanner: PartScanner, *, encoding: str | None, **options: Any) -> _Scan:
    source = _JsonFile(file=file, encoding=text.encoding_of(file, encoding), **options)
    whole = _Scan(source, {})
    for scan in scanner(source.scan, [WHOLE] if source.records else cut(file, source.encoding)):
        whole.shape.merge(scan.shape)
        whole.rows |= scan.rows
        whole.has_array |= scan.has_array
    return whole


def _check_width(shape: Shape, origin: object) -> None:
    for path, place in shape.places():
        if len(place.fields) > text.MAX_COLUMNS:
            raise _keyed_by_data(path, place, origin) if path else text.too_wide(str(origin))


def _check_no_maps(shape: Shape, origin: str) -> None:
    for path, place in shape.places():
        if not place.is_mixed and place.is_keyed_by_data:
            raise _keyed_by_data(path, place, origin)


def _keyed_by_data(path: tuple[str, ...], place: Shape, origin: object) -> DataError:
    start = f"{len(place.fields):,} different keys, which is past the limit for a table"
    if not path:
        return DataError(
            f"{origin}: the rows have {start}. Give all rows the same keys, or decode the files "
            "yourself with a FileDataset."
        )
    return DataError(
        f"{origin}: the objects under {'.'.join(path)!r} have {start}. Read them as text with "
        f"`column_types={{{path[0]!r}: 'string'}}`, or give the column a `pyarrow.map_` type there."
    )


def _check_mixed(path: tuple[str, ...], place: Shape, scans: list[_Scan], origin: str) -> None:
    values = f"values such as {' and '.join(place.examples.values())}"
    as_text = f"`column_types={{{path[0]!r}: 'string'}}`"
    if not place.is_text:
        for scan in scans:
            scan.source.refuse_first_misfit(path[0])
        raise DataError(
            f"{origin}: {'.'.join(path)!r} has {values}, which no one type holds. To read the "
            f"column as text, pass {as_text}."
        )
    if place.counts[str] < sum(place.counts.values()) / 2:
        warn(
            f"{origin}: {'.'.join(path)!r} is read as text, because it has {values}. Write a "
            f"missing value as null. If it is text, pass {as_text}."
        )


def _check_is_no_wrapper(row: Shape, file: File) -> None:
    """A file that is one object may hold a whole table."""
    start = f"{file}, line 1: the file is a single object"
    else_one_row = "if the object is the one row, put it inside [ ]."
    for name, column in row.fields.items():
        if column.items is not None and dict in column.items.counts:
            raise DataError(
                f"{start}, with a list of objects under {name!r}. If those are the rows, pass "
                f"`records={name!r}`; {else_one_row}"
            )
    columns = list(row.fields.values())
    keys = {frozenset(column.fields) for column in columns}
    is_keyed = all(keys) and (len(keys) <= len(columns) / 2 or any("0" in own for own in keys))
    if is_keyed or row.fields.keys() >= {"columns", "data"}:
        raise DataError(
            f"{start}, which seems to hold a table by its columns or its ids. Save it with one "
            f"object for each row, as pandas does with `orient='records'`; {else_one_row}"
        )
