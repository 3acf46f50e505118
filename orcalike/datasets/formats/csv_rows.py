"""Cuts a delimited file into tables of text, and notices rows that a stray quote would merge."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
from packaging.version import Version

from orcalike.datasets.formats.csv_dialect import CsvOptions, Dialect, TooManyFields, blanked
from orcalike.datasets.formats.csv_quotes import look_like_rows
from orcalike.datasets.formats.scanning import WHOLE, FilePart
from orcalike.datasets.formats.text import (
    MAX_CHARACTERS,
    count_line_ends,
    open_text,
    read_line,
    too_long,
    too_wide,
)
from orcalike.errors import DataError
from orcalike.io.files import File
from orcalike.utils.checks import counted
from orcalike.utils.grouping import widening

_BLOCK_CHARACTERS = 4 * 2**20
_MAX_LINES_IN_A_ROW = 1_000_000
_UNIT_SEPARATOR = "\x1f"
_LINES_TO_CLOSE_A_QUOTE = 100
# Before version 20, Arrow writes past the end of a buffer when a row has too many fields.
_ARROW_OVERFLOWS = Version(pa.__version__).major < 20


class MalformedRow(DataError):
    """The file may be readable with other rules for quotes."""


@dataclass(frozen=True)
class TextRows:
    """Rows whose cells are still text."""

    table: pa.Table
    lines: np.ndarray  # where each row starts
    maybe_merged: int | None = None  # the line of a row whose own lines look like rows


def read_rows(
    file: File, dialect: Dialect, options: CsvOptions, part: FilePart = WHOLE
) -> Iterator[TextRows]:
    size = _BLOCK_CHARACTERS * widening(len(dialect.names))
    with open_text(file, dialect.encoding, part) as text:
        for number in range(part.first_line, dialect.first_line):
            read_line(text, file, number)
        parser = _Parser(file, text, dialect, options)
        parser.line = max(parser.line, part.first_line)
        while block := text.read(size):
            block += read_line(text, file, parser.line + count_line_ends(block))
            if dialect.quote and block.count(dialect.quote) % 2:
                number = parser.line + count_line_ends(block)
                block += "".join(_up_to_closing_quote(text, file, dialect.quote, number))
            if dialect.left_out:
                block = "".join(blanked(_lines_of(block), parser.line, dialect.left_out))
            yield _without_filler(parser.parse(block), dialect)


def _up_to_closing_quote(text: TextIO, file: File, quote: str, first: int) -> Iterator[str]:
    """Arrow cannot take a block that ends inside a field."""
    for number in range(first, first + _LINES_TO_CLOSE_A_QUOTE):
        yield (line := read_line(text, file, number))
        if line.count(quote) % 2 or len(line) > _BLOCK_CHARACTERS // _LINES_TO_CLOSE_A_QUOTE:
            return


def _lines_of(block: str) -> list[str]:
    return io.StringIO(block, newline="").readlines()  # `splitlines` knows too many line ends


class _Parser:
    """Parses one block of a file after another, and keeps count of the lines."""

    def __init__(self, file: File, text: TextIO, dialect: Dialect, options: CsvOptions) -> None:
        self._file, self._text, self._dialect, self._options = file, text, dialect, options
        self._width = len(dialect.names)
        self.line = dialect.first_line  # the next one to be parsed
        self._maybe_merged: int | None = None

    def parse(self, block: str) -> TextRows:
        rows = self._parse_with_arrow(block) or self._parse_with_python(block)
        return replace(rows, maybe_merged=self._maybe_merged)

    def _parse_with_arrow(self, block: str) -> TextRows | None:
        """Many times faster, but it cannot name a line, so anything odd is left to Python."""
        dialect, separator, content = self._dialect, self._dialect.separator, block.encode()
        quote = dialect.quote if dialect.quote and dialect.quote in block else None
        if dialect.spaced or dialect.is_aligned:
            return None
        if len(separator.encode()) > 1:  # Arrow splits at one byte
            if quote or _UNIT_SEPARATOR in block:
                return None
            separator = _UNIT_SEPARATOR
            content = block.replace(dialect.separator, separator).encode()
        if quote and not _is_well_quoted(content, dialect):
            return None
        if _ARROW_OVERFLOWS and _most_fields(content, separator, quote) > self._width:
            return None
        rules = {"delimiter": separator, "quote_char": quote or False}
        try:
            table = pacsv.read_csv(
                pa.BufferReader(content),
                pacsv.ReadOptions(column_names=dialect.names, block_size=len(content) + 1),
                pacsv.ParseOptions(**rules, newlines_in_values=bool(quote)),
                pacsv.ConvertOptions(column_types=dict.fromkeys(dialect.names, pa.string())),
            )
        except ValueError:
            return None
        count = count_line_ends(block) + (block[-1] not in "\r\n")
        spans = np.ones(table.num_rows, int)  # the lines of each row
        for column in table.columns if quote and table.num_rows != count else ():
            spans += pc.count_substring_regex(column, "\r\n|\r|\n").to_numpy()
        if spans.sum() != count:
            return None
        starts = np.cumsum(spans) - spans
        if table.num_rows != count and not self._options.multiline:
            lines = _lines_of(block)
            for start, span in np.c_[starts, spans][spans > 1].tolist():
                self._check_not_merged(lines[start : start + span], self.line + start)
        self.line += count
        return TextRows(table, starts + self.line - count)

    def _parse_with_python(self, block: str) -> TextRows:
        pending = _lines_of(block)[::-1]
        raw: list[str] = []

        def lines() -> Iterator[str]:
            # A quoted field may go on past the end of the block.
            size = 0
            while line := (
                pending.pop() if pending else read_line(self._text, self._file, self.line)
            ):
                size = size + len(line) if raw else len(line)
                if size > MAX_CHARACTERS or len(raw) == _MAX_LINES_IN_A_ROW:
                    raise self._never_closed(len(raw))
                raw.append(line)
                yield self._with_doubled_quotes(line) if self._dialect.backslashes else line

        reader = self._dialect.split(lines(), strict=True)
        rows, starts = [], []
        while pending:
            try:
                cells = next(reader)
            except csv.Error as error:
                raise self._bad_quote(error) from None
            if len(raw) > 1:
                self._check_not_merged(raw, self.line)
            if len(cells) == self._width or (cells := self._mended(cells)):
                rows.append(cells)
                starts.append(self.line)
            self.line += len(raw)
            raw.clear()
        columns = list(zip(*rows, strict=True)) or [()] * self._width
        arrays = [pa.array(column, pa.string()) for column in columns]
        if self._dialect.spaced:
            arrays = [pc.utf8_rtrim(array, " ") for array in arrays]
        return TextRows(pa.table(arrays, names=self._dialect.names), np.array(starts, np.int64))

    def _with_doubled_quotes(self, line: str) -> str:
        if '"' not in line:
            return line
        return re.sub(r'\\([\\"])', lambda match: '""' if match[1] == '"' else "\\", line)

    def _mended(self, cells: list[str]) -> list[str]:
        """The row at the table's width, or nothing where it is to be left out."""
        width, bad_rows = self._width, self._options.bad_rows
        if not "".join(cells).strip(" \t\x1a\ufeff"):  # DOS ends a file with Ctrl-Z
            return []
        if len(cells) > width and not "".join(cells[width:]).strip():
            return cells[:width]
        missing = range(len(cells), width)
        if missing and (bad_rows == "pad" or all(map(self._dialect.is_unnamed, missing))):
            return cells + [""] * len(missing)
        if bad_rows == "skip":
            return []
        raise MalformedRow(
            f"{self._file}, line {self.line}: {counted(len(cells), 'field')} where the table has "
            f"{width}, split at {self._dialect.separator!r}: {str(cells)[:200]}. Pass "
            f"`bad_rows='skip'` to leave such rows out{', or `pad` to fill them' * bool(missing)}; "
            "or set `separator`, `skip_rows`, `skip_lines` or `quote=None`."
        )

    def _never_closed(self, lines: int) -> DataError:
        return MalformedRow(
            f"{self._file}, line {self.line}: a quote is open after {counted(lines, 'line')}. "
            f"The limit for a row is {_MAX_LINES_IN_A_ROW:,} lines and {MAX_CHARACTERS:,} "
            "characters. Close the quote, or pass `quote=None` if quotes are ordinary text."
        )

    def _bad_quote(self, error: csv.Error) -> DataError:
        if isinstance(error, TooManyFields):
            return too_wide(f"{self._file}, line {self.line}")
        if "field limit" in str(error):
            return too_long(self._file, self.line)
        return MalformedRow(
            f"{self._file}, line {self.line}: a field opens with a quote that does not close at "
            "the end of a field. If quotes are ordinary text in this file, pass `quote=None`; "
            'otherwise write a quote inside a quoted field twice ("").'
        )

    def _check_not_merged(self, raw: list[str], line: int) -> None:
        """Two stray quotes make valid CSV of the rows between them."""
        multiline = self._options.multiline
        if multiline or (multiline is None and not look_like_rows(raw, self._dialect)):
            return
        if multiline is None and self._dialect.quotes_fields:
            self._maybe_merged = self._maybe_merged or line
            return
        raise DataError(
            f"{self._file}, line {line}: a quoted field runs on to line "
            f"{line + len(raw) - 1}, and would join what may be separate rows. Pass "
            "`multiline=True` if the line breaks belong to the field, or `quote=None` if quotes "
            "are ordinary text."
        )


def _quoted_field(quote: str | None) -> str:
    return f"{quote}([^{quote}]|{quote}{quote})*{quote}"


def _is_well_quoted(content: bytes, dialect: Dialect) -> bool:
    """Arrow accepts text after a closing quote, where a stray quote may have swallowed rows."""
    quote, ends = dialect.quote, rf"\x{{{ord(dialect.separator):x}}}\r\n"
    field = f"({_quoted_field(quote)}|[^{quote}{ends}][^{ends}]*)?"
    matches = pc.match_substring_regex(pa.scalar(content), f"^{field}([{ends}]{field})*$")
    return not dialect.backslashes and matches.as_py()


def _most_fields(content: bytes, separator: str, quote: str | None) -> int:
    """Of any row. The content must be well quoted."""
    if quote:
        quoted = rf"(^|[\x{{{ord(separator):x}}}\r\n]){_quoted_field(quote)}"
        content = pc.replace_substring_regex(pa.scalar(content), quoted, r"\1").as_py()
    return 1 + max((line.count(ord(separator)) for line in content.splitlines()), default=0)


def _without_filler(rows: TextRows, dialect: Dialect) -> TextRows:
    """Drops rows of empty cells, and the header where joined files repeat it."""
    table = rows.table
    empty = np.ones(table.num_rows, bool)
    repeated = np.full(table.num_rows, dialect.header is not None and len(dialect.names) > 1)
    for position, column in enumerate(table.columns):
        if not empty.any() and not repeated.any():
            return rows
        cells = pc.utf8_trim(column, " \t\ufeff")
        empty &= pc.equal(cells, "").to_numpy()
        if dialect.header is not None:
            repeated &= pc.equal(cells, dialect.header[position].strip()).to_numpy()
    keep = ~(empty | repeated)
    return replace(rows, table=table.filter(keep), lines=rows.lines[keep])
