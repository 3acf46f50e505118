"""A table as the user's `transform` leaves it."""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.bad_rows import blaming_a_row
from orcalike.data.columns.binding import no_rows
from orcalike.data.columns.names import check_all_exist
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.sources.base import LazyBlocks, NewColumns, T, TableSource
from orcalike.data.sources.transform import Transform, joined
from orcalike.errors import DataError, UserCodeError
from orcalike.patches.spark import CacheEntry
from orcalike.shipping.salted_hashes import refusing_salted_hashes

TRIAL_ROWS = 7
_MOST_TRIAL_ROWS = 500  # among which some must work, where the others may be skipped


class TransformedSource(TableSource):
    """Its schema is what the function gives. Its blocks are what the function needs.

    Attributes:
        trial: The rows that the function was tried on, and `results` what it made of them.
    """

    def __init__(
        self, raw: TableSource, transform: Transform, trial: pa.Table, results: pa.Table
    ) -> None:
        self.raw, self.trial, self.results = raw, trial, results
        self.has_rows_now = raw.has_rows_now
        self.windowing = raw.windowing
        self.proportions = raw.proportions
        # Each block gets these types, since a Ray Dataset's blocks need not agree.
        own = {one.name: one.type for one in raw.schema}
        conversion = replace(transform.conversion, forms=own | dict(transform.conversion.forms))
        self.transform: Transform = replace(
            transform,
            conversion=conversion.only(transform.reads),
            makes=frozenset(results.column_names),
        )
        self._sample = joined(trial, {name: results[name] for name in results.column_names})

    @classmethod
    def tried(
        cls, raw: TableSource, transform: Transform, argument: str, *, trains: bool, skips: bool
    ) -> Self:
        """Tries the function on a few rows, to learn what it reads and what it gives."""
        names = collections.Counter(raw.schema.names)
        typed = transform.conversion.schema_of(raw.schema)
        usable = [x.name for x in typed if names[x.name] == 1 and x.type != pa.null()]
        trial = raw.head(usable, TRIAL_ROWS)
        if trial.num_rows == 0:
            raise no_rows(argument)
        of_all = replace(transform, reads=tuple(usable))
        if skips:
            trial = _rows_that_work(of_all, raw, trial)
        named: set[str] = set()
        columns = of_all.columns_of(trial)
        watched = functools.partial(_WatchedBatch, named=named)
        with (
            blaming_a_row(trial, lambda rows: of_all.apply(trial[rows]), argument),
            refusing_salted_hashes(transform.code.loaded),
        ):
            results = pa.table(transform.results(columns, trial.num_rows, watched))
            if trains and "training" in transform.options:  # for which it may read other columns
                transform.results(columns, trial.num_rows, watched, np.arange(trial.num_rows))
        reads = tuple(name for name in usable if name in named or not named)
        row_bytes = results.nbytes // trial.num_rows
        return cls(raw, replace(transform, reads=reads, row_bytes=row_bytes), trial, results)

    @classmethod
    def as_in_training(cls, raw: TableSource, transform: Transform, known: RawColumns) -> Self:
        """For rows that the function cannot be tried on."""
        assert known.transform is not None
        given = transform.conversion.with_fields(raw.schema).names
        check_all_exist(given, known.required, "transform")
        reads = tuple(filter(set(given).__contains__, known.transform.reads))
        transform = replace(transform, reads=reads, row_bytes=known.transform.row_bytes)
        return cls(raw, transform, pa.table({}), known.transform.made.empty_table())

    @property
    def schema(self) -> pa.Schema:
        made = self.transform.makes
        kept = [field for field in self.raw.schema if field.name not in made]
        return pa.schema(kept + [field for field in self._sample.schema if field.name in made])

    @property
    def names(self) -> list[str]:
        return self.raw.names

    def parts(self) -> list[TableSource]:
        parts: list[TableSource] = []
        for raw in self.raw.parts():
            part = copy.copy(self)
            part.raw = raw
            parts.append(part)
        return parts

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        if self.transform.makes.isdisjoint(columns) and rows > TRIAL_ROWS:
            return self.raw.head(columns, rows)
        return self._sample.select(list(columns)).slice(0, rows)

    def lazy_blocks(self, columns: Sequence[str]) -> LazyBlocks | None:
        return self.raw.lazy_blocks(self._needed_for(columns))

    def blocks(
        self, columns: Sequence[str], store: BlockStore
    ) -> contextlib.AbstractContextManager[Iterator[Block]]:
        return self.raw.blocks(self._needed_for(columns), store)

    def cache_entry(self) -> CacheEntry | None:
        return self.raw.cache_entry()

    def handle_of(self, value: T) -> Callable[[], T]:
        return self.raw.handle_of(value)

    def with_columns(self, new: NewColumns) -> Any:
        return self.raw.with_columns(replace(new, inputs=self._needed_for(new.inputs)))

    def _needed_for(self, columns: Sequence[str]) -> tuple[str, ...]:
        passed_on = [name for name in columns if name not in self.transform.makes]
        return tuple(dict.fromkeys([*self.transform.reads, *passed_on]))


def _rows_that_work(transform: Transform, raw: TableSource, trial: pa.Table) -> pa.Table:
    """If there are none, it returns the `trial`, which will show why."""

    def working(rows: pa.Table) -> Iterator[pa.Table]:
        for number in range(len(rows)):
            with contextlib.suppress(DataError, UserCodeError):
                transform.apply(rows[number : number + 1])
                yield rows[number : number + 1]

    found = list(working(trial))
    if not found:
        more = raw.head(trial.column_names, _MOST_TRIAL_ROWS)
        found = list(itertools.islice(working(more), TRIAL_ROWS))
    return pa.concat_tables(found).combine_chunks() if found else trial


class _WatchedBatch(dict[str, np.ndarray]):
    """Notes which columns are used by name, so that the others need not leave their source."""

    def __init__(self, columns: dict[str, np.ndarray], named: set[str]) -> None:
        super().__init__(columns)
        self._named = named

    def __getitem__(self, name: str) -> np.ndarray:
        self._named.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self._named.add(name)
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        self._named.update(super().keys())
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in vars(dict) and not name.startswith("_"):  # `items`, `get`, `copy`, ...
            self._named.update(dict.keys(self))
        return super().__getattribute__(name)
