"""Lets BatchNormalization compute the mean and the variance of the whole batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.model.statistics import BatchNorm, global_normalizations
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tensorflow import moments_hold_the_mean_constant
from orcalike.step.share import summed, summed_gradient
from orcalike.step.whole_batch import WholeBatch
from orcalike.utils.lazy_tf import Model, Tensor, tf


@contextlib.contextmanager
def normalizing_globally(model: Model, whole: WholeBatch, mode: BatchNorm) -> Iterator[None]:
    """A frozen layer, and one in inference, never asks for moments, and so costs nothing."""
    api = keras_api_of(model)
    moments = tf.autograph.experimental.do_not_convert(functools.partial(_moments, whole))
    with contextlib.ExitStack() as stack:
        for layer in global_normalizations(model, mode):
            stack.enter_context(api.with_moments(layer, moments))
        yield


def _moments(
    whole: WholeBatch, inputs: Tensor, axes: list[int], mask: Any, own: Callable[[], Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean, the variance and the number of values behind them.

    The gradient is written out, since that passes over the inputs far less often than TensorFlow's
    own would. What it saves pays for a part of the waiting for the other workers.
    """
    shape = [1 if axis in axes else size for axis, size in enumerate(inputs.shape)]
    counted = None if mask is None else tf.cast(mask, inputs.dtype)[..., None]
    own_count = _count(inputs, axes, counted)
    if whole.is_inside:
        return *own(), own_count
    whole.gathering.is_used = True
    fraction = whole.share.fraction

    @tf.custom_gradient
    def of_all_rows(values: Tensor) -> tuple[Any, Any]:
        own_mean, own_variance = own()
        mean, variance, count = _combined(own_mean, own_variance, own_count, whole)
        is_constant = mask is None and moments_hold_the_mean_constant()
        center = tf.reshape(tf.stop_gradient(mean) if is_constant else mean, shape)

        def gradient(of_mean: Tensor, of_variance: Tensor, _: Any) -> Tensor:
            both = summed_gradient(tf.stack([of_mean, 2 * of_variance]), fraction, whole.group)
            offset, slope = tf.unstack(tf.reshape(both / count, [2, *shape]))
            result = offset + slope * (values - center)
            return result if counted is None else tf.math.multiply_no_nan(result, counted)

        return (mean, variance, count), gradient

    return of_all_rows(inputs)


def _count(inputs: Tensor, axes: list[int], counted: Tensor | None) -> Tensor:
    if counted is None:
        return tf.reduce_prod(tf.cast(tf.gather(tf.shape(inputs), axes), tf.float64))
    for_each_value = tf.broadcast_to(tf.cast(counted, tf.float64), tf.shape(inputs))
    return tf.reshape(tf.reduce_sum(for_each_value, axes), [-1])[0]


def _combined(
    own_mean: Tensor, own_variance: Tensor, own_count: Tensor, whole: WholeBatch
) -> list[Tensor]:
    """In double precision, since the variance is a difference of large numbers."""
    mean = tf.cast(own_mean, tf.float64)
    squares = tf.cast(own_variance, tf.float64) + tf.square(mean)
    powers = tf.stack([tf.ones_like(mean), mean, squares]) * own_count
    counts, sums, squares = tf.unstack(summed(powers, whole.share.fraction, whole.group))
    counts = tf.maximum(tf.stop_gradient(counts), 1)
    mean = sums / counts
    variance = tf.nn.relu(squares / counts - tf.square(mean))
    return [tf.cast(x, own_mean.dtype) for x in (mean, variance, counts)]
