"""Counts, slices and joins the rows of nested tensors."""

from typing import Any

from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves, map_leaves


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
