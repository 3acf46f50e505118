"""Tells a quoted field with line breaks from rows that two stray quotes have joined."""

import re

from orcalike.datasets.formats.csv_dialect import Dialect
from orcalike.datasets.formats.csv_types import is_number

_ROWS_TO_KNOW_CATEGORIES = 20


def look_like_rows(lines: list[str], dialect: Dialect) -> bool:
    """Whether each line would be a row of the table if its unpaired quotes were ordinary text."""
    width, rows = len(dialect.names), []
    for line in filter(str.strip, lines):
        rows.append(cells := _cells(line.rstrip("\r\n"), dialect))
        if len(cells) < width:
            return False
    return all(_fits(0, row[0], dialect) and _fits(width - 1, row[-1], dialect) for row in rows[1:])


def _cells(line: str, dialect: Dialect) -> list[str]:
    quote, separator = dialect.quote, dialect.separator_pattern
    quoted = f"{quote}((?:[^{quote}]|{quote}{quote})*+){quote}"
    line = line.strip(" \t") if dialect.is_aligned else line
    cells = []
    for match in re.finditer(f"(?:{quoted}|(.*?))({separator}|\\Z)", line, re.DOTALL):
        cells.append(match[1] or match[2] or "")
        if not match[3]:
            break
    return cells


def _fits(position: int, cell: str, dialect: Dialect) -> bool:
    """False only where the column's other values say that this cannot be one of them."""
    known = [row[position].strip() for row in dialect.sample if row[position].strip()]
    value = cell.strip().strip('"')
    if not value or not known:
        return True
    if all(map(is_number, known)):
        return is_number(value)
    few_kinds = len(known) >= _ROWS_TO_KNOW_CATEGORIES and len(set(known)) <= len(known) // 10
    return not few_kinds or value in known
