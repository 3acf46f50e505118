"""Some of a table's rows, as a table that reads the same blocks.

The rows are chosen by flags, one bit for each. Those stay in the block store, in one array for each
section of the table, and the driver learns only how many rows each block has.
"""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.blocks import BlockStore, fetch
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.references import Ref

_SECTION_ROWS = 2**24


def sections_of(table: Manifest) -> list[Manifest]:
    """Runs of consecutive blocks, with as many rows as one task can have a number for."""
    return [
        replace(table, entries=entries, size=table.bytes_of(sum(one.rows for one in entries)))
        for entries in grouped_by_size(table.entries, _SECTION_ROWS, lambda entry: entry.rows)
    ]


def divided(table: Manifest, flags: list[Ref], store: BlockStore) -> tuple[Manifest, Manifest]:
    """The rows without a flag, and those with one."""
    sections = sections_of(table)
    (summary,) = store.submit(_summarize, [section.offsets for section in sections], *flags)
    counts, checksums = summary.get()
    shared = store.for_workers(flags)

    def view(*, is_flagged: bool) -> Manifest:
        entries = []
        for section, bits, flagged in zip(sections, shared, counts, strict=True):
            chosen = flagged if is_flagged else np.diff(section.offsets) - flagged
            for entry, first, rows in zip(section.entries, section.offsets, chosen, strict=False):
                if rows:
                    read = _ChosenRows(entry, bits, int(first), is_flagged)
                    entries.append(Entry(read, int(rows), entry.node))
        return replace(
            table,
            entries=entries,
            size=table.bytes_of(sum(entry.rows for entry in entries)),
            checksums=f"part {checksums[is_flagged]} of {table.checksums}",
        )

    return view(is_flagged=False), view(is_flagged=True)


def _summarize(
    offsets: list[np.ndarray], *sections: np.ndarray
) -> tuple[list[np.ndarray], list[int]]:
    """Each block's number of flags, and a checksum for each of the two parts."""
    counts = []
    checksums = [0, 0]
    for starts, bits in zip(offsets, sections, strict=True):
        flags = np.unpackbits(bits, count=starts[-1])
        counts.append(np.add.reduceat(flags, starts[:-1], dtype=np.int64))
        checksums[False] = zlib.crc32((1 - flags).data, checksums[False])
        checksums[True] = zlib.crc32(flags.data, checksums[True])
    return counts, checksums


@dataclass(frozen=True)
class _ChosenRows:
    """Calling it gives some rows of a block, whose flags begin at bit `first`."""

    whole: Entry
    bits: Ref
    first: int
    is_flagged: bool

    def __call__(self) -> pa.Table:
        bits = fetch(self.bits, "the choice of the rows for validation")
        first_byte, skipped = divmod(self.first, 8)
        flags = np.unpackbits(bits[first_byte:], count=skipped + self.whole.rows)[skipped:]
        return self.whole.load().filter(flags == self.is_flagged)
