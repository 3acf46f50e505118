"""Decodes the rows of JSON Lines, arrays of objects and single objects, one at a time."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from orcalike.datasets.formats import text
from orcalike.errors import DataError
from orcalike.io.files import File
from orcalike.utils.checks import listing

MAX_NESTING = 50
_READ_CHARACTERS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")


class JsonStream:
    """Decodes one value after another, holding little more than one in memory.

    Attributes:
        has_array: Whether any of the rows so far stood in an array.
    """

    def __init__(
        self, file: File, stream: TextIO, first_line: int, parse_float: Callable[[str], float]
    ) -> None:
        self._file, self._stream = file, stream
        self._decode = json.JSONDecoder(strict=False, parse_float=parse_float).raw_decode
        self._buffer, self._position, self._line = "", 0, first_line
        self.has_array, self._last_size = False, 0

    def rows(self, key: str | None) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Each row with its line and its length. With a key, they are the array under it."""
        for line, size, value in self._values(key):
            if not isinstance(value, dict):
                raise DataError(
                    f"{self._file}, line {line}: a row must be an object, like "
                    f'{{"a": 1}}, but this is {json.dumps(value)[:80]}.'
                )
            if size > 2 * MAX_NESTING and _is_too_deep(value):
                raise _too_deep(self._file, line)
            yield line, size, value

    def _values(self, key: str | None) -> Iterator[tuple[int, int, Any]]:
        while start := self._peek():
            if key is not None and start == "{":
                yield from self._rows_under(key)
            elif start == "[":
                yield from self._elements()
            else:
                yield self._value()
            if self._peek() == ",":  # objects that were cut out of an array
                self._advance(self._position + 1)

    def _elements(self) -> Iterator[tuple[int, int, Any]]:
        self._expect("[")
        self.has_array = True
        while self._peek() != "]":
            yield self._value()
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")

    def _rows_under(self, key: str) -> Iterator[tuple[int, int, Any]]:
        line, names = self._line, []
        self._expect("{")
        while self._peek() != "}":
            names.append(self._value()[2])
            self._expect(":")
            if names[-1] == key:
                yield from self._elements()
            else:
                self._value()
            if self._peek() != "}":
                self._expect(",")
        self._expect("}")
        if key not in names:
            raise DataError(
                f"{self._file}, line {line}: `records={key!r}` is not among {listing(names)}."
            )

    def _value(self) -> tuple[int, int, Any]:
        self._peek()
        # A row that the buffer cuts off is decoded twice, and it may be as long as the last one.
        if len(self._buffer) - self._position < 2 * self._last_size:
            self._read_more()
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
                # A number that ends with the buffer may go on in the file.
                if end < len(self._buffer) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                cut_off = len(self._buffer) - error.pos < 16 or "Unterminated" in error.msg
                lines = text.count_line_ends(self._buffer[self._position : error.pos])
                if not cut_off or not self._read_more():
                    raise self._invalid(error.msg, self._line + lines) from None
            except RecursionError:
                raise _too_deep(self._file, self._line) from None
            except ValueError as error:  # a number with thousands of digits
                raise self._invalid(str(error), self._line) from None
        line, size = self._line, end - self._position
        self._advance(end)
        self._last_size = min(size, _READ_CHARACTERS)
        return line, size, value

    def _peek(self) -> str:
        while True:
            match = _SPACE.match(self._buffer, self._position)
            assert match is not None
            if match.end() < len(self._buffer):
                self._advance(match.end())
                return self._buffer[self._position]
            self._advance(match.end() - self._buffer.endswith("\r", self._position))
            if not self._read_more():
                return ""

    def _expect(self, character: str) -> None:
        found = self._peek()
        if found != character:
            seen = repr(found) if found else "the end of the file"
            raise self._invalid(f"Expecting {character!r}, found {seen}", self._line)
        self._advance(self._position + 1)

    def _advance(self, position: int) -> None:
        if position != self._position:
            self._line += text.count_line_ends(self._buffer[self._position : position])
            self._position = position

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._position
        if held > text.MAX_CHARACTERS:
            raise text.too_long(self._file, self._line)
        wanted = min(max(_READ_CHARACTERS, 3 * held), text.MAX_CHARACTERS + 1 - held)
        if more := self._stream.read(wanted):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _invalid(self, reason: str, line: int) -> DataError:
        return DataError(
            f"{self._file}, line {line}: this is not valid JSON ({reason}). Correct the line. "
            "JSON has no comments, and needs double quotes around names and text."
        )


def _is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        children = (v for item in level for v in (item.values() if type(item) is dict else item))
        level = [child for child in children if type(child) in (dict, list)]
        if not level:
            return False
    return True


def _too_deep(file: File, line: int) -> DataError:
    return DataError(
        f"{file}, line {line}: a row is nested deeper than the limit of {MAX_NESTING} levels. "
        "Flatten it, or decode the files yourself with a FileDataset."
    )
