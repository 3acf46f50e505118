"""Packs a table into one Arrow column a slot: checked, cast and joined, ready to become tensors.

A packed column has one of three forms. Dense: a fixed-size list. Varying: a list. Sparse: a
struct of two lists, positions and values. Every row is flat; the slot knows its shape.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from orcalike.errors import DataError
from orcalike.feed.casting import cast_numbers
from orcalike.feed.cells import Cells, offsets_of, positions_within, read_cells
from orcalike.feed.labels import encoded
from orcalike.feed.slots import Slot, rearranged

_DENSE_FROM = 0.25  # the share of stored values above which a dense form is no larger to speak of


def pack(table: pa.Table, slots: Sequence[Slot]) -> tuple[pa.Table, list[Slot]]:
    """Returns the packed rows, of which there must be one, and the slots with their shapes."""
    arrays, shaped = [], []
    for slot in slots:
        cells = [read_cells(name, table[name], slot.fills.get(name)) for name in slot.columns]
        if slot.classes is not None:
            cells = [encoded(column, slot.classes) for column in cells]
        slot = replace(
            slot,
            shape=_row_shape(cells, slot),
            padded=None in cells[0].shape,
            column_shapes=tuple(column.shape for column in cells),
        )
        arrays.append(_pack_slot(cells, slot, table.num_rows))
        shaped.append(slot)
    return pa.table(arrays, names=[str(number) for number in range(len(slots))]), shaped


def concatenate(tables: list[pa.Table]) -> pa.Table:
    """Joins packed tables, though a slot may be sparse in one and dense in another."""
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


def _row_shape(cells: list[Cells], slot: Slot) -> tuple[int, ...]:
    """The shape in which the model gets these rows, or the longest of them."""
    first = cells[0]
    if len(cells) > 1:
        return _fitted((sum(column.width for column in cells),), slot)
    inner = tuple(size or 0 for size in first.shape[1:])
    if first.shape[:1] != (None,):
        return _fitted(tuple(size or 0 for size in first.shape), slot)
    lengths = np.unique(first.counts) // max(math.prod(inner), 1)
    if not slot.varies:
        takes = f"the model's input {slot.port.name!r} takes shape {slot.port.shape}"
        raise DataError(
            f"{slot.subject} has rows of length {lengths[0]} and of length {lengths[-1]}, but "
            f"{takes if slot.role == 'input' else 'all must have one shape'}. Pad or cut them "
            "to one length, or declare `keras.Input(shape=(None,))`."
        )
    return [_fitted((int(length), *inner), slot) for length in lengths][-1]


def _fitted(seen: tuple[int, ...], slot: Slot) -> tuple[int, ...]:
    if slot.role == "label":
        return seen  # its loss decides, once all rows have been seen
    if slot.varies and seen[:1] == (0,):
        return tuple(size or 0 for size in slot.port.shape)
    shape = rearranged(seen, slot.port.shape)
    if shape is not None:
        return shape
    if slot.role == "weight":
        raise DataError(f"{slot.subject} has rows of shape {seen}, but a weight is one number.")
    raise DataError(
        f"{slot.subject} has rows of shape {seen}, but the model's input {slot.port.name!r} "
        f"takes shape {slot.port.shape}. Declare `keras.Input(shape={seen or (1,)})`, or change "
        "the columns in `feature_cols`."
    )


def _pack_slot(cells: list[Cells], slot: Slot, rows: int) -> pa.Array:
    counts = sum((column.counts for column in cells[1:]), cells[0].counts)
    width = math.prod(slot.shape)
    if width == 0 and not slot.varies:
        raise DataError(f"{slot.subject} holds only empty arrays.")

    if slot.dtype == "string":
        values = pa.concat_arrays([column.values.cast(pa.large_binary()) for column in cells])
        values = values.take(_row_major(cells)) if len(cells) > 1 else values
    elif any(column.positions is not None for column in cells):
        numbers = np.concatenate([cast_numbers(column, slot) for column in cells])
        order = _row_major(cells)
        positions = _joined_positions(cells)[order]
        if slot.sparse or (not slot.varies and len(numbers) < _DENSE_FROM * rows * width):
            return _sparse(counts, positions, pa.array(numbers[order]))
        dense = np.zeros((rows, width), slot.dtype)
        dense[np.repeat(np.arange(rows), counts), positions] = numbers[order]
        values, counts = pa.array(dense.ravel()), np.full(rows, width)
    elif len(cells) > 1:
        parts = [cast_numbers(column, slot).reshape(rows, column.width) for column in cells]
        values = pa.array(np.concatenate(parts, axis=1).ravel())
    else:
        values = pa.array(cast_numbers(cells[0], slot))

    if slot.sparse and (slot.varies or slot.dtype == "string"):
        return _sparse(counts, positions_within(counts), values)
    if slot.varies:
        return pa.LargeListArray.from_arrays(offsets_of(counts), values)
    packed = pa.FixedSizeListArray.from_arrays(values, width)
    return _sparse_from_dense(packed) if slot.sparse else packed


def _row_major(cells: list[Cells]) -> np.ndarray:
    """The order that turns values laid out column after column into row after row."""
    rows = [np.repeat(np.arange(len(column.counts)), column.counts) for column in cells]
    return np.argsort(np.concatenate(rows), kind="stable")


def _joined_positions(cells: list[Cells]) -> np.ndarray:
    starts = offsets_of(np.array([column.width for column in cells]))
    return np.concatenate(
        [
            start + (positions_within(c.counts) if c.positions is None else c.positions)
            for start, c in zip(starts, cells, strict=False)
        ]
    )


def _sparse(counts: np.ndarray, positions: np.ndarray, values: pa.Array) -> pa.Array:
    offsets = offsets_of(counts)
    parts = (pa.array(positions, pa.int64()), values)
    lists = [pa.LargeListArray.from_arrays(offsets, part) for part in parts]
    return pa.StructArray.from_arrays(lists, names=["positions", "values"])


def _sparse_from_dense(packed: pa.FixedSizeListArray) -> pa.Array:
    dense = packed.flatten().to_numpy(zero_copy_only=False).reshape(len(packed), -1)
    rows, positions = np.nonzero(dense)
    counts = np.bincount(rows, minlength=len(packed))
    return _sparse(counts, positions, pa.array(dense[rows, positions]))
