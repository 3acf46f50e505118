"""Turns rows of Python values, from JSON or a database, into Arrow."""

import bisect
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from orcalike.data.columns.python_values import CONVERSION_ERRORS
from orcalike.errors import DataError

ArrowTypes = Mapping[str, pa.DataType]


class SpelledFloat(float):
    """A number that keeps its digits as text, where 1.10 is not 1.1."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def records_to_table(
    records: Sequence[Any], types: ArrowTypes, names: list[str], place: str, at: Sequence[int]
) -> pa.Table:
    """An error starts with `place` and the record's number in `at`, such as its line."""
    columns = {}
    for name in names:
        values = [record.get(name) for record in records]
        kind = types.get(name)
        if kind in (pa.string(), pa.large_string()):
            values = list(map(as_text, values))
        try:
            columns[name] = _array(values, kind)
        except CONVERSION_ERRORS:
            position = _first_misfit(values, kind)
            earlier = next((value for value in values[:position] if value is not None), None)
            wanted = f"the type {kind}" if kind else "a type that a column can have"
            if kind is None and earlier is not None:
                wanted = f"the type of the values before it, such as {repr(earlier)[:100]}"
            raise DataError(
                f"{place}{at[position]}: column {name!r} has the value "
                f"{repr(values[position])[:100]}, which does not have {wanted}. To read the "
                f"column as text, pass `column_types={{{name!r}: 'string'}}`."
            ) from None
    return pa.table(columns)


def _array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    kinds = set(map(type, values))
    if bool in kinds and kinds & {int, float} and kind is None:
        raise TypeError("Arrow would read true as 1.0")
    array = pa.array(values, kind if kind is not None and pa.types.is_map(kind) else None)
    return array if kind is None else array.cast(kind)


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def _first_misfit(values: list[Any], kind: pa.DataType | None) -> int:
    def fails(last: int) -> bool:
        try:
            return _array(values[: last + 1], kind) is None
        except CONVERSION_ERRORS:
            return True

    return bisect.bisect_left(range(len(values)), True, key=fails)
