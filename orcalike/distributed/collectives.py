"""Sums and gathers tensors across the workers, inside a TensorFlow graph.

MultiWorkerMirroredStrategy connects the workers and reduces. The model is not created in its
scope: each worker has plain variables, which stay equal because all apply the same gradient.
Keras therefore behaves as in one process, and saving or reading a metric on one worker never
waits for the others.
"""

from typing import Any

from orcalike.model.lazy_tf import tf

_GATHER_GROUP = 1_000_003  # far from the keys that the strategy hands out
_MAX_GATHERED = 200_000  # values; measured on loopback, where a longer vector reduces faster
_FIRST_FIXED_KEY = 2**24  # above those of `_gather`


def is_gathered(length: int, workers: int) -> bool:
    """A ring gathers in half as many messages as it reduces in, but with longer ones."""
    return length * workers <= _MAX_GATHERED


class Collectives:
    def __init__(self, rank: int, size: int, *, gpu: bool = False) -> None:
        self.rank, self.size = rank, size
        self._device = "/GPU:0" if gpu else "/CPU:0"
        self._keys: dict[tuple[Any, ...], int] = {}
        self._strategy: Any = None
        if size > 1:
            # It must exist before any other TensorFlow operation in the process.
            experimental = tf.distribute.experimental
            way = experimental.CommunicationImplementation["NCCL" if gpu else "RING"]
            self._strategy = tf.distribute.MultiWorkerMirroredStrategy(
                communication_options=experimental.CommunicationOptions(implementation=way)
            )

    def sum(self, tensor: Any) -> Any:
        if self._strategy is None:
            return tensor
        with tf.device(self._device):  # else the sum would be sent to the CPU
            return self._strategy.reduce("SUM", tensor, axis=None)

    def combine_gradients(self, gradients: list[Any], share: Any, site: int) -> list[Any]:
        """The gradients of the whole batch, from those of this worker's `share` of its rows.

        All dense gradients travel in one collective, and all sparse ones in a second. `site`
        numbers the calls within a step.
        """
        dense = [g for g in gradients if g is not None and not isinstance(g, tf.IndexedSlices)]
        sparse = [g for g in gradients if isinstance(g, tf.IndexedSlices)]
        dtype = tf.float64 if any(g.dtype == tf.float64 for g in dense + sparse) else tf.float32
        share = tf.cast(share, dtype)

        parts = [tf.reshape(tf.cast(gradient, dtype), [-1]) for gradient in dense]
        flat = tf.math.multiply_no_nan(tf.concat(parts or [tf.zeros([0], dtype)], 0), share)
        if sparse:
            own = tf.stack([tf.size(g.indices) for g in sparse]) * tf.cast(share > 0, tf.int32)
            table = tf.one_hot(self.rank, self.size, dtype=dtype)[:, None] * tf.cast(own, dtype)
            flat = tf.concat([flat, tf.reshape(table, [-1])], 0)
        *sums, counts = tf.split(self._sum_vector(flat, site), [*map(tf.size, parts), -1])

        combined = {
            id(g): tf.ensure_shape(tf.cast(tf.reshape(part, tf.shape(g)), g.dtype), g.shape)
            for g, part in zip(dense, sums, strict=True)
        }
        if sparse:
            counts = tf.cast(tf.reshape(counts, [self.size, len(sparse)]), tf.int32)
            gathered = self._gather_slices(sparse, counts, share, site)
            combined.update(zip(map(id, sparse), gathered, strict=True))
        return [None if gradient is None else combined[id(gradient)] for gradient in gradients]

    def _sum_vector(self, vector: Any, site: int) -> Any:
        length = vector.shape[0]
        if self._device != "/CPU:0" or length is None or not is_gathered(length, self.size):
            return self.sum(vector)
        # All workers trace the same functions in the same order, and so number these alike.
        kind = (site, length, vector.dtype)
        key = self._keys.setdefault(kind, _FIRST_FIXED_KEY + len(self._keys))
        rows = tf.reshape(self._gather_as(vector, key), [self.size, length])
        return tf.add_n(tf.unstack(rows))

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
        padded = tf.pad(vector, [[0, units * unit - length]])
        gathered = self._gather_as(padded, (kind * 32 + exponent) * 32 + units)
        return tf.reshape(gathered, [self.size, -1])[:, :length]

    def _gather_as(self, vector: Any, key: Any) -> Any:
        return tf.raw_ops.CollectiveGatherV2(
            input=vector,
            group_size=self.size,
            group_key=_GATHER_GROUP,
            instance_key=key,
            ordering_token=[],
        )
