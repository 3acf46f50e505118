"""Keras 3's updates of SGD and Adagrad, which XLA applies to a table in place.

That takes half the time of gathering the rows, updating them and writing them back.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from orcalike.embeddings.marked import scatter_add, total_of
from orcalike.patches import tensorflow as tf_runtime
from orcalike.utils.lazy_tf import Tensor, Variable, tf

_SHORTEST_STEP = 256


def usual_length(count: Tensor) -> Tensor:
    """Rounds up to 4, 5, 6 or 7 times a power of two, since XLA compiles once for each shape."""
    magnitude = tf.math.log(tf.cast(tf.maximum(count, 4), tf.float64)) / math.log(2)
    step = tf.bitwise.left_shift(tf.ones_like(count), tf.cast(magnitude, count.dtype) - 2)
    return count + -count % tf.maximum(step, _SHORTEST_STEP)


def update_in_place(
    optimizer: Any, variables: list[Variable], indices: Tensor, values: Tensor, rate: Tensor
) -> Tensor:
    """Takes the table, and Adagrad's accumulator if it has one. Returns the sum of the new rows."""
    dtype = variables[0].dtype
    added = usual_length(tf.size(indices)) - tf.size(indices)
    # Slices of zeros, for a row that changes anyway.
    indices = tf.pad(indices, [[0, added]], constant_values=tf.reduce_max(indices))
    values = tf.pad(tf.cast(values, dtype), [[0, added], [0, 0]])
    epsilon = getattr(optimizer, "epsilon", 0.0)
    update = _compiled(tf_runtime.current())
    return update(variables, indices, values, tf.cast(rate, dtype), epsilon)


@functools.lru_cache(1)
def _compiled(runtime: object) -> Callable[..., Tensor]:
    """Its traces do not outlive TensorFlow's runtime."""
    return tf.function(_update, autograph=False, jit_compile=True)


def _update(
    variables: list[Variable], indices: Tensor, values: Tensor, rate: Tensor, epsilon: float
) -> Tensor:
    """Keras 3 squares the slices of a repeated id one by one, before it adds them."""
    table, *accumulators = variables
    change = -rate * values
    for accumulator in accumulators:
        scatter_add(accumulator, indices, tf.square(values))
        change /= tf.sqrt(tf.gather(accumulator, indices) + epsilon)
    scatter_add(table, indices, change)
    return total_of([tf.gather(variable, indices) for variable in variables])
