"""Replaces missing values, which are nulls and NaN, with the values that the user gave."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns import times
from orcalike.data.columns.types import (
    column_name,
    declared_type,
    element_type,
    is_nested,
    is_time,
    is_vector,
    kind_of,
)
from orcalike.errors import ArgumentError, ModelError, reported_as

Fill = str | int | float | bool
STATISTICS = ("mean", "median")  # in a column of text, these are only words


def checked_fills(given: Any) -> dict[str, Fill]:
    """As plain values, which JSON can hold."""
    if given is None:
        return {}
    pairs = given.items() if isinstance(given, Mapping) else [(None, None)]
    fills: Any = {
        column_name(name): x.item() if isinstance(x, np.generic) else x for name, x in pairs
    }
    for name, value in fills.items():
        is_number = isinstance(value, int | float) and math.isfinite(value)
        if not isinstance(name, str) or not (is_number or isinstance(value, str)):
            raise ArgumentError(
                "`fill_nulls` must map column names to a string or a finite number, like "
                f"{{'age': 0, 'site': ''}}; got {given!r}."
            )
    return fills


def holds_numbers(kind: pa.DataType) -> bool:
    is_plain = not is_vector(kind) and not is_time(element_type(kind))
    return is_plain and kind_of(kind) in ("integer", "real")


def filled_schema(schema: pa.Schema, fills: Mapping[str, Fill]) -> pa.Schema:
    """A column of nothing but nulls takes its type from its fill, and others must suit theirs."""
    fields = list(schema)
    for number, field in enumerate(fields):
        if (value := fills.get(field.name)) is None:
            continue
        if declared_type(field) in ("null", "void"):
            fields[number] = pa.field(field.name, pa.scalar(value).type)
        elif is_time(element_type(field.type)):  # which takes a number or ISO text
            continue
        elif value in STATISTICS and holds_numbers(field.type):
            raise ModelError(
                f"The {value} that fills column {field.name!r} is not known yet. Call `fit` on a "
                "table first, if only with `epochs=0`."
            )
        elif (kind := kind_of(field.type)) and (kind == "text") != isinstance(value, str):
            raise ArgumentError(
                f"`fill_nulls` has {value!r} for column {field.name!r}, which has type "
                f"{declared_type(field)}. Give it {'a string' if kind == 'text' else 'a number'}."
            )
    return pa.schema(fields)


def filled(values: pa.Array, value: Fill | None) -> pa.Array:
    """In an array column, it fills missing values inside the arrays, but not a missing array."""
    if value is None or is_nested(values.type):
        return values
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    missing = values.is_null(nan_is_null=True)
    if not missing.true_count:
        return values
    if pa.types.is_null(values.type):
        return pa.repeat(value, len(values))
    if is_time(values.type):
        return values.fill_null(_as_time(value, values.type))
    try:
        given = Decimal(str(value)) if pa.types.is_decimal(values.type) else value
        fill = pa.scalar(given).cast(values.type)
        exact = isinstance(value, str) or pa.types.is_floating(values.type) or fill.as_py() == given
    except (ArithmeticError, pa.ArrowException):
        exact = False
    if not exact:  # such as 0.5 for integers
        values, fill = values.cast(pa.float64()), pa.scalar(float(value))
    return pc.if_else(missing, fill, values)


def _as_time(value: Fill, kind: pa.DataType) -> pa.Scalar:
    if not isinstance(value, str):
        return times.from_number(value, kind)
    with reported_as(ArgumentError, f"`fill_nulls` has {value!r}, which is no ISO time", Exception):
        return times.as_in_training(pa.array([value]), kind, None)[0]
