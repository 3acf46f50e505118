"""A worker's own copy of its part of a table, which it reads in every pass."""

import errno
import functools
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO

import pyarrow as pa
from more_itertools import side_effect

from orcalike.cluster.scratch import Scratch
from orcalike.data.batches.fetching import pieces_of
from orcalike.data.batches.interleaving import joined
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.plans.parts import Part
from orcalike.data.blocks import Locality
from orcalike.utils.grouping import grouped_by_size

_SEGMENT_BYTES = 256 * 2**20  # rows are taken fastest from few segments, each joined in memory
_OPTIONAL_FRACTION = 0.5  # of the free disk, for rows that could be read from their files again
# Around a smaller row the kernel must not read ahead, which would push a pool out of memory.
_LARGE_ROW_BYTES = 2**15
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Keeping:
    """A part of up to `memory` bytes stays in memory. A larger one goes to a file in `directory`.

    The file has no name, so the kernel frees it with the worker, however that ends.
    """

    memory: int
    directory: str | None

    def copy_of(
        self, table: Manifest, part: Part, argument: str, between_blocks: Callable[[], None]
    ) -> Manifest | None:
        """Returns the part as a table, or `None` if files must be read again for want of room."""
        pieces = side_effect(lambda _: between_blocks(), pieces_of(table, part))
        groups = grouped_by_size(pieces, min(self.memory, _SEGMENT_BYTES), lambda x: x.nbytes)
        # Not a generator expression, which would hold the last group while it waits for the next.
        segments = map(functools.partial(_segment, table), groups)
        size = table.bytes_of(part.rows)
        if size <= self.memory:
            return _as_table(table, list(segments))
        with Scratch(self.directory) as scratch:
            room = scratch.free * (_OPTIONAL_FRACTION if table.is_in_files else 1)
            advice = mmap.MADV_RANDOM if table.bytes_of(1) < _LARGE_ROW_BYTES else mmap.MADV_NORMAL
            mapped = _mapped(segments, size, scratch, advice) if size <= room else None
            if mapped is None and not table.is_in_files:
                raise scratch.full(f"a worker's part of `{argument}`", size)
        return None if mapped is None else _as_table(table, mapped)


def _segment(table: Manifest, pieces: tuple[pa.Table, ...]) -> pa.Table:
    return joined(pieces, packed=table.transform is None).combine_chunks()


def _mapped(
    segments: Iterator[pa.Table], size: int, scratch: Scratch, advice: int
) -> list[pa.Table] | None:
    """Returns `None` if the disk is full."""
    try:
        with tempfile.TemporaryFile(dir=scratch.path) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # so that the node's other workers see it
            starts = list(map(functools.partial(_write, file), segments))
            file.truncate()
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno in _NO_ROOM:
            return None
        raise
    content.madvise(advice)
    return [pa.ipc.open_stream(pa.py_buffer(content)[start:]).read_all() for start in starts]


def _write(file: IO[bytes], segment: pa.Table) -> int:
    """As a stream of its own, since a column may be sparse in one segment and dense in another."""
    start = file.tell()
    with pa.ipc.new_stream(file, segment.schema) as writer:
        writer.write_table(segment)
    return start


def _as_table(table: Manifest, segments: list[pa.Table]) -> Manifest:
    pa.default_memory_pool().release_unused()  # the pieces that they were joined from
    entries = [Entry(segment.slice, segment.num_rows) for segment in segments]
    size = sum(segment.nbytes for segment in segments)
    return replace(table, entries=entries, size=size, is_in_files=False, locality=Locality())
