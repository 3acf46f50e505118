"""Opens a text file, whatever its encoding and compression."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import TextIO

import charset_normalizer

from orcalike.errors import ArgumentError, DataError, OrcalikeError
from orcalike.io.files import File
from orcalike.utils.checks import format_bytes

# Of one line, or of one quoted field or JSON row that spans lines.
MAX_CHARACTERS = 64 * 2**20
_CHUNK_BYTES = 2**20
_SAMPLE_BYTES = 2**16
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a ZIP archive. Save or unpack it as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1": "a Parquet file. Use `TabularDataset.from_parquet_files`",
}
_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def check_encoding(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ArgumentError(f"`encoding` must be such as 'cp1252', got {encoding!r}.") from None


def detect_encoding(file: File) -> str:
    """Judged where the file first leaves ASCII. Other code pages cannot be told apart safely."""
    with _reading(file), file.open_decompressed() as stream:
        chunk = stream.read(_CHUNK_BYTES)
        for mark, advice in _NOT_TEXT.items():
            if chunk.startswith(mark):
                raise DataError(f"{file} is {advice}.")
        for mark, encoding in _BY_MARK.items():
            if chunk.startswith(mark):
                return encoding
        if b"\0" in chunk[:4]:
            return "utf-16-be" if chunk.startswith(b"\0") else "utf-16-le"
        while chunk and chunk.isascii():
            chunk = stream.read(_CHUNK_BYTES)
        chunk += stream.read(4)  # the rest of a character that the chunk's end has cut
    try:
        codecs.getincrementaldecoder("utf-8")().decode(chunk)
    except UnicodeDecodeError as error:
        before = chunk[: error.start]
        sample = chunk[max(error.start - 200, 0) :][:_SAMPLE_BYTES]
        if before.isascii():  # else it is UTF-8 with a bad byte, and reading it names the line
            if charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"]).best():
                return "cp1252"
            guess = charset_normalizer.from_bytes(sample).best()
            raise DataError(
                f"{file} is not in UTF-8, UTF-16 or Windows-1252. Name its encoding, for "
                f"example `encoding={guess.encoding if guess else 'cp1251'!r}`."
            ) from None
    return "utf-8"


@contextlib.contextmanager
def open_text(file: File, encoding: str) -> Iterator[TextIO]:
    """Line ends are kept as they are, and a byte order mark is dropped."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with _reading(file), file.open_decompressed() as stream:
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


@contextlib.contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except OrcalikeError:
        raise
    except OSError as error:
        raise DataError(f"{file} is damaged or cut short ({error}).") from None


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
