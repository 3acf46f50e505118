"""Works out how a delimited file is written: its separator, and where its table starts."""

import collections
import csv
import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from orcalike.datasets.formats.csv_types import is_number
from orcalike.datasets.formats.text import MAX_CHARACTERS, detect_encoding, open_text, read_line
from orcalike.errors import ArgumentError, DataError
from orcalike.io.files import File

_SEPARATORS = "\t;,|"  # in order of preference, because text and numbers hold commas
_SAMPLE_LINES = 300
_SAMPLE_CHARACTERS = 4 * 2**20


@dataclass(frozen=True, kw_only=True)
class CsvOptions:
    """The arguments of `TabularDataset.from_delimited_files`."""

    separator: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    skip_lines: Sequence[int] = ()
    encoding: str | None = None
    decimal: str | None = None
    quote: str | None = "auto"
    multiline: bool | None = None
    null_values: tuple[str, ...] = ()
    bad_rows: str = "error"
    column_types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        choices = {
            "header": (None, True, False),
            "multiline": (None, True, False),
            "decimal": (None, ".", ","),
            "quote": ("auto", None, '"', "'"),
            "bad_rows": ("error", "skip", "pad"),
        }
        for name, allowed in choices.items():
            value = getattr(self, name)
            # By type too: pandas's `header=0` means the opposite of `False`.
            if not any(value == one and type(value) is type(one) for one in allowed):
                raise ArgumentError(f"`{name}` must be one of {allowed}, got {value!r}.")
        lines = self.skip_lines
        if not isinstance(lines, Sequence) or not all(type(n) is int and n for n in lines):
            raise ArgumentError(f"`skip_lines` must be a list such as [2, -1], got {lines!r}.")
        separator = self.separator
        if separator is not None and not (
            isinstance(separator, str) and len(separator) == 1 and separator not in "\r\n\"'"
        ):
            raise ArgumentError(f"`separator` must be one character, got {separator!r}.")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one delimited file is written, and where its rows start."""

    encoding: str
    separator: str
    quote: str | None
    backslashes: bool = False  # a quote inside quotes is written \" as Spark does, and not ""
    spaced: bool = False  # every separator is followed by spaces
    first_line: int = 1  # of the rows, counting from 1
    left_out: frozenset[int] = frozenset()  # lines that count as blank
    header: tuple[str, ...] | None = None
    names: tuple[str, ...] = ()
    sample: tuple[tuple[str, ...], ...] = ()  # rows that stand on one line

    def reader(self, lines: object, *, strict: bool) -> "csv._reader":  # type: ignore[name-defined]
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        return csv.reader(
            lines,  # type: ignore[arg-type]
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def is_unnamed(self, position: int) -> bool:
        return self.header is not None and not self.header[position].strip()


@dataclass(frozen=True)
class _Record:
    """The cells of one row, and the lines that it spans."""

    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def sniff(file: File, options: CsvOptions) -> Dialect:
    """A file without a row gets a dialect without names."""
    encoding = options.encoding or detect_encoding(file)
    skipped = options.skip_rows or 0
    left_out = _line_numbers(file, encoding, options.skip_lines)
    lines = blanked(_first_lines(file, encoding, skipped), skipped + 1, left_out)
    separator = options.separator
    if lines and (declared := re.match(r'"?sep=(.)"?\s*$', lines[0], re.IGNORECASE)):  # Excel's
        separator, lines, skipped = separator or declared[1], lines[1:], skipped + 1

    quote = '"' if options.quote == "auto" else options.quote
    dialect = Dialect(encoding=encoding, separator=separator or ",", quote=quote, left_out=left_out)
    if separator is None:
        dialect = dataclasses.replace(dialect, separator=_choose_separator(lines, dialect))
    records = _records(lines, dialect, skipped)
    if dialect.separator == " " or _is_spaced(records):
        dialect = dataclasses.replace(dialect, spaced=True)
        records = _records(lines, dialect, skipped)
    if not records:
        return dialect

    if options.skip_rows is None and options.header is not False:
        records = _without_titles(records)
    first = records[0]
    if options.header is None:
        _check_is_header(file, first, records[1:])
    has_header = options.header is not False
    width = len(first.cells)
    body = [r.cells for r in records[has_header:] if r.first_line == r.last_line]
    return dataclasses.replace(
        dialect,
        first_line=first.last_line + 1 if has_header else first.first_line,
        header=tuple(first.cells) if has_header else None,
        names=_distinct(first.cells if has_header else [""] * width),
        sample=tuple(tuple(cell[:100] for cell in row) for row in body if len(row) == width),
    )


def blanked(lines: list[str], first: int, left_out: frozenset[int]) -> list[str]:
    """Blank lines in place of those left out, so that all others keep their numbers."""
    return ["\r\n" if number in left_out else line for number, line in enumerate(lines, first)]


def _line_numbers(file: File, encoding: str, lines: Sequence[int]) -> frozenset[int]:
    number = last = 0
    if min(lines, default=0) < 0:
        with open_text(file, encoding) as text:
            while line := read_line(text, file, number := number + 1):
                last = last if line.isspace() else number
    return frozenset(line if line > 0 else last + 1 + line for line in lines)


def _first_lines(file: File, encoding: str, skipped: int) -> list[str]:
    lines: list[str] = []
    number = size = filled = 0
    with open_text(file, encoding) as text:
        while filled < _SAMPLE_LINES and (size < _SAMPLE_CHARACTERS or filled < 3):
            number += 1
            if not (line := read_line(text, file, number)):
                break
            if number > skipped:
                lines.append(line)
                size, filled = size + len(line), filled + (not line.isspace())
    return lines


def _records(lines: list[str], dialect: Dialect, skipped: int = 0) -> list[_Record]:
    """Those that are not blank."""
    reader = dialect.reader(lines, strict=False)
    records, last = [], skipped
    try:
        for cells in reader:
            records.append(_Record(last + 1, last := skipped + reader.line_num, cells))
    except csv.Error:
        pass  # reading the rows says what is wrong, and where
    return [record for record in records if record.filled]


def _choose_separator(lines: list[str], dialect: Dialect) -> str:
    """The one that cuts the most records into an equal number of fields."""
    values = [line.strip() for line in lines if line.strip()]
    one_name = len(values) > 1 and not set(values[0]) & set(_SEPARATORS)
    if one_name and all(re.fullmatch(r"-?[\d.]+(,\d+)?", value) for value in values[1:]):
        return ";"  # one column, with decimal commas

    def agreement(separator: str) -> float:
        spaced = dataclasses.replace(dialect, separator=separator, spaced=separator != "\t")
        scores = [0.0]
        # Without quoting too, because a stray quote may swallow the rest of the sample.
        for candidate in (spaced, dataclasses.replace(spaced, quote=None)):
            widths = collections.Counter(len(r.cells) for r in _records(lines, candidate))
            agreeing = max((count for width, count in widths.items() if width > 1), default=0)
            scores.append(agreeing / max(widths.total(), 1) * (1 if candidate.quote else 0.99))
            if scores[-1] > 0.5:
                break
        return max(scores)

    best = max(_SEPARATORS, key=agreement)
    return best if agreement(best) > 0.5 or best in (values or [""])[0] else ","


def _is_spaced(records: list[_Record]) -> bool:
    rows = [record.cells for record in records if len(record.cells) > 1]
    spaced = [row[1].startswith(" ") for row in rows if row[1]]
    return len(spaced) > 1 and spaced[0] and sum(spaced) > len(spaced) / 2


def _numeric_columns(records: list[_Record]) -> list[int]:
    numbers: collections.Counter[int] = collections.Counter()
    for record in records:
        for position, cell in enumerate(record.cells):
            if cell.strip():
                numbers[position] += 1 if is_number(cell) else -1
    return [position for position, balance in numbers.items() if balance > 0]


def _without_titles(records: list[_Record]) -> list[_Record]:
    """Drops leading lines that fill far fewer cells than the table, or stand apart from it."""
    widths = collections.Counter(len(record.cells) for record in records)
    width = max(widths, key=lambda width: (widths[width], width))
    # The fullest, since rows may have empty cells and a header has none.
    usual = sorted(record.filled for record in records)[len(records) * 3 // 4]
    while len(records) > 1:
        first, second = records[:2]
        numeric = _numeric_columns(records[2:])
        next_is_header = len(second.cells) == width and not any(
            is_number(second.cells[position]) for position in numeric if position < width
        )
        names_an_index = len(first.cells) == width and not first.cells[0].strip() and width == 2
        sparse = first.filled < usual and first.filled <= max(usual // 2, 1) and not names_an_index
        apart = second.first_line > first.last_line + 1
        if not sparse and not (numeric and next_is_header and (apart or len(first.cells) != width)):
            break
        records = records[1:]
    return records


def _check_is_header(file: File, first: _Record, body: list[_Record]) -> None:
    cells = [cell.strip() for cell in first.cells]
    numeric = [cells[n] for n in _numeric_columns(body or [first]) if n < len(cells) and cells[n]]
    counts_up = len(numeric) > 1 and numeric == [str(n) for n in range(len(numeric))]  # pandas
    looks_like_data = numeric and all(map(is_number, numeric)) and not counts_up
    # In a table of text, a row gives itself away by a value that its column repeats.
    if not numeric:
        looks_like_data = any(
            cell
            and sum(row.cells[n : n + 1] == [cell] for row in body if row.cells != first.cells) > 1
            for n, cell in enumerate(cells)
        )
    if looks_like_data:
        raise DataError(
            f"{file}, line {first.first_line}: {first.cells[:6]} looks like a row of data, not "
            "like column names. Pass `header=False` if the file has no header, or `header=True` "
            "if these are the names; `skip_rows` says how many lines stand above the table."
        )


def _distinct(cells: list[str]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, start=1):
        name = base = cell.strip() or f"column_{position}"
        copies = 1
        while name in names:
            copies += 1
            name = f"{base}_{copies}"
        names[name] = None
    return tuple(names)
