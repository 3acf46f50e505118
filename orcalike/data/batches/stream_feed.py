"""Files that each worker scans for itself, so that `adapt` stores nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

from orcalike.data.batches.steps import Scanned
from orcalike.data.batches.table_feed import scanned
from orcalike.data.batches.tensors import batch_spec, has_plain_values, rows_at_once
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import pack
from orcalike.data.sources.ray_data import ReadFunction


@dataclass(frozen=True, kw_only=True)
class StreamFeed:
    readers: list[ReadFunction]
    binding: Binding  # with the shapes of the first rows
    argument: str

    def open(self, rank: int, workers: int, seed: int, first_pass: int) -> "StreamScanner":
        return StreamScanner(self.readers[rank::workers], self.binding)


class StreamScanner:
    endless = False

    def __init__(self, readers: list[ReadFunction], binding: Binding) -> None:
        self._readers, self._binding = readers, binding
        self.spec = batch_spec(binding)

    def has_plain_values(self, input_number: int) -> bool:
        return has_plain_values(self._binding.mappings[input_number])

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        assert max_rows is None, "only a sealed table knows where its rows start"
        known = self._binding
        at_once = rows_at_once(known)
        for table in (table for read in self._readers for table in read()):
            for first in range(0, table.num_rows, at_once):
                packed, mappings = pack(table.slice(first, at_once), known.mappings)
                yield scanned(packed, known.covering(mappings))
