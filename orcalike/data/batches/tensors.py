"""Turns packed columns into tensors."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import as_one_array, offsets_of, positions_within
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import STEP_BLOCK_BYTES, is_sparse
from orcalike.model.signature import Shape
from orcalike.utils.lazy_tf import tf

_ALIGNMENT = 64


def to_batch(packed: pa.Table, binding: Binding) -> tuple[Any, ...]:
    columns = zip(packed.columns, binding.mappings, strict=True)
    return binding.arrange([to_tensor(as_one_array(values), one) for values, one in columns])


def batch_spec(binding: Binding) -> tuple[Any, ...]:
    return binding.arrange([tensor_spec(mapping) for mapping in binding.mappings])


def tensor_bytes(binding: Binding) -> int:
    """The size of one row once its zeros are written out, in the tensors of one length."""
    dense = [x for x in binding.mappings if not (x.sparse or x.spec.ragged or x.is_uneven)]
    return sum(math.prod(mapping.shape) * _itemsize(mapping.dtype) for mapping in dense)


def rows_at_once(binding: Binding) -> int:
    return max(STEP_BLOCK_BYTES // max(tensor_bytes(binding), 1), 1)


def has_plain_values(mapping: ColumnMapping) -> bool:
    """Whether its packed values are the texts of its tensor, with no padding to add."""
    return mapping.dtype == "string" and not mapping.varies and not mapping.sparse


def to_dense(packed: pa.Array, mapping: ColumnMapping) -> np.ndarray:
    """Pads short rows to the mapping's shape."""
    rows, width = len(packed), math.prod(mapping.shape)
    values, counts, positions = _parts(packed)
    if positions is None and len(values) == rows * width:
        return values.reshape(rows, *mapping.shape)
    fill = mapping.fill.encode() if isinstance(mapping.fill, str) else mapping.fill
    dense = np.full((rows, width), fill, values.dtype)
    columns = positions_within(counts) if positions is None else positions
    dense[np.repeat(np.arange(rows), counts), columns] = values
    return dense.reshape(rows, *mapping.shape)


def to_tensor(packed: pa.Array, mapping: ColumnMapping) -> Any:
    if mapping.sparse:
        values, counts, positions = _parts(packed)
        assert positions is not None
        rows = np.repeat(np.arange(len(packed)), counts)
        indices = np.stack([rows, *np.unravel_index(positions, mapping.shape)], axis=1)
        shape = (len(packed), *mapping.shape)
        return tf.SparseTensor(indices, tf.constant(values, mapping.dtype), shape)
    if mapping.spec.ragged and mapping.varies:
        return to_ragged(packed, mapping)
    dense = to_dense(packed, mapping)
    if dense.dtype.kind in "fiu" and dense.dtype == mapping.dtype and _is_aligned(dense):
        shared = tf.experimental.dlpack.from_dlpack(pa.array(dense.ravel()).__dlpack__())
        return tf.reshape(shared, dense.shape)
    return tf.constant(dense, mapping.dtype)


def to_ragged(packed: pa.Array, mapping: ColumnMapping) -> Any:
    values, counts, _ = _parts(packed)
    splits = offsets_of(counts // max(math.prod(mapping.shape[1:]), 1))
    flat = tf.constant(values.reshape(splits[-1], *mapping.shape[1:]), mapping.dtype)
    return tf.RaggedTensor.from_row_splits(flat, splits, validate=False)


def ragged_spec(mapping: ColumnMapping) -> Any:
    return tf.RaggedTensorSpec((None, None, *mapping.shape[1:]), mapping.dtype, ragged_rank=1)


def _is_aligned(array: np.ndarray) -> bool:
    """TensorFlow can use such memory without a copy. With any other, it aborts the process."""
    return array.size > 0 and array.ctypes.data % _ALIGNMENT == 0


def tensor_spec(mapping: ColumnMapping) -> Any:
    if mapping.spec.ragged and mapping.varies:
        return ragged_spec(mapping)
    shape: Shape = mapping.shape
    if mapping.varies and shape:
        shape = (mapping.fixed_length, *shape[1:])
    return (tf.SparseTensorSpec if mapping.sparse else tf.TensorSpec)((None, *shape), mapping.dtype)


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
