"""Packs a table into one Arrow column for each tensor: checked, cast and joined.

A packed column is a fixed-size list if it is dense, a list if its rows vary in length, and a
struct of positions and values if it is sparse. Every row is flat, and its mapping has its shape.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns import flat_values
from orcalike.data.columns.asides import pack_aside
from orcalike.data.columns.casting import cast_numbers, check_ids
from orcalike.data.columns.labels import encoded
from orcalike.data.columns.mapping import ColumnMapping, are_channels, rearranged
from orcalike.data.columns.missing_labels import Labels, marked, read_labels, read_weights
from orcalike.data.columns.missing_values import filled
from orcalike.data.columns.padding import RowTooLong
from orcalike.data.columns.row_hashes import row_hashes
from orcalike.errors import DataError
from orcalike.utils.checks import counted, listing

_DENSE_FROM = 0.25  # the share of stored values above which a dense form is no larger to speak of

# The most data that one worker turns into tensors, or runs, at a time.
STEP_BLOCK_BYTES = 16 * 2**20


Packed = tuple[pa.Table, list[ColumnMapping]]


def pack(table: pa.Table, mappings: Sequence[ColumnMapping], raw: pa.Table | None = None) -> Packed:
    """Returns the packed rows and the mappings with their shapes. The table must have a row.

    `raw` has the same rows before a transform.
    """
    arrays = []
    shaped = []
    lengths: dict[str, np.ndarray] = {}  # of the inputs' rows
    labels: dict[str | None, Labels] = {}  # that may be missing, by their outputs
    for mapping in mappings:
        if mapping.role == "aside":
            arrays.append(pack_aside(table if raw is None else raw, mapping))
            shaped.append(mapping)
            continue
        try:
            packed, mapping = _pack_tensor(table, mapping, lengths, labels)
        except DataError:
            if mapping.role == "label":  # if one is missing, it must not be filled like a feature
                read_labels(table, mapping, None)
            raise
        arrays.append(packed)
        shaped.append(mapping)
    return pa.table(arrays, names=[str(number) for number in range(len(mappings))]), shaped


def _pack_tensor(
    table: pa.Table,
    mapping: ColumnMapping,
    lengths: dict[str, np.ndarray],
    labels: dict[str | None, Labels],
) -> tuple[pa.Array, ColumnMapping]:
    """It adds to `lengths` and `labels` what the later tensors need."""
    if mapping.role == "key":
        return _key_column(table, mapping), mapping
    leaders = lengths.get(mapping.spec.length_of or "")
    if mapping.output is not None:
        columns = [read_weights(table, mapping, labels[mapping.output], leaders)]
    elif mapping.may_be_missing:
        labels[mapping.spec.name] = read_labels(table, mapping, leaders)
        columns = labels[mapping.spec.name].columns
    else:
        columns = [mapping.conversion.flat_values(table, name) for name in mapping.columns]
        if mapping.classes is not None:
            columns = [encoded(column, mapping.classes, mapping.spec) for column in columns]
    column_shapes = tuple(column.shape for column in columns)
    has_channels = mapping.role == "input" and are_channels(column_shapes, mapping.spec)
    if mapping.id_places:
        _check_ids(columns, mapping, has_channels)
    if has_channels:
        columns = [_stacked(columns, mapping)]
    mapping = replace(
        mapping,
        shape=_row_shape(columns, mapping),
        padded=None in columns[0].shape,
        column_shapes=column_shapes,
    )
    if mapping.may_be_missing:  # a block without any label must get the shape of the others
        mapping = mapping.aligned()
    packed = _pack_columns(columns, mapping, table.num_rows)
    if mapping.output is not None:
        packed = marked(packed, labels[mapping.output], mapping)
    if mapping.varies and mapping.shape:
        mapping = _following(mapping, row_lengths(packed, mapping), lengths)
        return within_max_length(packed, mapping)
    return packed, mapping


def concatenate(tables: list[pa.Table]) -> pa.Table:
    """Joins packed tables, even if a column is sparse in one and dense in another."""
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    columns = []
    for name in tables[0].column_names:
        parts = [table[name].combine_chunks() for table in tables]
        if any(is_sparse(part) for part in parts):
            parts = [part if is_sparse(part) else _sparse_from_dense(part) for part in parts]
        columns.append(pa.chunked_array(parts))
    return pa.table(columns, names=tables[0].column_names)


def is_sparse(packed: pa.Array) -> bool:
    return pa.types.is_struct(packed.type)


def row_lengths(packed: pa.Array, mapping: ColumnMapping) -> np.ndarray:
    """The size of each row's first axis before padding, for a mapping that `varies`."""
    lists = packed.field("values") if is_sparse(packed) else packed
    return pc.list_value_length(lists).to_numpy() // max(math.prod(mapping.shape[1:]), 1)


def _check_ids(
    columns: list[flat_values.FlatValues], mapping: ColumnMapping, has_channels: bool
) -> None:
    start = 0
    for number, column in enumerate(columns):
        places = _positions(column)
        places = places * len(columns) + number if has_channels else places + start
        is_id = np.isin(places, mapping.id_places) | (None in mapping.spec.shape)
        check_ids(column, mapping, is_id)
        start += math.prod(size or 0 for size in column.shape)


def dense_column(packed: pa.Array, mapping: ColumnMapping) -> pa.Array:
    if mapping.role == "key" or not is_sparse(packed):
        return packed
    positions, values = packed.flatten()
    rows = np.arange(len(packed)).repeat(pc.list_value_length(values).to_numpy())
    dense = np.zeros((len(packed), math.prod(mapping.shape)), mapping.dtype)
    dense[rows, positions.flatten().to_numpy()] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.FixedSizeListArray.from_arrays(dense.ravel(), dense.shape[1])


def within_max_length(packed: pa.Array, mapping: ColumnMapping) -> tuple[pa.Array, ColumnMapping]:
    """Cuts the longer rows of a mapping that `varies`, or refuses them."""
    padding = mapping.padding
    limit = padding and padding.max_length
    if not padding or not limit or mapping.shape[0] <= limit:
        return packed, mapping
    lengths = row_lengths(packed, mapping)
    values = (packed.field("values") if is_sparse(packed) else packed).flatten()
    width = math.prod(mapping.shape[1:])
    starts = flat_values.offsets_of(lengths)[:-1]
    if padding.keep is None:
        row = np.argmax(lengths > limit)
        raise RowTooLong(
            f"{mapping.subject} has a row of length {lengths[row]:,}, but its `max_length` is "
            f"{limit:,}. Drop such rows, or cut them with `Padding(max_length={limit}, "
            'keep="first")` or `keep="last"`.',
            bad_rows=lengths > limit,
        )
    kept = np.minimum(lengths, limit)
    starts += (lengths - kept) * (padding.keep == "last")
    positions = flat_values.positions_within(kept * width)
    values = values.take(np.repeat(starts * width, kept * width) + positions)
    mapping = replace(mapping, shape=(limit, *mapping.shape[1:]), padded=bool(kept.min() < limit))
    if is_sparse(packed):
        return _sparse(kept * width, positions, values), mapping
    return pa.LargeListArray.from_arrays(flat_values.offsets_of(kept * width), values), mapping


def _key_column(table: pa.Table, mapping: ColumnMapping) -> pa.Array:
    if mapping.hashed:
        return pa.array(row_hashes(pack(table, mapping.hashed)[0]))
    (name,) = mapping.columns
    values = filled(mapping.conversion.column(table, name), mapping.conversion.fills.get(name))
    try:
        return values.cast(mapping.key_type)
    except pa.ArrowException as error:
        raise DataError(
            f"Column {name!r} cannot be read as {mapping.key_type} ({error})."
        ) from None


def _following(
    mapping: ColumnMapping, lengths: np.ndarray, of_inputs: dict[str, np.ndarray]
) -> ColumnMapping:
    """Notes an input's lengths, and compares the others' with them before padding hides them."""
    if mapping.role == "input":
        of_inputs[mapping.spec.name] = lengths
        return mapping
    leader = mapping.spec.length_of
    if leader not in of_inputs:
        return mapping
    differs = lengths != of_inputs[leader]
    if differs.any() and mapping.spec.labels != "any":
        row = np.argmax(differs)
        raise DataError(
            f"{mapping.subject} has a row of {counted(int(lengths[row]), mapping.role)}, where the "
            f"input {leader!r} has length {of_inputs[leader][row]}. The loss needs one "
            f"{mapping.role} for each place. Give both the same length in every row."
        )
    return replace(mapping, follows=None if differs.any() else leader)


def _stacked(
    columns: list[flat_values.FlatValues], mapping: ColumnMapping
) -> flat_values.FlatValues:
    """Makes one column with a last axis of channels."""
    first, count = columns[0], len(columns)
    if mapping.dtype == "string":
        values = pa.concat_arrays([column.values.cast(pa.large_binary()) for column in columns])
    else:
        values = pa.array(np.concatenate([cast_numbers(column, mapping) for column in columns]))
    shape = (*first.shape, count) if mapping.varies else mapping.spec.shape
    counts = np.sum([column.counts for column in columns], axis=0)
    if any(column.positions is not None for column in columns):
        places = _joined_positions(columns)
        places = places % first.width * count + places // first.width
        rows = np.concatenate([np.arange(len(counts)).repeat(column.counts) for column in columns])
        order = np.lexsort([places, rows])
        return flat_values.FlatValues(first.name, values.take(order), shape, counts, places[order])
    if any((column.counts != first.counts).any() for column in columns):
        raise DataError(
            f"The columns {listing(mapping.columns, limit=8)} are the channels of the input "
            f"{mapping.spec.name!r}, but in some row they differ in length. Make them equally long."
        )
    order = np.arange(len(values)).reshape(count, -1).T.ravel()
    return flat_values.FlatValues(first.name, values.take(order), shape, counts)


def _row_shape(columns: list[flat_values.FlatValues], mapping: ColumnMapping) -> tuple[int, ...]:
    """The shape in which the model gets these rows, or the longest of them."""
    first = columns[0]
    if len(columns) > 1:
        return _fitted((sum(column.width for column in columns),), mapping)
    inner = tuple(size or 0 for size in first.shape[1:])
    if first.shape[:1] != (None,):
        return _fitted(tuple(size or 0 for size in first.shape), mapping)
    lengths = np.unique(first.counts) // max(math.prod(inner), 1)
    if not mapping.varies:
        takes = f"the model's input {mapping.spec.name!r} takes shape {mapping.spec.shape}"
        raise DataError(
            f"{mapping.subject} has rows of length {lengths[0]} and of length {lengths[-1]}, but "
            f"{takes if mapping.role == 'input' else 'all must have one shape'}. Pad or cut them "
            "to one length with `padding`, or declare `keras.Input(shape=(None,))`."
        )
    return [_fitted((int(length), *inner), mapping) for length in lengths][-1]


def _fitted(seen: tuple[int, ...], mapping: ColumnMapping) -> tuple[int, ...]:
    if mapping.role == "label" or (mapping.role == "weight" and mapping.spec.shape):
        return seen  # its loss decides, once all rows have been seen
    if mapping.varies and seen[:1] == (0,):
        return tuple(size or 0 for size in mapping.spec.shape)
    shape = rearranged(seen, mapping.spec.shape)
    if shape is not None:
        return shape
    if mapping.role == "weight":
        raise DataError(f"{mapping.subject} has rows of shape {seen}, but a weight is one number.")
    raise DataError(
        f"{mapping.subject} has rows of shape {seen}, but the model's input {mapping.spec.name!r} "
        f"takes shape {mapping.spec.shape}. Declare `keras.Input(shape={seen or (1,)})`, or change "
        "the columns in `feature_cols`."
    )


def _pack_columns(
    columns: list[flat_values.FlatValues], mapping: ColumnMapping, rows: int
) -> pa.Array:
    counts = sum((column.counts for column in columns[1:]), columns[0].counts)
    width = math.prod(mapping.shape)
    if width == 0 and not mapping.varies:
        raise DataError(f"{mapping.subject} holds only empty arrays.")

    if mapping.dtype == "string":
        values = pa.concat_arrays([column.values.cast(pa.large_binary()) for column in columns])
        values = values.take(_row_major(columns)) if len(columns) > 1 else values
    elif any(column.positions is not None for column in columns):
        numbers = np.concatenate([cast_numbers(column, mapping) for column in columns])
        order = _row_major(columns)
        positions = _joined_positions(columns)[order]
        if mapping.sparse or (not mapping.varies and len(numbers) < _DENSE_FROM * rows * width):
            return _sparse(counts, positions, pa.array(numbers[order]))
        dense = np.zeros((rows, width), mapping.dtype)
        dense[np.repeat(np.arange(rows), counts), positions] = numbers[order]
        values, counts = pa.array(dense.ravel()), np.full(rows, width)
    elif len(columns) > 1:
        parts = [cast_numbers(column, mapping).reshape(rows, column.width) for column in columns]
        values = pa.array(np.concatenate(parts, axis=1).ravel())
    else:
        values = pa.array(cast_numbers(columns[0], mapping))

    if mapping.sparse and (mapping.varies or mapping.dtype == "string"):
        return _sparse(counts, flat_values.positions_within(counts), values)
    if mapping.varies:
        return pa.LargeListArray.from_arrays(flat_values.offsets_of(counts), values)
    packed = pa.FixedSizeListArray.from_arrays(values, width)
    return _sparse_from_dense(packed) if mapping.sparse else packed


def _row_major(columns: list[flat_values.FlatValues]) -> np.ndarray:
    """The order that turns values laid out column after column into row after row."""
    rows = [np.repeat(np.arange(len(column.counts)), column.counts) for column in columns]
    return np.argsort(np.concatenate(rows), kind="stable")


def _joined_positions(columns: list[flat_values.FlatValues]) -> np.ndarray:
    starts = flat_values.offsets_of(np.array([column.width for column in columns]))
    return np.concatenate(list(map(np.add, starts, map(_positions, columns))))


def _positions(column: flat_values.FlatValues) -> np.ndarray:
    if column.positions is None:
        return flat_values.positions_within(column.counts)
    return column.positions


def _sparse(counts: np.ndarray, positions: np.ndarray, values: pa.Array) -> pa.Array:
    offsets = flat_values.offsets_of(counts)
    parts = (pa.array(positions, pa.int64()), values)
    lists = [pa.LargeListArray.from_arrays(offsets, part) for part in parts]
    return pa.StructArray.from_arrays(lists, names=["positions", "values"])


def _sparse_from_dense(packed: pa.FixedSizeListArray) -> pa.Array:
    dense = packed.flatten().to_numpy(zero_copy_only=False).reshape(len(packed), -1)
    rows, positions = np.nonzero(dense)
    counts = np.bincount(rows, minlength=len(packed))
    return _sparse(counts, positions, pa.array(dense[rows, positions]))
