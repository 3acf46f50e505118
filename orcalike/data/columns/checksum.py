"""Checksums of a table that do not depend on how the table is cut into blocks."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.types import is_list, kind_of

_ADLER_BASE = 65521
_ARRANGED = "; arranged as "


class Checksum(NamedTuple):
    """Adler-32, whose value for a whole follows from those of its parts."""

    value: int
    length: int


# By a column's number and a part of it. The part "" is its values. The others say where those
# belong: the lengths of rows and texts, the positions in a sparse vector, and the nulls.
Checksums = dict[tuple[int, str], Checksum]


def checksums_of(packed: pa.Table) -> Checksums:
    return {
        (number, part): Checksum(zlib.adler32(content), len(content))
        for number, column in enumerate(packed.columns if packed.num_rows else ())
        for part, content in _parts_of(as_one_array(column))
    }


def joined(first: Checksums, second: Checksums) -> Checksums:
    return first | {key: _joined(first[key], x) if key in first else x for key, x in second.items()}


def as_text(checksums: Checksums) -> str:
    in_order = [(part, checksum.value) for (_, part), checksum in sorted(checksums.items())]
    values, arrangement = (
        [x for part, x in in_order if not part],
        [x for part, x in in_order if part],
    )
    return f"{values}{_ARRANGED}{arrangement}" if arrangement else str(values)


def is_same_data(stored: str, fingerprint: str) -> bool:
    """The fingerprint in a checkpoint of version 1 or 2 covers the values alone."""
    return stored in (fingerprint, fingerprint.partition(_ARRANGED)[0])


def _joined(first: Checksum, second: Checksum) -> Checksum:
    (high, low), (next_high, next_low) = divmod(first.value, 2**16), divmod(second.value, 2**16)
    high = (high + next_high + second.length * (low - 1)) % _ADLER_BASE
    low = (low + next_low - 1) % _ADLER_BASE
    return Checksum(high * 2**16 + low, first.length + second.length)


def _parts_of(values: pa.Array, path: str = "") -> Iterator[tuple[str, memoryview]]:
    """Of a packed column, or of one that a transform will read. Unusual types count as empty."""
    if not values.type.num_fields:  # so it is not packed, and may have nulls
        yield f"{path}/nulls", _bytes_of(values.is_null())
    if pa.types.is_struct(values.type):
        fields = dict(zip(values.type.names, values.flatten(), strict=True))
        values = fields.pop("values", values)
        for name, field in fields.items():
            yield from _parts_of(field, f"{path}/{name}")
    depth = 0
    while is_list(values.type):
        if not pa.types.is_fixed_size_list(values.type):
            yield f"{path}/lengths {depth}", _bytes_of(pc.list_value_length(values))
        values, depth = values.flatten(), depth + 1
    if kind_of(values.type) == "text" and not values.type.num_fields:
        values = values.cast(pa.large_binary())
        yield f"{path}/text lengths", _bytes_of(pc.binary_length(values))
    yield path, _bytes_of(values)


def _bytes_of(values: pa.Array) -> memoryview:
    if pa.types.is_primitive(values.type) and not pa.types.is_null(values.type):
        numbers = values.drop_null().to_numpy(zero_copy_only=False)
        if numbers.dtype != object:
            return np.ascontiguousarray(numbers).view("u1").data
    if not pa.types.is_large_binary(values.type):
        return memoryview(b"")
    _, offsets, content = values.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[values.offset, values.offset + len(values)]]
    return memoryview(content or b"").cast("B")[start:stop]
