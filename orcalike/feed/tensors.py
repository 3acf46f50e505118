"""Turns packed columns into tensors, and takes rows out of tensors."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.feed.cells import as_one_array, positions_within
from orcalike.feed.packing import is_sparse
from orcalike.feed.slots import Binding, Slot
from orcalike.feed.steps import RUN_BYTES
from orcalike.model.lazy_tf import tf
from orcalike.model.signature import leaves, map_leaves


def to_batch(packed: pa.Table, binding: Binding) -> tuple[Any, ...]:
    columns = zip(packed.columns, binding.slots, strict=True)
    return binding.arrange([to_tensor(as_one_array(column), slot) for column, slot in columns])


def batch_spec(binding: Binding) -> tuple[Any, ...]:
    return binding.arrange([_spec(slot) for slot in binding.slots])


def tensor_bytes(binding: Binding) -> int:
    """The size of one row once padding and zeros are written out."""
    dense = [slot for slot in binding.slots if not slot.sparse and not slot.port.ragged]
    return sum(math.prod(slot.shape) * _itemsize(slot.dtype) for slot in dense)


def rows_a_run(binding: Binding) -> int:
    return max(RUN_BYTES // max(tensor_bytes(binding), 1), 1)


def has_plain_values(slot: Slot) -> bool:
    """Whether its packed values are the texts of its tensor, with no padding to add."""
    return slot.dtype == "string" and not slot.varies and not slot.sparse


def to_dense(packed: pa.Array, slot: Slot) -> np.ndarray:
    """Pads short rows with zeros, or with empty strings."""
    rows, width = len(packed), math.prod(slot.shape)
    values, counts, positions = _parts(packed)
    if positions is None and len(values) == rows * width:
        return values.reshape(rows, *slot.shape)
    dense = np.full((rows, width), b"" if slot.dtype == "string" else 0, values.dtype)
    columns = positions_within(counts) if positions is None else positions
    dense[np.repeat(np.arange(rows), counts), columns] = values
    return dense.reshape(rows, *slot.shape)


def count_rows(batch: Any) -> Any:
    first = leaves(batch)[0]
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int32)
    return tf.shape(first)[0]


def slice_rows(batch: Any, start: Any, stop: Any) -> Any:
    def take(tensor: Any) -> Any:
        if not isinstance(tensor, tf.SparseTensor):
            return tensor[start:stop]
        origin = tf.cast(tf.stack([start] + [0] * (tensor.shape.rank - 1)), tf.int64)
        size = tf.concat([[tf.cast(stop - start, tf.int64)], tensor.dense_shape[1:]], axis=0)
        part = tf.sparse.slice(tensor, origin, size)
        if not tf.executing_eagerly():
            part.set_shape([None, *tensor.shape[1:]])
        return part

    return map_leaves(take, batch)


def take_rows(batch: Any, start: Any, count: Any) -> Any:
    """Where `count` is a Python number the result has a fixed shape, as XLA needs."""
    if not isinstance(count, int):
        return slice_rows(batch, start, start + count)
    return map_leaves(
        lambda t: tf.slice(t, [start] + [0] * (t.shape.rank - 1), [count, *t.shape[1:]]), batch
    )


def join_rows(batches: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts))
        return tf.concat(parts, axis=0)

    return batches[0] if len(batches) == 1 else map_leaves(join, *batches)


def to_tensor(packed: pa.Array, slot: Slot) -> Any:
    if slot.sparse:
        values, counts, positions = _parts(packed)
        assert positions is not None
        rows = np.repeat(np.arange(len(packed)), counts)
        indices = np.stack([rows, *np.unravel_index(positions, slot.shape)], axis=1)
        return tf.SparseTensor(indices, tf.constant(values, slot.dtype), (len(packed), *slot.shape))
    if slot.port.ragged and slot.varies:
        values, counts, _ = _parts(packed)
        lengths = counts // max(math.prod(slot.shape[1:]), 1)
        flat = tf.constant(values.reshape(lengths.sum(), *slot.shape[1:]), slot.dtype)
        return tf.RaggedTensor.from_row_lengths(flat, lengths.astype(np.int64), validate=False)
    return tf.constant(to_dense(packed, slot), slot.dtype)


def _spec(slot: Slot) -> Any:
    if slot.port.ragged and slot.varies:
        return tf.RaggedTensorSpec((None, None, *slot.shape[1:]), slot.dtype, ragged_rank=1)
    shape = (None, *slot.shape[1:]) if slot.varies and slot.shape else slot.shape
    return (tf.SparseTensorSpec if slot.sparse else tf.TensorSpec)((None, *shape), slot.dtype)


def _parts(packed: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The values, their number in each row, and for sparse rows their positions."""
    positions = None
    if is_sparse(packed):
        position_lists, packed = packed.flatten()
        positions = position_lists.flatten().to_numpy()
    values = packed.flatten().to_numpy(zero_copy_only=False)
    return values, pc.list_value_length(packed).to_numpy(), positions


def _itemsize(dtype: str) -> int:
    return 32 if dtype == "string" else np.dtype(dtype).itemsize
