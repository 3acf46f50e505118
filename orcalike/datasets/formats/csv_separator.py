"""Works out what separates the columns of a delimited file, from its first lines."""

import collections
import dataclasses
import re
from typing import Self

from orcalike.datasets.formats.csv_dialect import WHITESPACE, Dialect, Record, records_of
from orcalike.datasets.formats.csv_header import numeric_columns, usual_width
from orcalike.errors import DataError
from orcalike.io.files import File

_SEPARATORS = "\t;,|"  # in order of preference, because text and numbers hold commas


def choose_separator(file: File, lines: list[str], dialect: Dialect) -> str:
    """The one that cuts the most records into an equal number of fields."""
    values = [line.strip() for line in lines if line.strip()]
    if not values:
        return ","
    one_name = len(values) > 1 and not set(values[0]) & set(_SEPARATORS)
    if one_name and all(re.fullmatch(r"-?[\d.]+(,\d+)?", value) for value in values[1:]):
        return ";"  # one column, with decimal commas
    scores = {separator: _agreement(lines, dialect, separator) for separator in _SEPARATORS}
    best = max(_SEPARATORS, key=scores.__getitem__)
    best = best if scores[best] > 0.5 or best in values[0] else ","
    usual = dataclasses.replace(dialect, separator=best, spaced=best != "\t")
    return _rare_separator(file, lines, usual, scores[best]) or best


def is_spaced(lines: list[str], dialect: Dialect) -> bool:
    """Whether most rows have a space after their first separator, and outside quotes."""
    if not any(f"{dialect.separator} " in line for line in lines):
        return False
    plain, spaced = (
        {x.first_line: x.cells[1] for x in records_of(lines, one) if any(x.cells[1:2])}
        for one in (dialect, dataclasses.replace(dialect, spaced=True))
    )
    # A header is often typed by hand, so it has no say.
    rows = [cell != spaced.get(line, cell) for line, cell in plain.items()][1:]
    return sum(rows) > len(rows) / 2


def _agreement(lines: list[str], dialect: Dialect, separator: str) -> float:
    """The fraction of the records that have the same number of fields, if that is more than one."""
    if not any(separator in line for line in lines):
        return 0
    spaced = dataclasses.replace(dialect, separator=separator, spaced=separator != "\t")
    score = _fraction_of_equal_width(records_of(lines, spaced))
    if score > 0.5:
        return score
    # Without quoting too, because a stray quote may swallow the rest of the sample.
    unquoted = records_of(lines, dataclasses.replace(spaced, quote=None), is_a_guess=True)
    return max(score, 0.99 * _fraction_of_equal_width(unquoted))


def _fraction_of_equal_width(records: list[Record]) -> float:
    widths = collections.Counter(len(record.cells) for record in records)
    agreeing = max((count for width, count in widths.items() if width > 1), default=0)
    return agreeing / max(len(records), 1)


def _rare_separator(file: File, lines: list[str], usual: Dialect, score: float) -> str | None:
    """Text holds these too, so they must explain the file better than the best usual one does."""
    values = [line for line in lines if line.strip()]
    is_aligned = all(re.search(r"\S  +\S", value) for value in values[1:] or values)
    has_rival = score > 0.5
    if score < 1 and (colons := _Trial.of("::", lines, usual)).has_columns:
        if colons.fraction == 1:
            return "::"
        if not has_rival and (colons.numeric or colons.first_width > 1):
            raise colons.question(file)
    if has_rival and not is_aligned:
        return None
    words = _Trial.of(WHITESPACE, lines, usual)
    if not words.has_columns or words.first_width == 1:  # which is the name of a single column
        return None
    is_numbers = words.numeric > words.width / 2
    if words.fraction == 1 and is_numbers:
        return (
            WHITESPACE if words.numeric > _Trial.of(usual.separator, lines, usual).numeric else None
        )
    is_table = words.numeric or (is_aligned and len(values) > 1)
    if not has_rival and (is_numbers or (is_table and words.first_width == words.width)):
        raise words.question(file)
    return None


@dataclasses.dataclass(frozen=True)
class _Trial:
    """The first lines, split at one separator."""

    separator: str
    fraction: float = 0  # of the records that have `width` fields
    width: int = 0
    first_width: int = 0
    numeric: int = 0  # columns
    example: str = ""

    @classmethod
    def of(cls, separator: str, lines: list[str], usual: Dialect) -> Self:
        spaced = usual.spaced and separator == usual.separator
        dialect = dataclasses.replace(usual, separator=separator, spaced=spaced)
        if not (records := records_of(lines, dialect, is_a_guess=True)):
            return cls(separator)
        width, numeric = usual_width(records), len(numeric_columns(records[1:] or records))
        example = str(next(x.cells[:6] for x in records if len(x.cells) == width))[:200]
        fraction = _fraction_of_equal_width(records)
        return cls(separator, fraction, width, len(records[0].cells), numeric, example)

    @property
    def has_columns(self) -> bool:
        return self.fraction > 0.5

    def question(self, file: File) -> DataError:
        raw = "r" * (self.separator == WHITESPACE)
        return DataError(
            f"{file}: the file may be one column of text, or {self.width} columns such as "
            f"{self.example}. Pass `separator={raw}'{self.separator}'` for the columns, or "
            "`separator=','` for the text."
        )
