"""CSV, TSV and the like: a scan that learns each column's type, and then typed reading."""

import contextlib
import dataclasses
import functools
import re
import unicodedata
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from orcalike.datasets.formats.csv_dialect import CsvOptions, Dialect
from orcalike.datasets.formats.csv_rows import MalformedRow, read_rows
from orcalike.datasets.formats.csv_sniffing import sniff
from orcalike.datasets.formats.csv_types import READINGS, Profile, convert, is_number, profiles_of
from orcalike.datasets.formats.scanning import FilePart, PartScanner, cut, read_tasks, scan_files
from orcalike.datasets.lazy_table import LazyTable, conform, with_types
from orcalike.errors import DataError, warn
from orcalike.io.files import File
from orcalike.utils.checks import listing

_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
_AMOUNT = re.compile(r"[-(]?[$€£¥₹]? ?\d[\d., ]*([$€£¥₹%)]|-)?")


@dataclass
class _Scan:
    """What a first reading of a file, or of a part of one, has shown."""

    file: File
    dialect: Dialect
    profiles: dict[str, Profile] = field(default_factory=dict)
    rows: dict[FilePart, int] = field(default_factory=dict)
    line_of_totals: int | None = None
    maybe_merged: int | None = None

    def merge(self, later: "_Scan") -> None:
        for name, profile in later.profiles.items():
            self.profiles.setdefault(name, Profile()).merge(profile)
        for part, rows in later.rows.items():
            self.rows[part] = self.rows.get(part, 0) + rows
            self.line_of_totals = later.line_of_totals if rows else self.line_of_totals
        self.maybe_merged = self.maybe_merged or later.maybe_merged

    def doubts(self) -> dict[str, str]:
        """By their kind."""
        doubts = {"start": self.dialect.doubt} if self.dialect.doubt else {}
        if self.line_of_totals:
            doubts["totals"] = (
                f"line {self.line_of_totals}: the last row looks like a row of totals, and is read "
                "as data. To leave it out, pass `skip_lines=[-1]`."
            )
        if self.maybe_merged:
            doubts["quotes"] = (
                f"line {self.maybe_merged}: a quoted field holds lines that look like rows, and is "
                "read as one value. If that is right, pass `multiline=True`; otherwise remove the "
                "stray quotes."
            )
        return {kind: f"{self.file}, {doubt}" for kind, doubt in doubts.items()}


def scan_delimited(files: list[File], options: CsvOptions) -> LazyTable:
    scans = scan_files(functools.partial(_scan, options=options), files)
    scans = [scan for scan in scans if scan.profiles]
    if not scans:
        raise DataError(f"{files[0]} is empty: it has no header and no row.")
    for scan in scans[1:]:
        _check_same_columns(scans[0], scan)
    for doubt in ChainMap(*(scan.doubts() for scan in scans)).values():  # the first of each kind
        warn(doubt)
    readings = [_readings(scan, options) for scan in scans]
    types = {
        name: _column_type(name, scans, readings, warns=name not in options.column_types)
        for name in scans[0].profiles
    }
    # The scan has looked for stray quotes, so the tasks need no sample to do so.
    checked, tasks = dataclasses.replace(options, multiline=True), []
    for scan, reading in zip(scans, readings, strict=True):
        dialect = dataclasses.replace(scan.dialect, sample=())
        read = functools.partial(_read, scan.file, dialect, checked, reading)
        tasks += read_tasks(scan.file, scan.rows, read)
    return LazyTable(with_types(pa.schema(types), options.column_types), tuple(tasks))


def _scan(file: File, scanner: PartScanner, options: CsvOptions) -> _Scan:
    dialect = sniff(file, options)
    if not dialect.names:
        return _Scan(file, dialect)
    try:
        return _scan_as(file, scanner, dialect, options)
    except MalformedRow as first_error:
        for other in _other_dialects(file, dialect, options):
            with contextlib.suppress(MalformedRow):
                return _scan_as(file, scanner, other, options)
        raise DataError(str(first_error)) from None


def _other_dialects(file: File, dialect: Dialect, options: CsvOptions) -> Iterator[Dialect]:
    if options.quote == "auto":
        yield dataclasses.replace(dialect, backslashes=True)
        # Most programs that write these separators do not quote at all.
        if dialect.separator in ("\t", "::"):
            yield sniff(file, dataclasses.replace(options, quote=None))


def _scan_as(file: File, scanner: PartScanner, dialect: Dialect, options: CsvOptions) -> _Scan:
    parts = cut(file, dialect.encoding, dialect.quote, dialect.first_line)
    whole = _Scan(file, dialect, {name: Profile() for name in dialect.names})
    for scan in scanner(functools.partial(_scan_part, file, dialect, options), parts):
        whole.merge(scan)
    # What a separator at the end of each line leaves behind is no column.
    whole.profiles = {
        name: profile
        for position, (name, profile) in enumerate(whole.profiles.items())
        if profile.values or profile.null_words or not dialect.is_unnamed(position)
    }
    return whole


def _scan_part(file: File, dialect: Dialect, options: CsvOptions, part: FilePart) -> _Scan:
    scan = _Scan(file, dialect, rows={part: 0})
    for rows in filter(lambda rows: len(rows.lines), read_rows(file, dialect, options, part)):
        profiles = profiles_of(rows.table, rows.lines, options.null_values)
        totals = int(rows.lines[-1]) if _ends_with_totals(rows.table) else None
        named = dict(zip(dialect.names, profiles, strict=True))
        scan.merge(_Scan(file, dialect, named, {part: len(rows.lines)}, totals, rows.maybe_merged))
    return scan


def _ends_with_totals(table: pa.Table) -> bool:
    cells = [cell for column in table.columns if (cell := column[-1].as_py().strip())]
    is_label = _TOTALS.fullmatch(cells[0]) is not None
    return is_label and len(cells) > 1 and all(map(is_number, cells[1:]))


def _check_same_columns(first: _Scan, other: _Scan) -> None:
    for one, another in ((first, other), (other, first)):
        names = set(another.dialect.names)
        if missing := [name for name in one.profiles if name not in names]:
            raise DataError(
                f"{another.file} lacks the columns {listing(missing)}, which {one.file} has; its "
                f"own are {listing(another.profiles)}. Read files with other columns as another "
                "dataset, by a narrower glob."
            )


def _readings(scan: _Scan, options: CsvOptions) -> dict[str, str | None]:
    """1.234 and 1,234 can be read two ways. Other columns of the file may settle which."""
    certain = {mark for p in scan.profiles.values() if len(p.marks) == 1 for mark in p.marks}
    readings = {}
    for name, profile in scan.profiles.items():
        mark = options.decimal
        as_text = options.column_types.get(name) in (pa.string(), pa.large_string())
        if mark is None and len(profile.marks) == 2 and profile.with_mark and not as_text:
            line, value = profile.with_mark
            if len(certain) == 1:
                (mark,) = certain
            elif "." in value and scan.dialect.separator != ";" and not certain:
                mark = "."
            else:
                raise DataError(
                    f"{scan.file}, line {line}: {value!r} in column {name!r} may have a decimal "
                    "mark or a thousands mark. Pass `decimal='.'` or `decimal=','`."
                )
        readings[name] = profile.reading(mark)
    return readings


def _column_type(
    name: str, scans: list[_Scan], readings: list[dict[str, str | None]], *, warns: bool
) -> pa.DataType:
    filled = [
        (scan, reading[name])
        for scan, reading in zip(scans, readings, strict=True)
        if name in scan.profiles and scan.profiles[name].values
    ]
    kinds = {READINGS[reading][2] if reading else pa.string() for _, reading in filled}
    if kinds == {pa.int64(), pa.float64()}:
        return pa.float64()
    if len(kinds) == 1 and kinds != {pa.string()}:
        return kinds.pop()
    profiles = [(scan.file, scan.profiles[name]) for scan, _ in filled]
    mostly_numbers = sum(p.numbers for _, p in profiles) > sum(p.values for _, p in profiles) / 2
    odd = [(file, p.not_a_number) for file, p in profiles if p.not_a_number]
    if not warns or not odd:
        return pa.string()
    file, (line, value) = odd[0]
    start = f"{file}, line {line}: column {name!r} is read as text because of {value!r}."
    as_text = f"If it is text, pass `column_types={{{name!r}: 'string'}}`."
    if _AMOUNT.fullmatch(unicodedata.normalize("NFKC", value)) and value.count(".") < 2:
        warn(f"{start} Save its numbers plainly, without currency, percent or brackets. {as_text}")
    elif mostly_numbers:
        warn(
            f"{start} If that means a missing value, pass `null_values=[{value!r}]`; if the line "
            f"is not a row, `skip_lines=[{line}]`. {as_text}"
        )
    return pa.string()


def _read(
    file: File,
    dialect: Dialect,
    options: CsvOptions,
    readings: dict[str, str | None],
    part: FilePart,
    schema: pa.Schema,
) -> Iterator[pa.Table]:
    for rows in read_rows(file, dialect, options, part):
        columns = {}
        for name, kind in zip(schema.names, schema.types, strict=True):
            reading = None if kind in (pa.string(), pa.large_string()) else readings.get(name)
            try:
                columns[name] = convert(rows.table[name], reading, options.null_values)
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"{file} has changed since the dataset first read it ({error}). Create the "
                    "dataset again."
                ) from None
        yield conform(pa.table(columns), schema, file)
