"""Finds which columns a `transform` needs for the features, by trying it with others or none."""

import contextlib
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.python_values import CONVERSION_ERRORS
from orcalike.data.columns.raw_columns import RawColumns, TransformColumns
from orcalike.data.sources.transform import Columns, are_same
from orcalike.data.sources.transformed import TransformedSource
from orcalike.errors import DataError, UserCodeError
from orcalike.shipping.user_objects import has_slots, slots_in
from orcalike.utils.redaction import is_secret

_MAX_COLUMNS_TO_LEAVE_OUT = 200  # one at a time
_MAX_CONSTANTS = 100
_MADE_UP = (1, 0, 10**6, -(10**6), "1", "0")


def needed_columns(
    source: TransformedSource, schema: pa.Schema, features: Sequence[str], labels: Sequence[str]
) -> RawColumns:
    """`schema` has the types of the columns that the transform passes on."""
    transform, trials = source.transform, _Trials(source, features, labels)
    passed_on = set(features) - transform.makes
    optional: list[str] = []
    stand_ins = {x: transform.stand_ins[x] for x in transform.stand_ins.column_names}
    is_wide = len(transform.reads) > _MAX_COLUMNS_TO_LEAVE_OUT
    for name in transform.reads:
        if name in passed_on or name in stand_ins or (is_wide and name not in labels):
            continue
        if trials.keep_the_features(trials.results(without=[*optional, name])):
            optional.append(name)
        elif (pair := trials.stand_ins_for(name)) is not None:
            stand_ins[name] = pair

    # The columns that are named as features keep that order, and the others the table's.
    used = passed_on | set(transform.reads) - set(optional)
    names = [name for name in dict.fromkeys([*features, *source.raw.schema.names]) if name in used]
    required = [name for name in names if name not in stand_ins]
    # Arguments go by position, so a column can be optional only if it comes last.
    last = names[len(required) :] if names[: len(required)] == required else []
    given = {one.name: one for one in schema} | {
        name: pa.field(name, values.type) for name, values in trials.columns.items()
    }
    made = source.results.select(trials.features).schema
    return RawColumns(
        pa.schema(given[name] for name in required + last + optional),
        (*last, *optional),
        TransformColumns(transform.reads, made, transform.row_bytes, pa.table(stand_ins)),
    )


class _Trials:
    """Runs the function on the first rows again, with some of their columns changed."""

    def __init__(
        self, source: TransformedSource, features: Sequence[str], labels: Sequence[str]
    ) -> None:
        self._transform, self._rows = source.transform, source.trial.num_rows
        self.columns = self._transform.columns_of(source.trial)
        self.features = [name for name in features if name in self._transform.makes]
        self._labels = [name for name in labels if name in self._transform.makes]
        self._usual = self.results()
        first = {name: as_one_array(source.results[name]) for name in self.features}
        # A feature that is random can only be checked for presence.
        self._fixed = [x for x in first if x in self._usual and are_same(first[x], self._usual[x])]

    def results(self, without: Sequence[str] = (), changed: Columns | None = None) -> Columns:
        columns = {name: x for name, x in self.columns.items() if name not in without}
        with (
            contextlib.suppress(DataError, UserCodeError),
            warnings.catch_warnings(action="ignore"),
        ):
            return self._transform.results(columns | (changed or {}), self._rows)
        return {}

    def keep_the_features(self, results: Columns) -> bool:
        is_whole = bool(results) and all(name in results for name in self.features)
        return is_whole and all(are_same(results[x], self._usual[x]) for x in self._fixed)

    def stand_ins_for(self, name: str) -> pa.Array | None:
        """Two values that give different labels, if no value at all changes a feature."""
        if not self._labels or self._fixed != self.features:
            return None
        tried = []
        for value in self._values_for(self.columns[name]):
            if results := self.results(changed={name: value.take([0] * self._rows)}):
                if not self.keep_the_features(results):
                    return None
                tried.append((value, [results.get(x, pa.nulls(0)) for x in self._labels]))
        # The made-up values are preferred, since these two are saved with the model.
        tried = tried[len(self.columns[name].drop_null()) :] + tried
        for value, labels in tried[1:]:
            if not all(map(are_same, labels, tried[0][1])):
                return pa.concat_arrays([tried[0][0], value])
        return None

    def _values_for(self, column: pa.Array) -> Iterator[pa.Array]:
        """The column's own, and then those at which the function may take another branch."""
        own = column.drop_null()
        yield from (own.slice(row, 1) for row in range(len(own)))
        constants = list(dict.fromkeys(_constants_of(self._transform.code.loaded)))
        for value in (*_MADE_UP, *constants[:_MAX_CONSTANTS]):
            with contextlib.suppress(*CONVERSION_ERRORS):
                yield pa.array([value]).cast(column.type)


def _constants_of(function: Any) -> Iterator[Any]:
    slots = slots_in(function) if has_slots(function) else ()
    pending = [function, *(x.value for x in slots if not is_secret(x.path, x.value))][::-1]
    for _ in range(100 * _MAX_CONSTANTS):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, str | int | float):
            yield value
        elif isinstance(value, types.FunctionType):
            pending += value.__code__.co_consts
        elif isinstance(value, types.CodeType):
            pending += value.co_consts
        elif isinstance(value, dict | list | tuple | set | frozenset):
            pending += list(value)[:_MAX_CONSTANTS]
