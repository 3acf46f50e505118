"""Decides from all of a text column's values what type it has, and converts it."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Missing values in a column of numbers. In a column of text they are text: NA is Namibia.
_NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N")
_SPACES = " \u00a0\u202f'\u2019"  # which some countries put between thousands
_NOTHING = pa.scalar(None, pa.string())
_SIGN = "[-+\u2212]?"
_DIGITS = "(0|[1-9][0-9]{0,18})"  # so 007 and 30-digit ids are text


def _whole(group_marks: str) -> str:
    return rf"{_SIGN}({_DIGITS}|[1-9][0-9]{{0,2}}([{group_marks}][0-9]{{3}})+)"


def _real(mark: str, group_marks: str) -> str:
    long_with_fraction = rf"{_SIGN}[1-9][0-9]*[{mark}][0-9]*"
    plain = rf"{_whole(group_marks)}([{mark}][0-9]*)?|{_SIGN}[{mark}][0-9]+|{long_with_fraction}"
    return rf"({plain})([eE][-+]?[0-9]+)?|{_SIGN}(?i:inf|infinity)"


# The ways to read a column: each one's pattern, its decimal mark and its type.
READINGS = {
    "integer": (_whole(_SPACES), None, pa.int64()),
    "point integer": (_whole("," + _SPACES), ".", pa.int64()),
    "comma integer": (_whole("." + _SPACES), ",", pa.int64()),
    "point": (_real(".", "," + _SPACES), ".", pa.float64()),
    "comma": (_real(",", "." + _SPACES), ",", pa.float64()),
    "boolean": ("(?i:true|false)", None, pa.bool_()),
}
_ANY_NUMBER = rf"{READINGS['point'][0]}|{READINGS['comma'][0]}|[0-9]+"


def is_number(cell: str) -> bool:
    return re.fullmatch(_ANY_NUMBER, cell.strip()) is not None


def is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not is_number(cell) and cell.strip() not in _NULL_WORDS


@dataclass
class Profile:
    """What one column's values allow. Examples are a line number and a value."""

    readings: list[str] = field(default_factory=lambda: list(READINGS))
    values: int = 0
    null_words: int = 0
    numbers: int = 0
    with_mark: tuple[int, str] | None = None
    not_a_number: tuple[int, str] | None = None

    def merge(self, later: "Profile") -> None:
        self.readings = [name for name in self.readings if name in later.readings]
        self.values += later.values
        self.null_words += later.null_words
        self.numbers += later.numbers
        self.with_mark = self.with_mark or later.with_mark
        self.not_a_number = self.not_a_number or later.not_a_number

    @property
    def marks(self) -> set[str]:
        """The decimal marks with which the column can be read, if it holds a point or comma."""
        marks = {READINGS[name][1] for name in self.readings}
        return {mark for mark in marks if mark} if self.with_mark else set()

    def reading(self, mark: str | None) -> str | None:
        """The narrowest that agrees with this decimal mark, or `None` for text."""
        allowed = (None, mark) if mark and self.with_mark else (None, ".", ",")
        return next((name for name in self.readings if READINGS[name][1] in allowed), None)


def profiles_of(table: pa.Table, lines: np.ndarray, null_values: tuple[str, ...]) -> list[Profile]:
    """Takes all columns in one array, because compiling a pattern costs as much as many rows."""
    chunks = [chunk for column in table.columns for chunk in column.chunks]
    cells = pc.utf8_trim_whitespace(pa.concat_arrays([pa.array([], pa.string()), *chunks]))
    shape = table.num_columns, table.num_rows
    blank, word = (_is_in(cells, x).reshape(shape) for x in (("", *null_values), _NULL_WORDS))
    columns = _Columns(cells, ~blank & ~word, lines)

    # The cheap case first: plain whole numbers fit every numeric reading.
    plain = columns.all_match(f"-?{_DIGITS}", columns.counts > 0)
    fits = {}
    for name, (pattern, _, kind) in READINGS.items():
        known = (columns.counts == 0) | (plain & (kind != pa.bool_()))
        fits[name] = known | columns.all_match(pattern, ~known & ~plain)
    readable = np.any(list(fits.values()), axis=0)
    readable[
        [n for n in columns.with_long_cells(fits["integer"]) if _overflows(table[n], null_values)]
    ] = False
    marked, odd = (
        columns.matching("[.,]", readable & ~plain),
        columns.failing(_ANY_NUMBER, ~readable),
    )
    null_words = (word & ~blank).sum(axis=1)
    return [
        Profile(
            readings=[name for name in READINGS if readable[n] and fits[name][n]],
            values=int(columns.counts[n]),
            null_words=int(null_words[n]),
            numbers=int(columns.counts[n] - odd[n].sum()),
            with_mark=columns.first(n, marked[n]),
            not_a_number=columns.first(n, odd[n]),
        )
        for n in range(table.num_columns)
    ]


class _Columns:
    """The cells of a block, column after column. Its masks have one row for each column."""

    def __init__(self, cells: pa.Array, present: np.ndarray, lines: np.ndarray) -> None:
        self._cells, self._present, self._lines = cells, present, lines
        self.counts = present.sum(axis=1)

    def all_match(self, pattern: str, columns: np.ndarray) -> np.ndarray:
        """Which of these columns have only such values. The first rules most others out."""
        firsts = np.zeros_like(self._present)
        firsts[columns, self._present[columns].argmax(axis=1)] = True
        likely: Any = self._search(f"^({pattern})$", firsts).any(axis=1)
        return likely & ~self.failing(pattern, likely).any(axis=1)

    def failing(self, pattern: str, columns: np.ndarray) -> np.ndarray:
        return self._present & columns[:, None] & ~self.matching(f"^({pattern})$", columns)

    def matching(self, pattern: str, columns: np.ndarray) -> np.ndarray:
        return self._search(pattern, self._present & columns[:, None])

    def with_long_cells(self, columns: np.ndarray) -> list[int]:
        lengths = pc.binary_length(self._cells).to_numpy().reshape(self._present.shape)
        return np.flatnonzero(columns & (lengths.max(axis=1) >= len(str(2**63)))).tolist()

    def first(self, column: int, mask: np.ndarray) -> tuple[int, str] | None:
        if not mask[row := int(mask.argmax())]:
            return None
        return int(self._lines[row]), self._cells[column * len(mask) + row].as_py()[:100]

    def _search(self, pattern: str, among: np.ndarray) -> np.ndarray:
        found = np.zeros_like(among)
        if among.any():
            matches = pc.match_substring_regex(self._cells.filter(among.ravel()), pattern)
            found[among] = matches.to_numpy(zero_copy_only=False)
        return found


def _overflows(column: pa.ChunkedArray, null_values: tuple[str, ...]) -> bool:
    """A whole number past 64 bits is an id, which a float would round."""
    try:
        convert(column, "integer", null_values)
    except pa.ArrowInvalid:
        return True
    return False


def convert(column: pa.ChunkedArray, reading: str | None, null_values: tuple[str, ...]) -> pa.Array:
    if reading is None:
        missing = pc.equal(column, "")
        if null_values:
            named = pc.is_in(pc.utf8_trim_whitespace(column), _as_array(null_values))
            missing = pc.or_(missing, named)
        return pc.if_else(missing, _NOTHING, column)
    _, mark, kind = READINGS[reading]
    cells = pc.utf8_trim_whitespace(column)
    cells = pc.if_else(
        pc.is_in(cells, _as_array(("", *_NULL_WORDS, *null_values))), _NOTHING, cells
    )
    if reading == "boolean":
        return pc.utf8_lower(cells).cast(kind)
    if mark != ",":
        try:
            return cells.cast(kind)
        except pa.ArrowInvalid:
            pass
    group_mark = {".": ",", ",": ".", None: ""}[mark]
    cells = pc.replace_substring_regex(cells, f"^[+]|[{group_mark}{_SPACES}]", "")
    cells = pc.replace_substring(cells, "\u2212", "-")
    return (pc.replace_substring(cells, ",", ".") if mark == "," else cells).cast(kind)


def _is_in(cells: pa.Array, words: tuple[str, ...]) -> np.ndarray:
    return pc.is_in(cells, _as_array(words)).to_numpy(zero_copy_only=False)


@functools.lru_cache(16)
def _as_array(words: tuple[str, ...]) -> pa.Array:
    return pa.array([word.strip() for word in words], pa.string())
