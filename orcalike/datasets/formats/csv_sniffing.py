"""Works out a delimited file's dialect from its first lines, where no option settles it."""

import dataclasses
import re
from collections.abc import Sequence

from orcalike.datasets.formats import csv_header
from orcalike.datasets.formats.csv_dialect import (
    CsvOptions,
    Dialect,
    Record,
    TooManyFields,
    blanked,
    records_of,
)
from orcalike.datasets.formats.csv_separator import choose_separator, is_spaced
from orcalike.datasets.formats.text import encoding_of, open_text, read_line, too_wide
from orcalike.errors import DataError
from orcalike.io.files import File

_SAMPLE_LINES = 300
_SAMPLE_CHARACTERS = 4 * 2**20
_MAX_BLANK_LINES = 100_000


def sniff(file: File, options: CsvOptions) -> Dialect:
    """A file without a row gets a dialect without names."""
    encoding = encoding_of(file, options.encoding, options.separator and "LIBSVM")
    skipped = options.skip_rows or 0
    left_out = _line_numbers(file, encoding, options.skip_lines)
    lines = blanked(_first_lines(file, encoding, skipped), skipped + 1, left_out)
    separator = options.separator
    if lines and (declared := re.match(r'"?sep=(.)"?\s*$', lines[0], re.IGNORECASE)):  # Excel's
        separator, lines, skipped = separator or declared[1], lines[1:], skipped + 1

    quote = '"' if options.quote == "auto" else options.quote
    dialect = Dialect(encoding=encoding, separator=",", quote=quote, left_out=left_out)
    try:
        separator = separator or choose_separator(file, lines, dialect)
        dialect = dataclasses.replace(dialect, separator=separator)
        dialect = dataclasses.replace(dialect, spaced=is_spaced(lines, dialect))
        records = records_of(lines, dialect, skipped)
    except TooManyFields:
        raise too_wide(str(file)) from None
    return _with_table(file, dialect, records, options) if records else dialect


def _with_table(
    file: File, dialect: Dialect, records: list[Record], options: CsvOptions
) -> Dialect:
    titles, doubt = csv_header.count_titles(records, options)
    first, *rest = records = records[titles:]
    if options.header is None:
        csv_header.check_is_header(file, first, rest)
    has_header = options.header is not False
    width = len(first.cells) if has_header else csv_header.width_without_header(records)
    body = [r.cells for r in records[has_header:] if r.first_line == r.last_line]
    return dataclasses.replace(
        dialect,
        first_line=first.last_line + 1 if has_header else first.first_line,
        header=tuple(first.cells) if has_header else None,
        names=csv_header.distinct_names(first.cells if has_header else [""] * width),
        sample=tuple(tuple(cell[:100] for cell in row) for row in body if len(row) == width),
        quotes_fields=any(dialect.separator in cell for row in body for cell in row),
        doubt=doubt,
    )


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
            if not (line := read_line(text, file, number := number + 1)):
                break
            if number > skipped:
                lines.append("\r\n" if len(line) > 1000 and line.isspace() else line)
                size, filled = size + len(line), filled + (not line.isspace())
            if len(lines) - filled > _MAX_BLANK_LINES:
                if filled:
                    break
                raise DataError(
                    f"{file} starts with more than the limit of {_MAX_BLANK_LINES:,} empty lines. "
                    "Remove them, or pass `skip_rows`."
                )
    return lines
