"""The list of a table's blocks, which is all that the driver knows of its rows."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from orcalike.data.blocks import Locality
from orcalike.data.columns.bad_rows import blaming_a_row
from orcalike.data.columns.flat_values import offsets_of
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import pack
from orcalike.data.sources.transform import Transform
from orcalike.errors import DataError

if TYPE_CHECKING:
    from orcalike.data.batches.assembly import Assembly


@dataclass(frozen=True)
class Entry:
    """One block, which has rows. `node` is where it is stored, if that matters."""

    read: Callable[[], pa.Table]
    rows: int
    node: str | None = None

    def load(self) -> pa.Table:
        block = self.read()
        if block.num_rows != self.rows:
            raise DataError("A file has changed during this call. Leave it unchanged.")
        return block


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A table that has been read and checked once, from which any worker can take any rows.

    Attributes:
        size: Its bytes.
        checksums: Of its tensors.
        transform: With one, the blocks hold its input and are not packed.
        is_in_files: Whether nothing is stored, and each block is a file of the user's.
        assembly: What makes its rows from those of another table, as they are read.
    """

    binding: Binding
    entries: Sequence[Entry] = ()
    size: int = 0
    checksums: str = ""
    transform: Transform | None = None
    is_in_files: bool = False
    assembly: "Assembly | None" = None
    locality: Locality = field(default_factory=Locality)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """The first row of each block, and then the number of rows."""
        return offsets_of(np.array([entry.rows for entry in self.entries], np.int64))

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    def bytes_of(self, rows: int) -> int:
        """An estimate, for so many rows."""
        return self.size * rows // self.rows

    def lasting(self) -> "Manifest":
        """A copy that holds its blocks beyond the end of `materialize`."""
        entries = [replace(entry, read=copy.copy(entry.read)) for entry in self.entries]
        return replace(self, entries=entries)

    def packed(self, rows: pa.Table, seeds: np.ndarray | None = None) -> tuple[pa.Table, Binding]:
        """Rows of its blocks, ready to become tensors. Those to train on come with seeds."""
        if self.transform is None:
            return rows, self.binding
        transform = self.transform

        def packed(part: slice) -> tuple[pa.Table, Binding]:
            made = transform.apply(rows[part], None if seeds is None else seeds[part])
            packed, mappings = pack(made, self.binding.mappings)
            return packed, self.binding.covering(map(ColumnMapping.aligned, mappings))

        with blaming_a_row(rows, packed):
            return packed(slice(None))
