"""Opens a text file, whatever its encoding and compression."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import TextIO

import charset_normalizer
import pyarrow as pa

from orcalike.datasets.formats.scanning import WHOLE, FilePart
from orcalike.errors import ArgumentError, DataError, reported_as
from orcalike.io.files import File
from orcalike.utils.checks import format_bytes

# Of one line, or of one quoted field or JSON row that spans lines.
MAX_CHARACTERS = 64 * 2**20
MAX_COLUMNS = 100_000
_CHUNK_BYTES = 2**20
_SAMPLE_BYTES = 4096
_NOT_ASCII = re.compile(rb"[^\x01-\x7f]")
_UTF_8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80\x82]")

# Other code pages cannot be told from these, and a wrong guess would garble text silently.
_ENCODINGS = ["utf_8", "cp1252"]
_ENCODINGS_WITH_ZEROS = ["utf_8", "utf_16", "utf_16_be", "utf_16_le", "utf_32"]
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a ZIP archive. Save or unpack it as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1": "a Parquet file. Use `TabularDataset.from_parquet_files`",
}


def check_encoding(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ArgumentError(f"`encoding` must be a name like 'cp1252', got {encoding!r}.") from None


def detect_encoding(file: File) -> str:
    sample = _first_text_outside_ascii(file)
    candidates = _ENCODINGS_WITH_ZEROS if b"\0" in sample else _ENCODINGS
    match = charset_normalizer.from_bytes(sample, cp_isolation=candidates).best()
    if match is None or (match.encoding == "cp1252" and _UTF_8_LETTER.search(sample)):
        raise DataError(
            f"{file} is not in UTF-8, UTF-16 or Windows-1252, or it mixes them. Name its encoding, "
            "for example `encoding='cp1251'` for Cyrillic text from Windows."
        )
    return codecs.lookup(match.encoding).name


def _first_text_outside_ascii(file: File) -> bytes:
    """A file may be larger than memory, and only this part of it shows its encoding."""
    with _reading(file), file.open_decompressed() as stream:
        chunk = stream.read(_CHUNK_BYTES)
        for mark, advice in _NOT_TEXT.items():
            if chunk.startswith(mark):
                raise DataError(f"{file} is {advice}.")
        while chunk and chunk.isascii() and b"\0" not in chunk:
            chunk = stream.read(_CHUNK_BYTES)
        start = max(found.start() // 4 * 4 - 200, 0) if (found := _NOT_ASCII.search(chunk)) else 0
        text = chunk[start:] + stream.read(_CHUNK_BYTES)
    ends = range(_SAMPLE_BYTES, len(text), 4)
    return text[: next((end for end in ends if text[end - 1] < 128), None)]  # in no character


@contextlib.contextmanager
def open_text(file: File, encoding: str, part: FilePart = WHOLE) -> Iterator[TextIO]:
    """Line ends are kept as they are, and a byte order mark is dropped."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with _reading(file), file.open_decompressed() as stream:
            if part.size is not None:
                seekable = (
                    stream if isinstance(stream, pa.NativeFile) else pa.PythonFile(stream, "r")
                )
                stream = seekable.get_stream(part.start, part.size)
            yield io.TextIOWrapper(stream, codec, newline="")
    except UnicodeError:
        raise DataError(
            f"{file}, line {_first_undecodable_line(file, codec)}: the text is not valid "
            f"{encoding}. Name the file's encoding with `encoding=...`."
        ) from None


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


def _first_undecodable_line(file: File, codec: str) -> int:
    line = 1
    with file.open_decompressed() as stream, contextlib.suppress(UnicodeError):
        text = io.TextIOWrapper(stream, codec, errors="replace")
        while chunk := text.read(_CHUNK_BYTES):
            good, bad, _ = chunk.partition("\ufffd")
            line += good.count("\n")
            if bad:
                break
    return line
