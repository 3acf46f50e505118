"""Turns one worker's gradients into those of the whole batch, with the least communication."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from orcalike.collectives.communicator import Communicator
from orcalike.embeddings.access import current_access
from orcalike.embeddings.dynamic import dynamic_table_of
from orcalike.patches.keras.api import KerasApi, keras_api_of
from orcalike.patches.tensorflow import is_tape_recording
from orcalike.step.share import summed
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf

# A table of at most so many values is sent whole, which saves the collective for its slices.
_SMALL_TABLE = 2**18
_BUCKET_BYTES = 4 * 2**20


def accumulators_of(model: Model) -> list[Variable]:
    """Each worker fills these from its own rows. Their mean is what one process would hold."""
    api = keras_api_of(model)
    return [v for one in api.built_optimizers(model) for v in api.accumulators(one).values()]


def steps_until_update(model: Model) -> int:
    """Returns 0 if no gradient is waiting in an accumulator."""
    api = keras_api_of(model)
    for optimizer in filter(api.accumulators, api.built_optimizers(model)):
        return -int(api.steps_taken(optimizer).numpy()) % optimizer.gradient_accumulation_steps
    return 0


@dataclass(frozen=True)
class GradientReducer:
    """`share` is this worker's fraction of the batch's rows.

    Attributes:
        optimizer: The one that will get the gradients, if nothing else can see them.
        accumulating: False reduces this step's gradients alone, whatever has built up.
    """

    api: KerasApi
    optimizer: Any
    communicator: Communicator
    share: Tensor
    accumulating: bool = True

    def reduce(self, gradients: list[Tensor], weights: list[Variable]) -> list[Tensor]:
        """For gradients that already count by the share."""
        pairs = list(zip(gradients, weights, strict=True))
        maxima = [gradient for gradient, weight in pairs if _is_maximum(weight)]
        is_left = [self._is_left_to_owners(*pair) for pair in pairs]
        others = itertools.compress(pairs, [not left for left in is_left])
        added = [(gradient, weight) for gradient, weight in others if not _is_maximum(weight)]
        sums = iter(self._sum(*zip(*added, strict=True)) if added else ())
        largest = iter(_in_one_vector(maxima, self._maximum) if maxima else ())
        return [
            gradient if left else next(largest if _is_maximum(weight) else sums)
            for (gradient, weight), left in zip(pairs, is_left, strict=True)
        ]

    def _is_left_to_owners(self, gradient: Tensor, weight: Variable) -> bool:
        """For a table's slices, if the optimizer does nothing with them before the update."""
        optimizer = self.optimizer
        is_direct = optimizer is not None and self.api.applies_as_given(optimizer)
        is_last = not is_tape_recording()  # or the loss has asked for it
        return (
            is_direct and is_last and current_access().takes_unsummed(optimizer, weight, gradient)
        )

    def average(self, gradients: list[Tensor], weights: list[Variable]) -> list[Tensor]:
        pairs = zip(gradients, weights, strict=True)
        weighted = [g if _is_maximum(weight) else _scaled(g, self.share) for g, weight in pairs]
        return self.reduce(weighted, weights)

    def _maximum(self, vector: Tensor) -> Tensor:
        return self.communicator.all_reduce(tf.where(self.share > 0, vector, -math.inf), "max")

    def _sum(self, gradients: Sequence[Tensor], weights: Sequence[Variable]) -> list[Tensor]:
        optimizer = self.optimizer
        accumulators = self.api.accumulators(optimizer) if optimizer else {}
        is_dynamic = [dynamic_table_of(weight) is not None for weight in weights]
        waits = self.accumulating and not any(is_dynamic)
        if waits and all(id(weight) in accumulators for weight in weights):
            dense = list(map(_dense, gradients, weights))
            return self._once_an_update(dense, [accumulators[id(weight)] for weight in weights])
        is_linear = optimizer and self.api.updates_linearly(optimizer)

        def prepared(gradient: Tensor, weight: Variable) -> Tensor:
            if isinstance(gradient, tf.IndexedSlices):
                is_small = math.prod(weight.shape) <= _SMALL_TABLE
                if not (is_small and is_linear) or current_access().has_table(weight):
                    return gradient
            return gradient if dynamic_table_of(weight) else _dense(gradient, weight)

        sums = sum_gradients(list(map(prepared, gradients, weights)), self.share, self.communicator)
        return [_enclosing(x) if is_so else x for x, is_so in zip(sums, is_dynamic, strict=True)]

    def _once_an_update(
        self, gradients: list[Tensor], accumulators: list[Variable]
    ) -> list[Tensor]:
        workers = self.communicator.size
        scale = tf.sign(self.share) * workers
        own = [tf.math.multiply_no_nan(g, tf.cast(scale, g.dtype)) for g in gradients]

        def all_so_far() -> list[Tensor]:
            sums = [(g + held) / workers for g, held in zip(own, accumulators, strict=True)]
            for held in accumulators:
                held.assign(tf.zeros(held.shape, held.dtype))
            return sum_gradients(sums, tf.constant(1.0), self.communicator)

        step = self.api.steps_taken(self.optimizer) + 1
        updates = tf.equal(step % self.optimizer.gradient_accumulation_steps, 0)
        return tf.nest.flatten(tf.cond(updates, all_so_far, lambda: own))


def _is_maximum(weight: Variable) -> bool:
    """Float8 training passes the largest values of a batch off as gradients."""
    return getattr(weight, "overwrite_with_gradient", False)


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        values = _scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)


def sum_gradients(gradients: list[Tensor], share: Tensor, group: Communicator) -> list[Tensor]:
    """Sums each gradient over the workers that have a share.

    Dense gradients go in buckets, the last layer's first, so that each can be on its way while the
    backward pass computes the next. All sparse gradients go together.
    """

    def total(vector: Tensor) -> Tensor:
        return summed(vector, share, group, group.sum_gradients)

    dense = [g for g in gradients if not isinstance(g, tf.IndexedSlices)]
    sparse = [g for g in gradients if isinstance(g, tf.IndexedSlices)]
    combined = dict[int, Tensor]()
    for bucket in grouped_by_size(reversed(dense), _BUCKET_BYTES // _wide(dense).size, _known_size):
        combined.update(zip(map(id, bucket), _in_one_vector(bucket, total), strict=True))
    if sparse:
        combined.update(zip(map(id, sparse), _gather_slices(sparse, share, group), strict=True))
    return [combined[id(gradient)] for gradient in gradients]


def _wide(gradients: Sequence[Tensor]) -> Any:
    return tf.float64 if any(g.dtype == tf.float64 for g in gradients) else tf.float32


def _known_size(gradient: Tensor) -> int:
    return gradient.shape.num_elements() or 0


def _in_one_vector(gradients: Sequence[Tensor], reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
    dtype = _wide(gradients)
    parts = [tf.reshape(tf.cast(gradient, dtype), [-1]) for gradient in gradients]
    total = reduce(tf.concat(parts, 0))
    return [
        tf.ensure_shape(tf.cast(tf.reshape(part, tf.shape(g)), g.dtype), g.shape)
        for g, part in zip(gradients, tf.split(total, list(map(tf.size, parts))), strict=True)
    ]


def _gather_slices(gradients: list[Tensor], share: Tensor, group: Communicator) -> list[Tensor]:
    """Keeps repeated indices apart, since Keras clips and squares them one by one."""
    dtype = _wide(gradients)
    words = tf.int64.size // dtype.size  # in an index
    own_counts = tf.stack([tf.size(g.indices) for g in gradients]) * tf.cast(share > 0, tf.int32)
    counts = tf.cast(group.all_gather(tf.cast(own_counts, tf.int64)), tf.int32)  # as a GPU needs
    longest = tf.reduce_max(counts, axis=0)
    parts = []
    for number, gradient in enumerate(gradients):
        own = own_counts[number]
        padding = [[0, longest[number] - own]]
        indices = tf.bitcast(tf.pad(tf.cast(gradient.indices[:own], tf.int64), padding), dtype)
        values = tf.cast(gradient.values[:own], dtype)
        inner = [[0, 0]] * (gradient.values.shape.rank - 1)
        parts += [tf.reshape(indices, [-1]), tf.reshape(tf.pad(values, padding + inner), [-1])]
    received = group.all_gather(tf.concat([*parts, _padding(parts)], 0))
    *parts, _ = tf.split(received, [*map(tf.size, parts), -1], axis=1)

    gathered = []
    for number, gradient in enumerate(gradients):
        used = tf.where(tf.reshape(tf.sequence_mask(counts[:, number], longest[number]), [-1]))[
            :, 0
        ]
        indices = tf.reshape(parts[2 * number], [-1, words] if words > 1 else [-1])
        indices = tf.gather(tf.bitcast(indices, tf.int64), used)
        rows = tf.concat([[group.size * longest[number]], tf.shape(gradient.values)[1:]], 0)
        values = tf.cast(tf.gather(tf.reshape(parts[2 * number + 1], rows), used), gradient.dtype)
        values = tf.ensure_shape(values, [None, *gradient.values.shape[1:]])
        indices = tf.cast(indices, gradient.indices.dtype)
        gathered.append(tf.IndexedSlices(values, indices, gradient.dense_shape))
    return gathered


def _padding(parts: list[Tensor]) -> Tensor:
    """Rounds their length up by an eighth at most, since each new length has a cost to set up."""
    length = tf.add_n(list(map(tf.size, parts)))
    magnitude = tf.math.log(tf.cast(tf.maximum(length, 1), tf.float64)) / math.log(2)
    unit = tf.bitwise.left_shift(1, tf.maximum(tf.cast(magnitude, tf.int32) - 3, 6))
    return tf.zeros([unit - length % unit], parts[0].dtype)


def _enclosing(gradient: Tensor) -> Tensor:
    """One worker does not know how far the others' addresses go, which a dense form would need."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows = tf.maximum(tf.reduce_max(gradient.indices), 0) + 1
    shape = tf.stack([rows, *gradient.values.shape[1:]])
    return tf.IndexedSlices(gradient.values, gradient.indices, shape)


def _dense(gradient: Tensor, weight: Variable) -> Tensor:
    return tf.ensure_shape(tf.convert_to_tensor(gradient), weight.shape)
