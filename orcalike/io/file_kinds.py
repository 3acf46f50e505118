"""Tells by its first bytes that a file was given to the wrong reader, and names the right one."""

import contextlib
import re
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from orcalike.errors import DataError
from orcalike.io.files import File

_FIRST_BYTES = 2**16
# The pattern of each kind's first bytes, and how to read it.
_KINDS = {
    "ZIP": (rb"PK\x03\x04", "Unpack it. If it is an Excel workbook, save it as CSV"),
    "Excel's": (rb"\xd0\xcf\x11\xe0", "Save it as CSV"),
    "Parquet": (rb"PAR1\x15", "Use `TabularDataset.from_parquet_files`"),
    "ORC": (rb"ORC[\r\n]?[\0-\x08\x0e-\x1f]|ORC..?\0", "Use `TabularDataset.from_orc_files`"),
    "Avro": (rb"Obj\x01", "Read it with `ray.data.read_avro`, and pass that Dataset"),
    "TFRecord": (rb"....\0\0\0\0", "Read it with `tf.data.TFRecordDataset` in a data creator"),
    "LIBSVM": (
        rb"(#.*?\n)*+([-+.\de]+\s+)+(qid:\d+\s+)?\d+:[-+.\de]+( +\d+:|\s*\n[-+.\de]+ +\d+:)",
        "Use `TabularDataset.from_libsvm_files`. If it is a plain table, pass `separator`",
    ),
}


def refuse_other_kinds(file: File, but: str | None = None) -> None:
    with file.open_decompressed() as stream:
        start = stream.read(_FIRST_BYTES)
    for kind, (pattern, advice) in _KINDS.items():
        if kind != but and re.match(pattern, start, re.DOTALL):
            raise DataError(f"{file} is in {kind} format. {advice}.")


@contextlib.contextmanager
def opened_as(kind: str, file: File) -> Iterator[IO[bytes]]:
    try:
        with file.open() as stream:
            yield stream
    except (pa.ArrowException, OSError) as error:
        with contextlib.suppress(OSError):
            refuse_other_kinds(file, kind)
        raise DataError(f"{file} cannot be read as {kind} ({error}).") from None
