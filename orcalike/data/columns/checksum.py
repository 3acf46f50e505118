"""A checksum of a table that does not depend on how the table is cut into blocks."""

import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.packing import is_sparse
from orcalike.data.columns.types import is_list, kind_of

_ADLER_BASE = 65521


class Checksum(NamedTuple):
    """Adler-32, whose value for a whole follows from those of its parts."""

    value: int
    length: int


def checksums_of(packed: pa.Table) -> list[Checksum]:
    if not packed.num_rows:
        return []
    contents = [_bytes_of(as_one_array(column)) for column in packed.columns]
    return [Checksum(zlib.adler32(content), len(content)) for content in contents]


def joined(first: list[Checksum], second: list[Checksum]) -> list[Checksum]:
    if not first or not second:
        return first or second
    return list(map(_joined, first, second))


def _joined(first: Checksum, second: Checksum) -> Checksum:
    (high, low), (next_high, next_low) = divmod(first.value, 2**16), divmod(second.value, 2**16)
    high = (high + next_high + second.length * (low - 1)) % _ADLER_BASE
    low = (low + next_low - 1) % _ADLER_BASE
    return Checksum(high * 2**16 + low, first.length + second.length)


def _bytes_of(values: pa.Array) -> memoryview:
    """Of a packed column, or of one that a transform will read. Unusual types count as empty."""
    if is_sparse(values) and "values" in values.type.names:
        values = values.field("values")
    while is_list(values.type):
        values = values.flatten()
    if pa.types.is_primitive(values.type) and not pa.types.is_null(values.type):
        numbers = values.drop_null().to_numpy(zero_copy_only=False)
        if numbers.dtype != object:
            return np.ascontiguousarray(numbers).view("u1").data
    if kind_of(values.type) != "text" or values.type.num_fields:
        return memoryview(b"")
    values = values.cast(pa.large_binary())
    _, offsets, content = values.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[values.offset, values.offset + len(values)]]
    return memoryview(content or b"").cast("B")[start:stop]
