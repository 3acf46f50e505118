"""`on_invalid="skip"`: leaves the rows that cannot be read out of a table, before it is stored.

The call then sees the table that the user would have made by dropping them. So its batches, its
recovery and its checkpoints need to know nothing of them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.materialize import are_too_many, closing_blocks, started_ahead, surveyed
from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.bad_rows import is_of_rows, usable_head, where_possible
from orcalike.data.columns.lists import check_has_no_null, packed_rows
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.pack_task import as_arrow
from orcalike.data.columns.packing import Packed, pack
from orcalike.data.columns.row_text import row_text
from orcalike.data.columns.unusable_rows import unusable_rows
from orcalike.data.sources.base import UNREADABLE, LazyBlocks, NewColumns, TableSource
from orcalike.data.sources.failing_rows import transformed_where_possible
from orcalike.data.sources.transform import Transform
from orcalike.data.sources.transformed import TRIAL_ROWS
from orcalike.errors import DataError
from orcalike.utils.checks import counted

_MOST_CHARACTERS = 1000  # of an error; TensorFlow's have their cause after a long traceback


@dataclass
class Tally:
    """Of the rows so far. `first` says which was the first to be skipped, and why."""

    rows: int = 0
    skipped: int = 0
    first: tuple[int, str] | None = None

    def add(self, later: "Tally") -> None:
        if self.first is None and later.first is not None:
            self.first = self.rows + later.first[0], later.first[1]
        self.rows += later.rows
        self.skipped += later.skipped

    def describe(self, argument: str) -> str:
        assert self.first is not None
        return (
            f"{self.skipped:,} of the {counted(self.rows, 'row')} of `{argument}` cannot be read. "
            f"The first is row {self.first[0]:,}, counting from 0. {self.first[1]}"
        )


@dataclass(frozen=True)
class RowCheck:
    """Does to rows all that a call will do before the model computes with them."""

    transform: Transform | None
    binding: Binding
    group: ColumnMapping | None
    decode: Callable[[Packed], object] | None = None  # which runs the model on single rows

    def pack(self, rows: pa.Table) -> None:
        """For rows that have been transformed."""
        if self.group is None:
            packed = pack(rows, self.binding.mappings)
            for mapping in packed[1]:
                mapping.aligned()
            if self.decode is not None:
                self.decode(packed)
        else:
            with_key, _ = packed_rows(rows, self.binding.with_keys([self.group]))
            check_has_no_null(with_key.columns[-1], self.group.spec.name)

    def readable(self, table: pa.Table) -> tuple[np.ndarray, Tally]:
        numbers = np.arange(len(table))
        rows = table
        if UNREADABLE in table.column_names:
            numbers = np.flatnonzero(table[UNREADABLE].is_null().to_numpy())
            rows = table.take(numbers)
        is_readable = np.zeros(len(table), bool)
        for own, made in transformed_where_possible(self.transform, rows):
            for packable, _ in where_possible(self.pack, self._unusable, made, own):
                is_readable[numbers[packable]] = True
        skipped = np.flatnonzero(~is_readable).tolist()
        first = (skipped[0], self._reason(table.take(skipped[:1]))) if skipped else None
        return is_readable, Tally(len(table), len(skipped), first)

    def _unusable(self, rows: pa.Table, _: Exception) -> np.ndarray:
        of_rows = [replace(one, spec=one.row_spec or one.spec) for one in self.binding.mappings]
        return unusable_rows(rows, of_rows)

    def _reason(self, row: pa.Table) -> str:
        if UNREADABLE in row.column_names and row[UNREADABLE][0].is_valid:
            return row[UNREADABLE][0].as_py()
        values = f"It has {row_text(_without_marks(row))}."
        try:
            self.pack(self.transform.apply(row) if self.transform else row)
        except Exception as error:
            if not is_of_rows(error):
                raise
            return f"{values}\n{str(error)[-_MOST_CHARACTERS:].strip()}"
        return values


class ReadableRows(TableSource):
    """Those of another table. Its `tally` is complete once all have been read."""

    def __init__(
        self, source: TableSource, check: RowCheck, store: BlockStore, argument: str
    ) -> None:
        self._source = source
        self._check = check
        self._store = store
        self._argument = argument
        self.transform = source.transform
        self.tally = Tally()

    @property
    def schema(self) -> pa.Schema:
        return self._source.schema

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        head = self._source.head(columns, max(rows, TRIAL_ROWS))
        return usable_head(self._check.pack, head).slice(0, rows)

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        with closing_blocks(self._source, columns, store) as blocks:
            yield self._filtered(blocks)

    def lazy_blocks(self, columns: Sequence[str]) -> LazyBlocks | None:
        files = self._source.lazy_blocks(columns)
        if files is None or not are_too_many(files, self._store):
            return None
        with explaining_task_failures(f"reading `{self._argument}`"):
            tasks = surveyed(files, _readable_in_each, self._check, self._store)
            results = [one for task in tasks for one in task]
        reads: list[Callable[[], pa.Table]] = []
        for read, (is_readable, tally) in zip(files.reads, results, strict=True):
            self.tally.add(tally)
            if is_readable.any():
                reads.append(functools.partial(_read_some, read, is_readable))
        self._check_most_are_readable()
        return LazyBlocks(reads=reads, size=files.size)

    def with_columns(self, new: NewColumns) -> NoReturn:
        raise TypeError("Rows are skipped only in training and scoring.")

    def _filtered(self, blocks: Iterator[Block]) -> Iterator[Block]:
        tasks = (
            (block, self._store.submit(_filter, block.ref, self._check, results=2))
            for block in blocks
            if block.rows
        )
        for block, (readable, report) in started_ahead(tasks, self._store):
            tally, size = report.get()
            self.tally.add(tally)
            yield block if size is None else Block(readable, tally.rows - tally.skipped, size)
        self._check_most_are_readable()

    def _check_most_are_readable(self) -> None:
        if 2 * self.tally.skipped > self.tally.rows:
            raise DataError(
                '`on_invalid="skip"` leaves out at most half of the rows, but '
                f"{self.tally.describe(self._argument)}"
            )


def _filter(block: Any, check: RowCheck) -> list[Any]:
    """A block that stays as it is is not stored again, and has no size."""
    table = as_arrow(block)
    is_readable, tally = check.readable(table)
    if not tally.skipped and UNREADABLE not in table.column_names:
        return [None, (tally, None)]
    table = _without_marks(table).filter(is_readable)
    return [table, (tally, table.nbytes)]


def _readable_in_each(
    check: RowCheck, reads: Sequence[Callable[[], pa.Table]]
) -> list[tuple[np.ndarray, Tally]]:
    return [check.readable(read()) for read in reads]


def _read_some(read: Callable[[], pa.Table], is_readable: np.ndarray) -> pa.Table:
    table = _without_marks(read())
    return table.filter(is_readable) if len(table) == len(is_readable) else table


def _without_marks(table: pa.Table) -> pa.Table:
    return table.select([name for name in table.column_names if name != UNREADABLE])
