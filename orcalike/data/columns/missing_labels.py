"""Labels that only some rows have. A zero stands in for each, and its weight is NaN.

No other weight can be NaN, so the mark needs no tensor of its own on its way through groups,
windows and batches. `step/missing_labels.py` reads it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import FlatValues, innermost, offsets_of, read_flat_values
from orcalike.data.columns.labels import encoded
from orcalike.data.columns.mapping import ColumnMapping
from orcalike.data.columns.missing_values import filled
from orcalike.data.columns.types import is_nested, kind_of
from orcalike.errors import DataError


@dataclass(frozen=True)
class Labels:
    """One output's labels, as numbers.

    Attributes:
        is_missing: For each column, a mask over its values.
        lacks_row: Which rows have none of them.
    """

    columns: list[FlatValues]
    is_missing: list[np.ndarray]
    lacks_row: np.ndarray


def read_labels(table: pa.Table, mapping: ColumnMapping, lengths: np.ndarray | None) -> Labels:
    """`lengths` are those of the input that the labels follow."""
    columns = []
    masks = []
    lacking = []
    for name in mapping.columns:
        column = mapping.conversion.column(table, name)
        fill = mapping.conversion.fills.get(name)
        column = filled(column, fill)
        is_absent = _is_missing(column)
        present = column.filter(~is_absent) if is_absent.any() else column
        values, owners, _ = innermost(present)
        has_gap = _is_missing(filled(values, fill))
        bad_rows = np.zeros(len(column), bool) if mapping.may_be_missing else is_absent.copy()
        if not mapping.may_be_missing or mapping.classes is not None:
            bad_rows[np.flatnonzero(~is_absent)[owners[has_gap]]] = True
        if bad_rows.any():
            raise _refusal(name, mapping, bad_rows, has_null=column.null_count or values.null_count)
        flat = _as_numbers(name, present, mapping, is_nested(column.type))
        has_gap = has_gap if has_gap.any() else np.zeros(len(flat.values), bool)
        flat, is_added = with_rows_added(flat, is_absent, lengths if mapping.varies else None)
        mask = is_added.copy()
        mask[~is_added] = has_gap
        columns.append(flat)
        masks.append(mask)
        lacking.append(is_absent | (flat.rows_with(mask) & ~flat.rows_with(~mask)))
    return Labels(columns, masks, np.all(lacking, axis=0))


def _is_missing(values: pa.Array) -> np.ndarray:
    return values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _refusal(name: str, mapping: ColumnMapping, bad_rows: np.ndarray, has_null: int) -> DataError:
    remedy = 'pass `missing_labels="ignore"` to `from_keras`, which leaves them out of its loss'
    if mapping.may_be_missing:
        remedy = "remove it from the list, or make the whole list null"
    return DataError(
        f"Column {name!r} has {'a null' if has_null else 'a NaN'} for a label. Drop such rows with "
        f"`df.dropna(subset=[{name!r}])`, or {remedy}.",
        bad_rows=bad_rows,
    )


def _as_numbers(name: str, present: pa.Array, mapping: ColumnMapping, is_array: bool) -> FlatValues:
    classes = mapping.classes
    if len(present):
        fill = mapping.conversion.fills.get(name, None if classes else 0)
        flat = read_flat_values(name, present, fill)
        return flat if classes is None else encoded(flat, classes, mapping.spec)
    shape = mapping.spec.shape
    if not classes.one_hot if classes else mapping.spec.labels == "class_index":
        shape = shape[:-1]
    is_unlike_output = len(mapping.columns) > 1 or mapping.spec.labels == "any"
    is_one_value = is_unlike_output and not is_array and classes is None
    nothing = pa.array([], pa.string() if mapping.dtype == "string" else pa.int64())
    return FlatValues(name, nothing, () if is_one_value else shape, np.zeros(0, np.int64))


def with_rows_added(
    flat: FlatValues, is_absent: np.ndarray, lengths: np.ndarray | None
) -> tuple[FlatValues, np.ndarray]:
    """Puts a row of zeros wherever one is absent. Also returns which values it has added."""
    if not is_absent.any():
        return flat, np.zeros(len(flat.values), bool)
    shape = flat.shape
    counts = np.zeros(len(is_absent), np.int64)
    counts[~is_absent] = flat.counts
    if shape and (lengths is not None or shape[0] is None):
        inner = math.prod(size or 1 for size in shape[1:])
        counts[is_absent] = inner * (1 if lengths is None else lengths[is_absent])
        is_even = counts.min() == counts.max()
        shape = (int(counts[0]) // inner if is_even else None, *shape[1:])
    elif flat.positions is None:
        counts[is_absent] = flat.width
    is_added = is_absent.repeat(counts)
    places = pa.array(np.cumsum(~is_added) - 1, mask=is_added)
    zero = pa.scalar("" if kind_of(flat.values.type) == "text" else 0).cast(flat.values.type)
    values = flat.values.take(places).fill_null(zero)
    return replace(flat, values=values, shape=shape, counts=counts), is_added


def read_weights(
    table: pa.Table, mapping: ColumnMapping, labels: Labels, lengths: np.ndarray | None
) -> FlatValues:
    """A row without a label needs no weight. Without a column, each weighs 1."""
    lacks_row = labels.lacks_row
    lengths = lengths if mapping.varies else None
    shape = mapping.spec.shape[:1]
    if mapping.columns and not lacks_row.all():
        flat = mapping.conversion.flat_values(table.filter(~lacks_row), mapping.columns[0])
        flat = with_rows_added(flat, lacks_row, lengths)[0]
    else:
        counts = np.full(len(table), math.prod(x or 1 for x in shape))
        counts = counts if lengths is None else lengths
        flat = FlatValues("weight", pa.array(np.ones(counts.sum(), np.float32)), shape, counts)
    if not mapping.by_unit or flat.width > 1:
        return flat
    units = shape[0] or 1
    values = flat.values.take(np.arange(len(table)).repeat(units))
    return FlatValues(flat.name, values, shape, flat.counts * units)


def marked(weights: pa.Array, labels: Labels, mapping: ColumnMapping) -> pa.Array:
    """Takes and returns a packed column."""
    counts = pc.list_value_length(weights).to_numpy()
    if mapping.by_unit:
        is_missing = np.hstack([mask.reshape(len(counts), -1) for mask in labels.is_missing])
    else:
        _check_rows_are_whole(labels, mapping)
        is_missing = labels.lacks_row.repeat(counts)
    values = np.where(is_missing.ravel(), np.float32("nan"), weights.flatten().to_numpy())
    if mapping.varies:
        return pa.LargeListArray.from_arrays(offsets_of(counts), values)
    return pa.FixedSizeListArray.from_arrays(values, weights.type.list_size)


def _check_rows_are_whole(labels: Labels, mapping: ColumnMapping) -> None:
    pairs = zip(labels.columns, labels.is_missing, strict=True)
    is_partial = np.any([flat.rows_with(mask) for flat, mask in pairs], axis=0) & ~labels.lacks_row
    if is_partial.any():
        raise DataError(
            f"A row has only some of its labels for the output {mapping.output!r}. That needs "
            "Keras 3, an output of one axis, and a loss that scores each unit by itself, such as "
            "`mse` or `binary_crossentropy`. Else give each task an output of its own.",
            bad_rows=is_partial,
        )
