"""The user's `transform`: from a batch of columns to a batch of columns, as the data is read."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.flat_values import as_one_array, innermost, read_flat_values
from orcalike.data.columns.forms import in_form
from orcalike.data.columns.missing_values import Fill, filled
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.data.columns.python_values import CONVERSION_ERRORS, to_arrow_array
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.columns.row_hashes import mixed, row_hashes
from orcalike.data.columns.types import element_type, is_list, is_nested, kind_of
from orcalike.errors import DataError, blaming_user_code, reported_as
from orcalike.shipping.serialization import SerializedCode
from orcalike.utils.checks import counted, listing, type_name

Columns = dict[str, pa.Array]
Batch = dict[str, np.ndarray]
Caller = Callable[[Batch, np.ndarray], Any]  # calls the function on the rows of these numbers

_OPTIONS = ("training", "seeds")
_SEED_BITS = 31  # which every library takes as a seed


def options_of(function: Callable[..., Any]) -> list[str]:
    """The names of those parameters after its first that orcalike fills."""
    with contextlib.suppress(TypeError, ValueError):  # some built-ins have no signature
        return [x for x in list(inspect.signature(function).parameters)[1:] if x in _OPTIONS]
    return []


def training_seeds(seed: int, pass_number: int, row_numbers: np.ndarray) -> np.ndarray:
    salt = np.random.SeedSequence((seed, pass_number)).generate_state(1, np.uint64)
    return _as_seeds(row_numbers.astype(np.uint64) ^ salt)


def seeds_by_value(table: pa.Table) -> np.ndarray:
    return _as_seeds(row_hashes(table))


def _as_seeds(numbers: np.ndarray) -> np.ndarray:
    return (mixed(numbers) % 2**_SEED_BITS).astype(np.int64)


@dataclass(frozen=True, kw_only=True)
class Transform:
    """The user's function, serialized, with the columns that it reads.

    Attributes:
        stand_ins: Two values for each column that makes only labels, for the rows that lack it.
        features: What it must still make of those rows.
        options: Which of `training` and `seeds` it takes.
    """

    code: SerializedCode
    conversion: Conversion
    options: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    makes: frozenset[str] = frozenset()
    row_bytes: int = 0  # of what it gives
    stand_ins: pa.Table = field(default_factory=lambda: pa.table({}))
    features: tuple[str, ...] = ()

    def without_labels(self, known: RawColumns) -> "Transform":
        assert known.transform is not None
        features = tuple(known.transform.made.names)
        return replace(self, stand_ins=known.transform.stand_ins, features=features)

    def applied_in_slices(self, table: pa.Table) -> Iterator[pa.Table]:
        return map(self.apply, self.slices_of(table))

    def slices_of(self, table: pa.Table) -> Iterator[pa.Table]:
        """For a table whose result may be too large to hold."""
        rows = max(STEP_BLOCK_BYTES // max(self.row_bytes, 1), 1)
        return (table.slice(first, rows) for first in range(0, len(table), rows))

    def apply(self, table: pa.Table, seeds: np.ndarray | None = None) -> pa.Table:
        """The table's columns, with those that the function returns added or in their place.

        Rows that a step will train on come with their `training_seeds`.
        """
        return joined(table, self.results(self.columns_of(table), table.num_rows, seeds=seeds))

    def columns_of(self, table: pa.Table) -> Columns:
        given = set(table.column_names)  # a Spark function may lack the optional ones
        names = (name for name in self.reads if name in given)
        return {name: self.conversion.column(table, name, exactly=True) for name in names}

    def results(
        self,
        columns: Columns,
        rows: int,
        wrap: Callable[[Batch], Batch] = dict,
        seeds: np.ndarray | None = None,
    ) -> Columns:
        """`wrap` gets each batch before the function does."""
        groups = self.groups_of(columns, rows)
        call = self.caller(columns, rows, seeds)
        parts = [self._results_of(call, own, numbers, wrap) for numbers, own in groups]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate([numbers for numbers, _ in groups]))
        names = (name for name in parts[0] if all(name in part for part in parts))
        return {name: _concatenated(name, [x[name] for x in parts]).take(order) for name in names}

    def caller(self, columns: Columns, rows: int, seeds: np.ndarray | None = None) -> Caller:
        """Outside training, a row's seed follows from its values, so it has one answer anywhere."""
        training = seeds is not None
        if seeds is None and "seeds" in self.options:
            read = pa.table({name: columns[name] for name in sorted(columns)})
            seeds = _as_seeds(row_hashes(read) if columns else np.zeros(rows, np.uint64))

        def call(batch: Batch, numbers: np.ndarray) -> Any:
            given = {"training": training, "seeds": None if seeds is None else seeds[numbers]}
            return self.code.loaded(batch, **{name: given[name] for name in self.options})

        return call

    def groups_of(self, columns: Columns, rows: int) -> list[tuple[np.ndarray, Columns]]:
        """The numbers and the columns of rows that have their nulls in the same places.

        NumPy has no integer that is null, so one would change the dtype of all rows beside it.
        """
        marks = [x for name, array in columns.items() for x in self._null_marks(name, array)]
        if not marks:
            return [(np.arange(rows), columns)]
        order = np.lexsort(marks)
        is_new = np.any([mark[order][1:] != mark[order][:-1] for mark in marks], axis=0)
        groups = np.split(order, np.flatnonzero(is_new) + 1)
        return [(x, {name: array.take(x) for name, array in columns.items()}) for x in groups]

    def batches_of(self, columns: Columns, rows: int) -> list[Batch]:
        """Of one group. There is a batch for each stand-in, if the group needs any."""
        fills, needed = self.conversion.fills, []
        for name in self.stand_ins.column_names:
            if name not in columns or _lacks_values(filled(columns[name], fills.get(name))):
                needed.append(name)
        return [
            {
                name: _as_numpy(name, array, fills.get(name))
                for name, array in (columns | own).items()
            }
            for own in (
                {name: as_one_array(self.stand_ins[name]).take([n] * rows) for name in needed}
                for n in range(2 if needed else 1)
            )
        ]

    def _null_marks(self, name: str, array: pa.Array) -> list[np.ndarray]:
        marks = []
        if name in self.stand_ins.column_names:
            marks = [array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)]
        elif is_nested(array.type):
            if kind_of(array.type) is not None and _holds_null(array):
                values, owners, is_null = innermost(array)
                has_null = np.zeros(len(array), bool)
                has_null[owners[values.is_null().to_numpy(zero_copy_only=False)]] = True
                marks = [is_null, has_null]
        elif array.null_count:
            repaired = filled(array, self.conversion.fills.get(name))
            is_lost = repaired.null_count and _has_no_null_in_numpy(element_type(array.type))
            if is_lost or element_type(repaired.type) != element_type(array.type):
                marks = [array.is_null().to_numpy(zero_copy_only=False)]
        return [mark for mark in marks if mark.any()]

    def _results_of(
        self, call: Caller, columns: Columns, numbers: np.ndarray, wrap: Callable[[Batch], Batch]
    ) -> Columns:
        batches = self.batches_of(columns, len(numbers))
        first, *others = (self._called(call, wrap(batch), numbers) for batch in batches)
        if not others:
            return first
        if not all(
            name in first and are_same(first[name], others[0][name]) for name in self.features
        ):
            raise DataError(
                f"`transform` needs {listing(self.stand_ins.column_names)} for the features of "
                "some rows, and the data lacks it there. Add the column."
            )
        return {name: first[name] for name in self.features}

    def _called(self, call: Caller, batch: Batch, numbers: np.ndarray) -> Columns:
        with blaming_user_code(f"`transform`, given the columns {listing(dict.keys(batch))},"):
            result = call(batch, numbers)
        if not isinstance(result, Mapping):
            raise DataError(
                f"`transform` must return a dict from column names to arrays, but it returned a "
                f"{type_name(result)}."
            )
        return {
            str(name): _as_column(name, values, len(numbers)) for name, values in result.items()
        }


def joined(table: pa.Table, results: Columns) -> pa.Table:
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **results})


def are_same(one: pa.Array, other: pa.Array) -> bool:
    """For Arrow, a NaN is not equal to itself."""
    if one == other:
        return True
    pair = [innermost(array)[0] for array in (one, other)]
    if not all(pa.types.is_floating(values.type) for values in pair):
        return False
    left, right = (values.to_numpy(zero_copy_only=False) for values in pair)
    return np.array_equal(left, right, equal_nan=True)


def _has_no_null_in_numpy(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _holds_null(array: pa.Array) -> bool:
    return bool(array.null_count) or (is_list(array.type) and _holds_null(array.flatten()))


def _lacks_values(array: pa.Array) -> bool:
    return pc.any(array.is_null(nan_is_null=True)).as_py()


def _concatenated(name: str, parts: list[pa.Array]) -> pa.Array:
    """As floats if those hold the values of all groups, and else as integers."""
    kinds = list(dict.fromkeys(part.type for part in parts))
    for kind in sorted(kinds, key=lambda x: (kind_of(x) != "real", "double" not in str(x))):
        with contextlib.suppress(pa.ArrowException, DataError):
            if len(kinds) == 1 or kind_of(kind) != "integer":
                return pa.concat_arrays([part.cast(_any_length(kind)) for part in parts])
            whole = (in_form(name, part, kind, None, exactly=False) for part in parts)
            return pa.concat_arrays([part.cast(_any_length(kind)) for part in whole])
    raise DataError(
        f"`transform` returned {listing(map(str, kinds))} for {name!r} in rows with and without "
        "nulls, and no one type holds them. Return one type, or pass `fill_nulls`."
    )


def _any_length(kind: pa.DataType) -> pa.DataType:
    return pa.list_(_any_length(kind.value_type)) if is_list(kind) else kind


def _as_numpy(name: str, column: pa.Array, fill: Fill | None) -> np.ndarray:
    """Arrays of one length are stacked; others, and text, are Python objects."""
    array = filled(column, fill)
    if not is_nested(array.type):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if kind_of(array.type) is not None:
        with contextlib.suppress(DataError):  # the function may repair nulls and shapes
            flat = read_flat_values(name, column, fill)
            values = flat.values.to_numpy(zero_copy_only=False, writable=True)
            if flat.positions is not None:
                dense = np.zeros((len(column), flat.width), values.dtype)
                dense[np.repeat(np.arange(len(column)), flat.counts), flat.positions] = values
                return dense
            if None not in flat.shape:
                return values.reshape(len(column), *flat.shape)
    return array.to_pandas(integer_object_nulls=True).to_numpy(object, copy=True)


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
