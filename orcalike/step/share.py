"""One worker's part of a batch, and sums over the workers that a gradient can pass through.

A worker's loss is a mean over its own rows, so it counts by the worker's fraction of the batch.
A tape's backward pass starts from that fraction. Every gradient in it is then the one that a single
process would compute for those rows, and gradients simply add up.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from orcalike.collectives.communicator import Communicator
from orcalike.utils.context_variables import holding
from orcalike.utils.lazy_tf import Tensor, tf

_is_weighted = ContextVar("is_weighted", default=False)


class Share(NamedTuple):
    """Scalar tensors. A worker without rows computes on one dummy row, which counts for nothing.

    Attributes:
        fraction: `rows` over `batch_rows`.
        first: The place in the batch of the worker's first row.
        step: A number that differs for every step of every pass.
    """

    fraction: Tensor
    rows: Tensor
    first: Tensor
    batch_rows: Tensor
    step: Tensor

    @classmethod
    def of(cls, rows: int, first: int, batch_rows: int, step: int = 0) -> "Share":
        return cls(
            fraction=tf.constant(rows / batch_rows),
            rows=tf.constant(rows),
            first=tf.constant(first if rows else 0),
            batch_rows=tf.constant(batch_rows),
            step=tf.constant(step, tf.int64),
        )

    @classmethod
    def spec(cls) -> "Share":
        dtypes = (tf.float32, tf.int32, tf.int32, tf.int32, tf.int64)
        return cls(*(tf.TensorSpec((), dtype) for dtype in dtypes))

    def after(self, steps: Any) -> "Share":
        return self._replace(step=self.step + tf.cast(steps, tf.int64))


def in_weighted_backward_pass() -> contextlib.AbstractContextManager[None]:
    return holding(_is_weighted, True)


def is_in_weighted_backward_pass() -> bool:
    return _is_weighted.get()


def summed(
    tensor: Tensor,
    fraction: Tensor,
    group: Communicator,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The sum over the workers that have rows. `reduce` takes the place of `group.all_reduce`."""

    @tf.custom_gradient
    def total(own: Tensor) -> tuple[Tensor, Any]:
        counted = tf.math.multiply_no_nan(own, tf.cast(fraction > 0, own.dtype))
        result = (reduce or group.all_reduce)(counted)
        return result, lambda upstream: summed_gradient(upstream, fraction, group)

    return total(tensor)


def summed_gradient(upstream: Tensor, fraction: Tensor, group: Communicator) -> Tensor:
    """For a value that all workers have used, each in its own way."""
    upstream = tf.convert_to_tensor(upstream)
    if is_in_weighted_backward_pass():
        return summed(upstream, fraction, group)
    # As under `tf.gradients`, whose results are weighted only at the optimizer.
    weight = tf.cast(fraction, upstream.dtype)
    return tf.math.divide_no_nan(summed(upstream * weight, fraction, group), weight)
