"""NumPy arrays, arranged as Keras takes them: `(x, y, sample_weight)`, with tuples and dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.columns.python_values import CONVERSION_ERRORS, to_arrow_array
from orcalike.data.sources.base import NewColumns, OwnColumns
from orcalike.data.sources.in_memory import InMemorySource
from orcalike.errors import ArgumentError, DataError, reported_as
from orcalike.shipping.captures import refuse_unserializable
from orcalike.utils.checks import type_name

_PARTS = ("x", "y", "sample_weight")


class ArraySource(InMemorySource):
    """Its columns are named as the user would write them: `x`, `x[0]`, `y['price']`."""

    def __init__(self, data: Any, argument: str) -> None:
        self._argument = argument
        self._columns: dict[str, pa.Array] = {}
        parts = data if isinstance(data, tuple) else (data,)
        if not 1 <= len(parts) <= len(_PARTS):
            raise ArgumentError(
                f"`{argument}` is a tuple of {len(parts)} parts. Pass `(x, y)` or "
                "`(x, y, sample_weight)`; several inputs go in a tuple or dict inside `x`."
            )
        self.own_columns = OwnColumns(*map(self._add, _PARTS, parts))
        lengths = {name: len(column) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(
                f"The arrays in `{argument}` differ in their number of rows: {lengths}."
            )

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({name: column.type for name, column in self._columns.items()})

    def table(self, columns: Sequence[str]) -> pa.Table:
        return pa.table({name: self._columns[name] for name in columns})

    def with_columns(self, new: NewColumns) -> Any:
        if not len(next(iter(self._columns.values()))):
            raise DataError(f"`{self._argument}` has no rows.")
        return new.as_arrays(self._parts(new.inputs))

    def _add(self, name: str, part: Any) -> Any:
        """Returns the part's columns in the form of `feature_cols`."""
        if part is None:
            return None
        if isinstance(part, Mapping):
            return {key: self._add_array(f"{name}[{key!r}]", item) for key, item in part.items()}
        if isinstance(part, list | tuple) and part and all(_has_rows(item) for item in part):
            return [[self._add_array(f"{name}[{i}]", item)] for i, item in enumerate(part)]
        return self._add_array(name, part)

    def _add_array(self, name: str, values: Any) -> str:
        refuse_unserializable(values, f"{name}` in `{self._argument}")
        failure = f"`{name}` in `{self._argument}` is a {type_name(values)} that cannot be read"
        with reported_as(ArgumentError, f"{failure} as an array", *CONVERSION_ERRORS):
            array = values if isinstance(values, list) else np.asarray(values)
            if isinstance(array, np.ndarray) and array.ndim == 0:
                raise TypeError("it has no rows")
            self._columns[name] = to_arrow_array(array)
        return name


def refuse_labels_as(argument: str, value: object, call: str) -> None:
    """Keras takes the labels as its second argument."""
    if _has_rows(value) or isinstance(value, list | tuple | Mapping):
        raise ArgumentError(
            f"The second argument of `{call}` is `{argument}`, but it got a {type_name(value)}. "
            f"Pass features and labels as one tuple: `{call}((x, y))`."
        )


def _has_rows(value: object) -> bool:
    return len(getattr(value, "shape", ())) > 0
