"""Draws the rows of `datasets.mix` from its tables.

The tables take turns, as evenly as their proportions allow. A table's draws divide its rows among
them, so each is a sample from all over it, and a worker needs only its own part of it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orcalike.data.batches.assembly import Assembly
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.plans.shuffled import drawn
from orcalike.data.sources.mixture import Proportions

_SALT = 101


@dataclass(frozen=True, kw_only=True, eq=False)
class Draws(Assembly):
    """`stored` has the tables one after another, with so many `rows` each."""

    rows: tuple[int, ...]
    draws: tuple[int, ...]
    seed: int

    @property
    def count(self) -> int:
        return sum(self.draws)

    @property
    def description(self) -> str:
        return f"{list(self.draws)} draws from {list(self.rows)} rows"

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.empty_like(numbers)
        stops = np.empty_like(numbers)
        for places, own, first, rows, draws in self._by_table(numbers):
            starts[places] = first + own * rows // draws
            stops[places] = first - (-(own + 1) * rows // draws)
        return starts, stops

    def row_numbers(self, numbers: np.ndarray, pass_number: int) -> np.ndarray:
        result = np.empty_like(numbers)
        for places, own, first, rows, draws in self._by_table(numbers):
            if draws < rows:  # each goes through its own rows, one in each pass
                starts = own * rows // draws
                sizes = (own + 1) * rows // draws - starts
                turns = drawn(own, rows, self.seed, _SALT, first) + pass_number
                result[places] = first + starts + turns % sizes
            else:  # each pass chooses anew which rows come once more than the others
                shift = drawn(np.arange(1), rows, self.seed, _SALT, first, pass_number)
                result[places] = first + (own * rows + shift) // draws
        return result

    def assembled(self, read: Callable[[np.ndarray], pa.Table], rows: np.ndarray) -> pa.Table:
        return read(rows)

    def _by_table(
        self, numbers: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, int, int, int]]:
        """Where a table's draws are among these, their numbers among its own, and its sizes."""
        places = np.arange(len(numbers))
        left = self.count
        first = 0
        for rows, draws in zip(self.rows, self.draws, strict=True):
            before = numbers * draws // left
            is_own = (numbers + 1) * draws // left > before
            yield places[is_own], before[is_own], first, rows, draws
            places = places[~is_own]
            numbers = (numbers - before)[~is_own]
            left -= draws
            first += rows


def mixed(tables: Sequence[Manifest], proportions: Proportions, seed: int) -> Manifest:
    rows = tuple(table.rows for table in tables)
    bindings = (table.binding for table in tables)
    stored = replace(
        tables[0],
        binding=functools.reduce(lambda one, other: one.covering(other.mappings), bindings),
        entries=[entry for table in tables for entry in table.entries],
        size=sum(table.size for table in tables),
        checksums=" and ".join(table.checksums for table in tables),
        is_in_files=all(table.is_in_files for table in tables),
    )
    draws = Draws(stored=stored, rows=rows, draws=proportions.draws(rows), seed=seed)
    return draws.as_table(stored.binding, max(table.bytes_of(1) for table in tables))
