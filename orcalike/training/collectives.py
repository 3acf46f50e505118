"""Sums and gathers tensors across the workers, inside a TensorFlow graph.

MultiWorkerMirroredStrategy connects the workers and reduces. The model is not created in its
scope: each worker has plain variables, which stay equal because all apply the same gradient.
Keras therefore behaves as in one process, and saving or reading a metric on one worker never
waits for the others.
"""

from typing import Any

from orcalike.model.lazy_tf import tf

_GATHER_GROUP = 1_000_003  # far from the keys that the strategy hands out


class Collectives:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # It must exist before any other TensorFlow operation in the process.
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy() if size > 1 else None

    def sum(self, tensor: Any) -> Any:
        if self._strategy is None:
            return tensor
        return self._strategy.reduce("SUM", tensor, axis=None)

    def combine_gradients(self, gradients: list[Any], share: Any, site: int) -> list[Any]:
        """The gradients of the whole batch, from those of this worker's `share` of its rows.

        All dense gradients travel in one all-reduce, and all sparse ones in one gather. `site`
        numbers the calls within a step.
        """
        dense = [g for g in gradients if g is not None and not isinstance(g, tf.IndexedSlices)]
        sparse = [g for g in gradients if isinstance(g, tf.IndexedSlices)]
        dtype = tf.float64 if any(g.dtype == tf.float64 for g in dense + sparse) else tf.float32
        share = tf.cast(share, dtype)

        parts = [tf.reshape(tf.cast(gradient, dtype), [-1]) for gradient in dense]
        flat = tf.math.multiply_no_nan(tf.concat(parts or [tf.zeros([0], dtype)], 0), share)
        own_counts = [tf.size(g.indices) * tf.cast(share > 0, tf.int32) for g in sparse]
        count_table = tf.one_hot(self.rank, self.size, dtype=dtype)[:, None] * tf.cast(
            tf.stack(own_counts) if sparse else tf.zeros([0]), dtype
        )
        total = self.sum(tf.concat([flat, tf.reshape(count_table, [-1])], 0) if sparse else flat)
        *sums, counts = tf.split(total, [*map(tf.size, parts), -1])

        combined = {
            id(g): tf.ensure_shape(tf.cast(tf.reshape(part, tf.shape(g)), g.dtype), g.shape)
            for g, part in zip(dense, sums, strict=True)
        }
        if sparse:
            counts = tf.cast(tf.reshape(counts, [self.size, len(sparse)]), tf.int32)
            gathered = self._gather_slices(sparse, counts, share, site)
            combined.update(zip(map(id, sparse), gathered, strict=True))
        return [None if gradient is None else combined[id(gradient)] for gradient in gradients]

    def _gather_slices(self, gradients: list[Any], counts: Any, share: Any, site: int) -> list[Any]:
        """Keeps repeated indices apart, since Keras clips and squares them one by one."""
        dtype = share.dtype
        index_dtype = tf.int64 if dtype == tf.float64 else tf.int32
        longest = tf.reduce_max(counts, axis=0)
        tables = []
        for number, gradient in enumerate(gradients):
            own = counts[self.rank, number]
            width = tf.reduce_prod(tf.shape(gradient.values)[1:])
            values = tf.reshape(tf.cast(gradient.values[:own], dtype) * share, [own, width])
            indices = tf.bitcast(tf.cast(gradient.indices[:own], index_dtype), dtype)
            table = tf.concat([indices[:, None], values], axis=1)
            tables.append(tf.pad(table, [[0, longest[number] - own], [0, 0]]))
        payload = tf.concat([tf.reshape(table, [-1]) for table in tables], 0)
        parts = tf.split(self._gather(payload, site), [*map(tf.size, tables)], axis=1)

        gathered = []
        for number, gradient in enumerate(gradients):
            shape = tf.concat([[self.size], tf.shape(tables[number])], 0)
            used = tf.sequence_mask(counts[:, number], longest[number])
            table = tf.gather_nd(tf.reshape(parts[number], shape), tf.where(used))
            table = tf.ensure_shape(table, [None, None])
            rows = tf.concat([tf.shape(table)[:1], tf.shape(gradient.values)[1:]], 0)
            values = tf.cast(tf.reshape(table[:, 1:], rows), gradient.dtype)
            values = tf.ensure_shape(values, [None, *gradient.values.shape[1:]])
            indices = tf.cast(tf.bitcast(table[:, 0], index_dtype), gradient.indices.dtype)
            gathered.append(tf.IndexedSlices(values, indices, gradient.dense_shape))
        return gathered

    def _gather(self, vector: Any, site: int) -> Any:
        """One row a worker. The length is equal on all, but may change from step to step.

        The strategy's own gather fails on such a change inside a loop, because a collective's
        key is tied to its first shape. So lengths are rounded up, and each gets its own key.
        """
        length = tf.size(vector)
        magnitude = tf.math.log(tf.cast(tf.maximum(length, 1), tf.float64)) / 0.6931471805599453
        exponent = tf.maximum(tf.cast(magnitude, tf.int32) - 3, 6)
        unit = tf.bitwise.left_shift(1, exponent)
        units = length // unit + 1
        kind = 2 * site + int(vector.dtype == tf.float64)
        gathered = tf.raw_ops.CollectiveGatherV2(
            input=tf.pad(vector, [[0, units * unit - length]]),
            group_size=self.size,
            group_key=_GATHER_GROUP,
            instance_key=(kind * 32 + exponent) * 32 + units,
            ordering_token=[],
        )
        return tf.reshape(gathered, [self.size, -1])[:, :length]
