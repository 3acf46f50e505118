"""A checksum of a packed table that does not depend on how the table is cut into chunks."""

import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from orcalike.feed.cells import as_one_array
from orcalike.feed.packing import is_sparse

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


def _bytes_of(packed: pa.Array) -> memoryview:
    values = (packed.field("values") if is_sparse(packed) else packed).flatten()
    if not pa.types.is_large_binary(values.type):
        return np.ascontiguousarray(values.to_numpy(zero_copy_only=False)).view("u1").data
    _, offsets, content = values.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[values.offset, values.offset + len(values)]]
    return memoryview(content or b"").cast("B")[start:stop]
