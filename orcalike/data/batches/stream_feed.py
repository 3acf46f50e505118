"""Files that each worker scans for itself, so that `adapt` stores nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orcalike.data.batches.scanning import scan_spec, scanned
from orcalike.data.batches.steps import Group, Scanned
from orcalike.data.batches.tensors import batch_spec, has_plain_values, rows_at_once
from orcalike.data.blocks import ReadFunction
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import pack


@dataclass
class StreamFeed:
    """Functions that read a table's parts. Opened on a worker, it keeps that worker's parts."""

    readers: list[ReadFunction]
    binding: Binding  # with the shapes of the first rows
    argument, endless = "data", False

    def open(self, group: Group, seed: int, first_pass: int) -> "StreamFeed":
        return StreamFeed(self.readers[group.rank :: group.size], self.binding)

    @property
    def spec(self) -> tuple[Any, ...]:
        return batch_spec(self.binding)

    @property
    def scan_spec(self) -> tuple[Any, ...]:
        return scan_spec(self.binding)

    def has_plain_values(self, input_number: int) -> bool:
        return has_plain_values(self.binding.mappings[input_number])

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        assert max_rows is None, "only a manifest knows where its rows start"
        known, at_once = self.binding, rows_at_once(self.binding)
        for table in (table for read in self.readers for table in read()):
            for first in range(0, table.num_rows, at_once):
                packed, mappings = pack(table.slice(first, at_once), known.mappings)
                yield from scanned(packed, known.covering(mappings))
