"""The user's `transform`: from a batch of columns to a batch of columns, as the data is read."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orcalike.cluster.context import Context
from orcalike.cluster.serialization import SerializedCode, serialize
from orcalike.data.columns.binding import check_all_exist, no_rows
from orcalike.data.columns.flat_values import as_one_array, read_flat_values
from orcalike.data.columns.missing_values import Fill, filled
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.data.columns.raw_columns import RawColumns, TransformColumns
from orcalike.data.columns.types import CONVERSION_ERRORS, is_nested, kind_of, to_arrow_array
from orcalike.data.sources.base import Block, LazyBlocks, NewColumns, T, TableSource
from orcalike.data.sources.spark_cache import CacheEntry
from orcalike.errors import DataError, UserCodeError, blaming_user_code, reported_as
from orcalike.utils.checks import counted, listing, type_name

_TRIAL_ROWS = 7
_MAX_COLUMNS_TO_LEAVE_OUT = 200  # one at a time


@dataclass(frozen=True, kw_only=True)
class Transform:
    """The user's function, serialized, with the columns that it reads."""

    code: SerializedCode
    reads: tuple[str, ...]
    fills: Mapping[str, Fill]
    makes: frozenset[str] = frozenset()
    row_bytes: int = 0  # of what it gives

    def applied_in_slices(self, table: pa.Table) -> Iterator[pa.Table]:
        """For a table whose result may be too large to hold."""
        rows = max(STEP_BLOCK_BYTES // max(self.row_bytes, 1), 1)
        return (self.apply(table.slice(first, rows)) for first in range(0, len(table), rows))

    def apply(self, table: pa.Table) -> pa.Table:
        """The table's columns, with those that the function returns added or in their place."""
        return _joined(table, self.results(self.batch_of(table), table.num_rows))

    def batch_of(self, table: pa.Table) -> dict[str, np.ndarray]:
        given = set(table.column_names)  # a Spark function may lack the optional ones
        names = (name for name in self.reads if name in given)
        return {name: _as_numpy(name, table[name], self.fills.get(name)) for name in names}

    def results(self, batch: dict[str, np.ndarray], rows: int) -> dict[str, pa.Array]:
        with blaming_user_code(f"`transform`, given the columns {listing(dict.keys(batch))},"):
            result = self.code.loaded(batch)
        if not isinstance(result, Mapping):
            raise DataError(
                f"`transform` must return a dict from column names to arrays, but it returned a "
                f"{type_name(result)}."
            )
        return {str(name): _as_column(name, values, rows) for name, values in result.items()}


class TransformedSource(TableSource):
    """Its schema is what the function gives. Its blocks are what the function needs."""

    def __init__(
        self, raw: TableSource, transform: Transform, head: pa.Table, results: pa.Table
    ) -> None:
        self._raw, self._head, self._results = raw, head, results
        self.has_rows_now = raw.has_rows_now
        self.made = frozenset(results.column_names)
        self.transform: Transform = dataclasses.replace(transform, makes=self.made)
        self._sample = _joined(head, {name: results[name] for name in results.column_names})

    @classmethod
    def tried(
        cls, raw: TableSource, function: Any, fills: Mapping[str, Fill], argument: str
    ) -> Self:
        """Tries the function on a few rows, to learn what it reads and what it gives."""
        names = collections.Counter(raw.schema.names)
        usable = [
            field.name
            for field in raw.schema
            if names[field.name] == 1 and (field.type != pa.null() or field.name in fills)
        ]
        head = raw.head(usable, _TRIAL_ROWS)
        if head.num_rows == 0:
            raise no_rows(argument)
        trial = Transform(code=_serialized(function), reads=tuple(usable), fills=fills)
        batch = _WatchedBatch(trial.batch_of(head))
        results = pa.table(trial.results(batch, head.num_rows))
        reads, row_bytes = tuple(filter(batch.was_read, usable)), results.nbytes // head.num_rows
        return cls(raw, dataclasses.replace(trial, reads=reads, row_bytes=row_bytes), head, results)

    @classmethod
    def as_in_training(
        cls, raw: TableSource, function: Any, fills: Mapping[str, Fill], known: RawColumns
    ) -> Self:
        """For rows that the function cannot be tried on."""
        assert known.transform is not None
        check_all_exist(raw.schema.names, known.required, "transform")
        given, row_bytes = set(raw.schema.names), known.transform.row_bytes
        reads = tuple(name for name in known.transform.reads if name in given)
        transform = Transform(
            code=_serialized(function), reads=reads, fills=fills, row_bytes=row_bytes
        )
        return cls(raw, transform, pa.table({}), known.transform.made.empty_table())

    def raw_columns(self, features: Sequence[str], labels: Sequence[str]) -> RawColumns:
        """Finds what the features are made from, by leaving out columns that the function reads."""
        transform, made = self.transform, [name for name in features if name in self.made]
        passed_on = set(features) - self.made
        trial = transform.batch_of(self._head)

        def results_without(names: Sequence[str]) -> dict[str, pa.Array]:
            batch = {name: values.copy() for name, values in trial.items() if name not in names}
            with contextlib.suppress(DataError, UserCodeError):
                return transform.results(batch, self._head.num_rows)
            return {}

        again = results_without([])  # a feature that is random can only be checked for presence
        fixed = {n for n in made if n in again and again[n] == as_one_array(self._results[n])}
        optional: list[str] = []
        is_wide = len(transform.reads) > _MAX_COLUMNS_TO_LEAVE_OUT
        for name in transform.reads:
            if name not in passed_on and (name in labels or not is_wide):
                results = results_without([*optional, name])
                if results and all(
                    n in results and (n not in fixed or results[n] == again[n]) for n in made
                ):
                    optional.append(name)
        required = passed_on | set(transform.reads) - set(optional)
        # The columns that are named as features keep that order, and the others the table's.
        names = [n for n in dict.fromkeys([*features, *self._raw.schema.names]) if n in required]
        return RawColumns(
            pa.schema(map(self._raw.schema.field, names + optional)),
            tuple(optional),
            TransformColumns(
                transform.reads, self._results.select(made).schema, transform.row_bytes
            ),
        )

    @property
    def schema(self) -> pa.Schema:
        kept = [field for field in self._raw.schema if field.name not in self.made]
        return pa.schema(kept + [f for f in self._sample.schema if f.name in self.made])

    @property
    def names(self) -> list[str]:
        return self._raw.names

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        if self.made.isdisjoint(columns) and rows > _TRIAL_ROWS:
            return self._raw.head(columns, rows)
        return self._sample.select(list(columns)).slice(0, rows)

    def lazy_blocks(self, columns: Sequence[str]) -> LazyBlocks | None:
        return self._raw.lazy_blocks(self._needed_for(columns))

    def blocks(
        self, columns: Sequence[str], context: Context
    ) -> contextlib.AbstractContextManager[Iterator[Block]]:
        return self._raw.blocks(self._needed_for(columns), context)

    def cache_entry(self) -> CacheEntry | None:
        return self._raw.cache_entry()

    def share(self, value: T) -> Callable[[], T]:
        return self._raw.share(value)

    def with_columns(self, new: NewColumns) -> Any:
        return self._raw.with_columns(dataclasses.replace(new, inputs=self._needed_for(new.inputs)))

    def _needed_for(self, columns: Sequence[str]) -> tuple[str, ...]:
        passed_on = [name for name in columns if name not in self.made]
        return tuple(dict.fromkeys([*self.transform.reads, *passed_on]))


class _WatchedBatch(dict[str, np.ndarray]):
    """Notes which columns are used by name, so that the others need not leave their source."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        super().__init__(columns)
        self._named: set[str] = set()

    def was_read(self, name: str) -> bool:
        return name in self._named or not self._named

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


def _serialized(function: Any) -> SerializedCode:
    return serialize(function, {"transform": function})


def _joined(table: pa.Table, results: dict[str, pa.Array]) -> pa.Table:
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **results})


def _as_numpy(name: str, column: pa.ChunkedArray, fill: Fill | None) -> np.ndarray:
    """Arrays of one length are stacked; others, and text, are Python objects."""
    array = filled(as_one_array(column), fill)
    if is_nested(array.type) and kind_of(array.type) is not None:
        with contextlib.suppress(DataError):  # the function may repair nulls and shapes
            flat = read_flat_values(name, column, fill)
            values = flat.values.to_numpy(zero_copy_only=False, writable=True)
            if flat.positions is not None:
                dense = np.zeros((len(column), flat.width), values.dtype)
                dense[np.repeat(np.arange(len(column)), flat.counts), flat.positions] = values
                return dense
            if None not in flat.shape:
                return values.reshape(len(column), *flat.shape)
    return array.to_numpy(zero_copy_only=False, writable=True)


def _as_column(name: str, values: Any, rows: int) -> pa.Array:
    failure = f"`transform` returned a {type_name(values)} for {name!r}, which cannot be read as"
    with reported_as(DataError, f"{failure} numbers, texts or arrays", *CONVERSION_ERRORS):
        if isinstance(values, list | tuple):
            values = [row.numpy() if hasattr(row, "numpy") else row for row in values]
        else:
            values = np.asarray(values.numpy() if hasattr(values, "numpy") else values)
        if len(values) == rows:
            return to_arrow_array(values)
    raise DataError(
        f"`transform` got {counted(rows, 'row')}, and returned {len(values):,} for {name!r}. It "
        "must give one row for each; filter the data beforehand."
    )
