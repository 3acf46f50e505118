"""Examples that are put together from a table's rows when they are read, and are never stored."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from orcalike.data.batches.fetching import take
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.plans.parts import Part
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.packing import STEP_BLOCK_BYTES

_EXAMPLES_AT_ONCE = 2**20


@dataclass(frozen=True, kw_only=True, eq=False)
class Assembly(abc.ABC):
    """Each example takes its rows from one span of `stored`, which is the same in every pass.

    Attributes:
        held: The rows that `stored` has, if it is a worker's copy of only some.
    """

    stored: Manifest
    held: Part | None = None

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """It differs for assemblies that make other examples of the same rows."""

    @abc.abstractmethod
    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each of these examples, and the row after its last."""

    @abc.abstractmethod
    def row_numbers(self, numbers: np.ndarray, pass_number: int) -> np.ndarray: ...

    @abc.abstractmethod
    def assembled(self, read: Callable[[np.ndarray], pa.Table], rows: np.ndarray) -> pa.Table:
        """The examples for these `row_numbers`. `read` gives any rows within their spans."""

    def take(self, numbers: np.ndarray | range, pass_number: int = 0) -> pa.Table:
        rows = self.row_numbers(np.asarray(numbers), pass_number)
        if self.held is None:
            return self.assembled(self._read, rows)
        # The copy has whole spans, so an example's other rows are as far from these as they were.
        return self.assembled(functools.partial(take, self.stored), self.held.positions(rows))

    def kept(self, part: Part, keep: Callable[[Manifest, Part], Manifest | None]) -> Self:
        """An assembly of these examples alone, from a copy of their rows."""
        chunks = []
        for first in range(0, part.rows, _EXAMPLES_AT_ONCE):
            positions = np.arange(first, min(first + _EXAMPLES_AT_ONCE, part.rows))
            chunks.append(_merged(*self.spans(part.row_numbers(positions))))
        starts, stops = _merged(*np.concatenate(chunks, axis=1))
        held = Part(starts, stops - starts, 1, 1)
        copy = keep(self.stored, held)
        return self if copy is None else replace(self, stored=copy, held=held)

    def as_table(self, binding: Binding, example_bytes: int) -> Manifest:
        """Its blocks hold the examples of the first pass."""
        at_once = max(STEP_BLOCK_BYTES // max(example_bytes, 1), 1)
        blocks = (range(self.count)[n : n + at_once] for n in range(0, self.count, at_once))
        return replace(
            self.stored,
            binding=binding,
            entries=[Entry(functools.partial(self.take, rows), len(rows)) for rows in blocks],
            size=self.count * example_bytes,
            checksums=f"{self.description} of {self.stored.checksums}",
            assembly=self,
        )

    def _read(self, rows: np.ndarray) -> pa.Table:
        first = rows.min()
        stop = rows.max() + 1
        if stop - first < len(rows):  # so that a row that many examples share is fetched once
            return take(self.stored, np.arange(first, stop)).take(rows - first)
        return take(self.stored, rows)


def _merged(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The fewest spans that cover these."""
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    stops = np.maximum.accumulate(stops[order])
    is_apart = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]])
