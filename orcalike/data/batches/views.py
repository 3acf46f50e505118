"""Some of a materialized table's rows, as a table that reads the same blocks."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from orcalike.data.batches.materialize import MaterializedTable
from orcalike.data.columns.flat_values import offsets_of

_SAMPLED_BLOCKS = 32


def sample_of(table: MaterializedTable, rows: int) -> MaterializedTable:
    """About so many rows, at even distances in a few blocks from all over the table."""
    if table.rows <= rows:
        return table
    sizes = np.diff(table.offsets)
    filled = np.flatnonzero(sizes)
    numbers = np.unique(filled[np.linspace(0, len(filled) - 1, _SAMPLED_BLOCKS).astype(int)])
    stride = -(-int(sizes[numbers].sum()) // rows)
    blocks = [(int(n), np.packbits(np.arange(int(sizes[n])) % stride == 0)) for n in numbers]
    load = functools.partial(_chosen_rows, table.checked_block, blocks)
    return replace(table, load=load, offsets=offsets_of(-(-sizes[numbers] // stride)))


def view_of(table: MaterializedTable, bits_of_blocks: list[np.ndarray]) -> MaterializedTable:
    """Each block that has rows comes with one bit for each, which says if it is chosen."""
    sizes, blocks, counts, checksum = np.diff(table.offsets), [], [], 0
    for number, bits in zip(np.flatnonzero(sizes), bits_of_blocks, strict=True):
        flags = np.unpackbits(bits, count=sizes[number])
        checksum = zlib.crc32(flags.data, checksum)
        if count := int(flags.sum()):
            blocks.append((int(number), bits))
            counts.append(count)
    return replace(
        table,
        load=functools.partial(_chosen_rows, table.checked_block, blocks),
        offsets=offsets_of(np.array(counts, np.int64)),
        size=table.size * sum(counts) // table.rows,
        checksums=f"part {checksum} of {table.checksums}",
    )


def _chosen_rows(
    load: Callable[[int], pa.Table], blocks: list[tuple[int, np.ndarray]], number: int
) -> pa.Table:
    whole, bits = blocks[number]
    block = load(whole)
    return block.filter(np.unpackbits(bits, count=block.num_rows).astype(bool))
