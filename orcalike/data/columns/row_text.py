"""Shows one row in a message."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import as_one_array, innermost
from orcalike.data.columns.mapping import Binding
from orcalike.data.columns.types import is_nested, kind_of
from orcalike.utils.redaction import is_secret

MOST_COLUMNS = 100
_MOST_VALUES = 12
_MOST_CHARACTERS = 300
_MOST_BYTES = 16


def row_text(row: pa.Table) -> str:
    shown = zip(row.column_names[:MOST_COLUMNS], map(as_one_array, row.columns), strict=False)
    more = len(row.columns) - MOST_COLUMNS
    texts = [f"{name}={_value_text(name, column)}" for name, column in shown]
    return ", ".join(texts) + f", and {more:,} more columns" * (more > 0)


def packed_row_text(row: pa.Table, binding: Binding) -> str:
    columns: dict[str, pa.Array] = {}
    for mapping, packed in zip(binding.mappings, map(as_one_array, row.columns), strict=True):
        if pa.types.is_struct(packed.type):
            packed = packed.field("values")
        values = packed if mapping.role == "key" else packed.flatten()
        count = len(mapping.columns)
        is_one_each = count and math.prod(mapping.shape[bool(mapping.row_spec) :]) == count
        if is_one_each and len(values) % count == 0:
            for number, name in enumerate(mapping.columns):
                own = values[number::count]
                columns.setdefault(name, own if len(own) == 1 else _as_list(own))
        elif count:
            columns.setdefault(" and ".join(mapping.columns), _as_list(values))
    return row_text(pa.table(columns))


def _as_list(values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays([0, len(values)], values)


def _value_text(name: str, column: pa.Array) -> str:
    if column.null_count or not is_nested(column.type) or kind_of(column.type) is None:
        value = column[0].as_py()
        return "***" if is_secret(name, value) else _short(value, column.type)
    values = innermost(column)[0]
    texts = [_short(value, values.type) for value in values[:_MOST_VALUES].to_pylist()]
    if len(values) <= _MOST_VALUES:
        return f"[{', '.join(texts)}]"
    extent = ""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        least, most = (_short(x, values.type) for x in pc.min_max(values).as_py().values())
        extent = f" from {least} to {most}"
    return f"[{', '.join(texts)}, ...] ({len(values):,} values{extent})"


def _short(value: Any, kind: pa.DataType) -> str:
    if value is None:
        return "null"
    if isinstance(value, bytes) and len(value) > _MOST_BYTES:
        return f"{value[:_MOST_BYTES]!r}... ({len(value):,} bytes)"
    if pa.types.is_float32(kind):
        return str(np.float32(value))
    text = repr(value) if isinstance(value, str | bytes) else str(value)
    return text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS)
