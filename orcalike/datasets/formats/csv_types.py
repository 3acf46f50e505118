"""Decides from all of a text column's values what type it has, and converts it."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Missing values in a column of numbers. In a column of text they are text: NA is Namibia.
_NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N")
_SPACES = " \u00a0\u202f'\u2019"  # which some countries put between thousands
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


@dataclass
class Profile:
    """What one column's values allow. Examples are a line number and a value."""

    readings: list[str] = field(default_factory=lambda: list(READINGS))
    values: int = 0
    null_words: int = 0
    numbers: int = 0
    with_mark: tuple[int, str] | None = None
    not_a_number: tuple[int, str] | None = None

    def add(self, column: pa.ChunkedArray, lines: np.ndarray, null_values: tuple[str, ...]) -> None:
        cells = pc.utf8_trim_whitespace(column)
        blank = pc.is_in(cells, pa.array(["", *null_values])).to_numpy()
        present = ~blank & ~pc.is_in(cells, pa.array(_NULL_WORDS)).to_numpy()
        self.null_words += int((~blank & ~present).sum())
        cells, lines = cells.filter(present), lines[present]
        if not len(cells) or (not self.readings and self.numbers < self.values / 2):
            return
        self.values += len(cells)
        if self.with_mark is None:
            has_mark = pc.match_substring_regex(cells, "[.,]").to_numpy()
            self.with_mark = _first(has_mark, cells, lines)

        # The cheap case first: plain whole numbers fit every numeric reading.
        if _matches(cells, f"-?{_DIGITS}").all():
            self.readings = [name for name in self.readings if name != "boolean"]
        else:
            self.readings = [n for n in self.readings if _matches(cells, READINGS[n][0]).all()]
        if "integer" in self.readings:
            try:
                convert(cells, "integer", ())
            except pa.ArrowInvalid:  # past 64 bits: an id, which a float would round
                self.readings = []
        numeric = np.ones(len(cells), bool) if self.readings else _matches(cells, _ANY_NUMBER)
        self.numbers += int(numeric.sum())
        self.not_a_number = self.not_a_number or _first(~numeric, cells, lines)

    @property
    def marks(self) -> set[str]:
        """The decimal marks with which the column can be read, if it holds a point or comma."""
        marks = {READINGS[name][1] for name in self.readings}
        return {mark for mark in marks if mark} if self.with_mark else set()

    def reading(self, mark: str | None) -> str | None:
        """The narrowest that agrees with this decimal mark, or `None` for text."""
        allowed = (None, mark) if mark and self.with_mark else (None, ".", ",")
        return next((name for name in self.readings if READINGS[name][1] in allowed), None)


def convert(column: pa.ChunkedArray, reading: str | None, null_values: tuple[str, ...]) -> pa.Array:
    nothing = pa.scalar(None, pa.string())
    if reading is None:
        return pc.if_else(pc.is_in(column, pa.array(["", *null_values])), nothing, column)
    _, mark, kind = READINGS[reading]
    cells = pc.utf8_trim_whitespace(column)
    cells = pc.if_else(pc.is_in(cells, pa.array(["", *_NULL_WORDS, *null_values])), nothing, cells)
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


def _matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^({pattern})$").to_numpy()


def _first(mask: np.ndarray, cells: pa.ChunkedArray, lines: np.ndarray) -> tuple[int, str] | None:
    position = int(mask.argmax())
    return (int(lines[position]), cells[position].as_py()[:100]) if mask[position] else None
