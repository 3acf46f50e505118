"""Works out what separates the columns of a delimited file, from its first lines."""

import collections
import dataclasses
import re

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
    # Text holds these too, so they must explain the file better than any usual one does.
    is_aligned = all(re.search(r"\S  +\S", value) for value in values[1:] or values)
    for rare in ("::", WHITESPACE):
        if scores[best] < 1 or (rare == WHITESPACE and is_aligned):
            other = dataclasses.replace(dialect, separator=rare)
            usual = dataclasses.replace(dialect, separator=best, spaced=best != "\t")
            if _explains_better(file, lines, other, usual, scores[best] > 0.5, is_aligned):
                return rare
    return best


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
    """The share of the records that have the same number of fields, if that is more than one."""
    if not any(separator in line for line in lines):
        return 0
    spaced = dataclasses.replace(dialect, separator=separator, spaced=separator != "\t")
    score = _share_of_equal_width(records_of(lines, spaced))
    if score > 0.5:
        return score
    # Without quoting too, because a stray quote may swallow the rest of the sample.
    unquoted = records_of(lines, dataclasses.replace(spaced, quote=None), is_a_guess=True)
    return max(score, 0.99 * _share_of_equal_width(unquoted))


def _share_of_equal_width(records: list[Record]) -> float:
    widths = collections.Counter(len(record.cells) for record in records)
    agreeing = max((count for width, count in widths.items() if width > 1), default=0)
    return agreeing / max(len(records), 1)


def _explains_better(
    file: File, lines: list[str], rare: Dialect, usual: Dialect, has_rival: bool, is_aligned: bool
) -> bool:
    """Asks for `separator` where the only other reading is one column of what looks like rows."""
    records = records_of(lines, rare, is_a_guess=True)
    share = _share_of_equal_width(records)
    if share <= 0.5:
        return False
    width, first, numeric = (
        usual_width(records),
        records[0].cells,
        len(numeric_columns(records[1:] or records)),
    )
    is_words = rare.separator == WHITESPACE
    if len(first) == 1 and (is_words or not numeric):  # the name of a single column
        return False
    if share == 1 and (not is_words or (numeric > width / 2 and (is_aligned or not has_rival))):
        rival = records_of(lines, usual)
        return not is_words or numeric > len(numeric_columns(rival[1:] or rival))
    has_a_header = len(first) == width and (numeric or (is_aligned and len(records) > 1))
    if has_rival or not (not is_words or numeric > width / 2 or has_a_header):
        return False
    row = next(record for record in records if len(record.cells) == width)
    raise DataError(
        f"{file}: the file may be one column of text, or {width} columns such as "
        f"{str(row.cells[:6])[:200]}. Pass `separator={'r' * is_words}'{rare.separator}'` for "
        "the columns, or `separator=','` for the text."
    )
