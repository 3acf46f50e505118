"""The task that packs one block of a table, and what it reports to the driver."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.columns.bad_rows import blaming_a_row
from orcalike.data.columns.checksum import Checksums, as_text, checksums_of, joined
from orcalike.data.columns.mapping import ColumnMapping, merged_mappings
from orcalike.data.columns.packing import Packed
from orcalike.data.columns.python_values import table_of

Packer = Callable[[pa.Table], Packed]


@dataclass(frozen=True)
class PackReport:
    """What the driver learns of packed blocks without seeing their rows."""

    mappings: list[ColumnMapping] | None  # `None` where there was no row
    rows: list[int]
    size: int
    checksums: Checksums
    node: str | None = None  # that stores them

    @functools.cached_property
    def digest(self) -> int:
        return zlib.crc32(f"{self.rows} {as_text(self.checksums)}".encode())


def as_it_is(mappings: list[ColumnMapping], table: pa.Table) -> Packed:
    return copied(table), mappings  # a slice would be stored with its whole


def first_columns(mappings: list[ColumnMapping], count: int, table: pa.Table) -> Packed:
    """Leaves out the columns by which the rows were sorted."""
    return as_it_is(mappings, table.select(range(count)))


def copied(table: pa.Table) -> pa.Table:
    return table.take(np.arange(table.num_rows))


def pack_block(
    block: Any, packer: Packer, count: int, argument: str, node: Callable[[], str | None]
) -> list[Any]:
    """Returns a report, and then so many packed blocks, each after the report's digest.

    Ray rebuilds a lost node's blocks by running this task again, with those that fed it. A query
    may then give other rows, which the digest shows.
    """
    table = as_arrow(block)
    bounds = [table.num_rows * number // count for number in range(count + 1)]
    parts = (table[start:stop] for start, stop in itertools.pairwise(bounds))
    packed = [packed_or_blamed(packer, part, argument) for part in parts]
    report = replace(report_on(packed), node=node())
    return [report, *((report.digest, packed_block) for packed_block, _ in packed)]


def packed_or_blamed(packer: Packer, table: pa.Table, argument: str | None) -> Packed:
    with blaming_a_row(table, lambda rows: packer(table[rows]), argument):
        return packer(table)


def report_on(packed: Iterable[tuple[pa.Table, list[ColumnMapping] | None]]) -> PackReport:
    seen, rows, size = None, [], 0
    checksums: Checksums = {}
    for packed_block, mappings in packed:
        seen = merged_mappings(seen, mappings) if seen and mappings else seen or mappings
        rows.append(packed_block.num_rows)
        size += packed_block.nbytes
        checksums = joined(checksums, checksums_of(packed_block))
    return PackReport(seen, rows, size, checksums)


def as_arrow(block: Any) -> pa.Table:
    """Ray Data's blocks are Arrow tables or pandas frames."""
    if isinstance(block, pa.Table):
        return block
    # Ray's own conversion fails on arrays of arrays, and on Spark's vectors.
    columns = {name: x.to_numpy() if "Tensor" in str(x.dtype) else x for name, x in block.items()}
    return table_of(columns)
