"""Decodes the rows of JSON Lines, arrays of objects and single objects, one at a time."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TextIO

import ijson

from orcalike.datasets.formats import text
from orcalike.errors import DataError
from orcalike.io.files import File

MAX_NESTING = 50
_PIECE_CHARACTERS = 16 * 2**20
_FINAL_NAN = re.compile(r"(?<=\s)NaN(?=,?\s*\n)")  # which Python writes, and which is in no string


class JsonStream:
    """Python's decoder gets each line that is a whole value. `ijson` streams all from any other.

    Attributes:
        has_array: Whether any of the rows so far stood in an array.
    """

    def __init__(self, file: File, stream: TextIO, first_line: int, number: type[float]) -> None:
        self._file, self._stream = file, stream
        self._line, self._number = first_line, number
        self.has_array = False

    def rows(self, key: str | None) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Each row with its last line and its length. With a key, they are the array under it."""
        try:
            for size, row in self._values(key):
                if not isinstance(row, dict):
                    raise self._error(f"a row must be an object, but this is {str(row)[:80]}.")
                yield self._line, size, row
        except RecursionError:
            raise self._error(
                f"a row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it, or "
                "decode the files yourself with a FileDataset."
            ) from None
        except ijson.JSONError as error:
            raise self._error(
                f"this is not valid JSON ({str(error).splitlines()[0]}). Correct the line. JSON "
                "has no comments, and needs double quotes around names and text."
            ) from None

    def _values(self, key: str | None) -> Iterator[tuple[int, Any]]:
        decode = json.JSONDecoder(strict=False, parse_float=self._number).decode
        while piece := self._stream.readline(_PIECE_CHARACTERS):
            try:
                value = decode(piece.strip(" \t\r\n,\ufeff") or "[]")
            except ValueError:
                yield from self._streamed(piece, key)
                return
            if key is not None and isinstance(value, dict) and (value := value.get(key)) is None:
                raise self._error(f"the object has no key {key!r}. Check `records`.")
            if piece.count("[") + piece.count("{") > MAX_NESTING:
                value = self._plain(value)
            rows = value if isinstance(value, list) else [value]
            self.has_array |= rows is value and bool(rows)
            yield from ((len(piece) // len(rows), row) for row in rows)
            self._line += piece[-1] in "\r\n"

    def _streamed(self, piece: str, key: str | None) -> Iterator[tuple[int, Any]]:
        prefix = "item" if piece.lstrip().startswith("[") else f"{key}.item" if key else ""
        self.has_array |= bool(prefix)
        rows = ijson.sendable_list()
        parser = ijson.items_coro(rows, prefix, multiple_values=prefix != "item")
        size = depth = 0
        while piece:
            size += len(piece)
            depth += piece.count("[") + piece.count("{") - piece.count("]") - piece.count("}")
            if size > text.MAX_CHARACTERS + _PIECE_CHARACTERS:
                raise text.too_long(self._file, self._line)
            if depth > 100 * MAX_NESTING and (len(piece) < 1000 or '"' not in piece):
                raise RecursionError  # before `ijson`, whose memory grows with the square of it
            parser.send((_FINAL_NAN.sub("null", piece) if "NaN" in piece else piece).encode())
            if rows:
                yield from ((size // len(rows), self._plain(row)) for row in rows)
                size = depth = 0
                rows.clear()
            self._line += piece[-1] in "\r\n"
            piece = self._stream.readline(_PIECE_CHARACTERS)
        parser.close()

    def _plain(self, value: Any, depth: int = 0) -> Any:
        """`ijson` gives a Decimal, or else refuses integers past 64 bits."""
        if depth > MAX_NESTING:
            raise RecursionError
        if isinstance(value, dict):
            return {name: self._plain(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item, depth + 1) for item in value]
        return self._number(str(value)) if isinstance(value, Decimal) else value

    def _error(self, message: str) -> DataError:
        return DataError(f"{self._file}, line {self._line}: {message}")
