"""Files that each worker scans for itself, so that `adapt` stores nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

from orcalike.cluster.ray_data import Reader
from orcalike.feed.packing import pack
from orcalike.feed.slots import Binding
from orcalike.feed.steps import Scanned
from orcalike.feed.table_feed import scanned
from orcalike.feed.tensors import batch_spec, has_plain_values, rows_a_run


@dataclass(frozen=True, kw_only=True)
class StreamFeed:
    readers: list[Reader]
    binding: Binding  # with the shapes of the first rows
    argument: str

    def open(self, rank: int, workers: int, seed: int, first_pass: int) -> "StreamScanner":
        return StreamScanner(self.readers[rank::workers], self.binding)


class StreamScanner:
    endless = False

    def __init__(self, readers: list[Reader], binding: Binding) -> None:
        self._readers, self._binding = readers, binding
        self.spec = batch_spec(binding)

    def has_plain_values(self, input_number: int) -> bool:
        return has_plain_values(self._binding.slots[input_number])

    def scan(self, most_rows: int | None) -> Iterator[Scanned]:
        assert most_rows is None, "only a sealed table knows where its rows start"
        known = self._binding
        at_once = rows_a_run(known)
        for table in (table for read in self._readers for table in read()):
            for first in range(0, table.num_rows, at_once):
                packed, slots = pack(table.slice(first, at_once), known.slots)
                yield scanned(packed, known.covering(slots))
