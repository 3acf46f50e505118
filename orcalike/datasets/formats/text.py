"""Opens a text file, whatever its encoding and compression."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import TextIO

import chardet
import pyarrow as pa

from orcalike.datasets.formats.scanning import WHOLE, FilePart
from orcalike.errors import ArgumentError, DataError, reported_as
from orcalike.io.file_kinds import refuse_other_kinds
from orcalike.io.files import File
from orcalike.utils.checks import format_bytes, listing

# Of one line, or of one quoted field or JSON row that spans lines.
MAX_CHARACTERS = 64 * 2**20
MAX_COLUMNS = 100_000
_CHUNK_BYTES = 2**20
_NAME_IT = "Name its encoding, as in `encoding='cp1252'` for Windows in Western Europe or America."
_RIVAL = 0.75  # of the best guess's confidence
_UTF_8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80\x82]")  # as in files that were joined


def check_encoding(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ArgumentError(f"`encoding` must be a name like 'cp1252', got {encoding!r}.") from None


def encoding_of(file: File, given: str | None, may_look_like: str | None = None) -> str:
    with _reading(file):
        refuse_other_kinds(file, may_look_like)
        if given:
            return given
        with file.open_decompressed() as stream:
            lines = stream.read(_CHUNK_BYTES).splitlines(keepends=True)
    sample = b"".join(x for x in lines if b"\0" in x or not x.isascii())  # the others tell nothing
    guesses = chardet.detect_all(sample, True, encoding_era=chardet.EncodingEra.MODERN_WEB)
    likely = [x for x in guesses if x["confidence"] >= _RIVAL * guesses[0]["confidence"]]
    names = [codecs.lookup(x["encoding"] or "utf-8").name for x in likely]
    if names[0].startswith("utf"):
        return names[0]
    # A guess at any other code page is wrong too often to be acted on.
    readings = {sample.decode(name, "replace") for name in ["cp1252", *names]}
    if len(readings) == 1 and not _UTF_8_LETTER.search(sample):
        return "cp1252"
    raise DataError(f"{file} is not in UTF-8. It may be in {listing(names, limit=3)}. {_NAME_IT}")


@contextlib.contextmanager
def open_text(file: File, encoding: str, part: FilePart = WHOLE) -> Iterator[TextIO]:
    """Line ends are kept as they are, and a byte order mark is dropped."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with _reading(file), file.open_decompressed() as stream:
            if part.size is not None:
                whole = stream if isinstance(stream, pa.NativeFile) else pa.PythonFile(stream, "r")
                stream = whole.get_stream(part.start, part.size)
            yield io.TextIOWrapper(stream, codec, newline="")
    except UnicodeError as error:
        raise DataError(f"{file} is not valid {encoding} ({error}). {_NAME_IT}") from None


def read_line(text: TextIO, file: File, number: int) -> str:
    line = text.readline(MAX_CHARACTERS + 1)
    if len(line) > MAX_CHARACTERS:
        raise too_long(file, number)
    return line


def count_line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def too_long(file: File, line: int) -> DataError:
    return DataError(
        f"{file}, line {line}: a row is longer than the limit of {format_bytes(MAX_CHARACTERS)}. "
        "Look for a quote or bracket that is never closed; keep values this large in files of "
        "their own, with a FileDataset."
    )


def too_wide(place: str) -> DataError:
    return DataError(
        f"{place}: the table has more than the limit of {MAX_COLUMNS:,} columns. Keep so many "
        "values in one array column, in Parquet or JSON, or decode the files with a FileDataset."
    )


def is_smaller_than(limit: int, files: list[File]) -> bool:
    """Once the files are decompressed, which is done no further than the limit."""
    for file in files:
        with _reading(file), file.open_decompressed() as stream:
            while limit > 0 and (chunk := stream.read(_CHUNK_BYTES)):
                limit -= len(chunk)
    return limit > 0


def _reading(file: File) -> contextlib.AbstractContextManager[None]:
    return reported_as(DataError, f"{file} is damaged or cut short", OSError)
