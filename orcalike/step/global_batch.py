"""Makes a model's own step, run on one worker's rows, count for its share of the whole batch."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from orcalike.collectives.communicator import Communicator
from orcalike.errors import ModelError
from orcalike.model.inspection import compiled_losses
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tools import overriding
from orcalike.step.gradients import GradientReducer
from orcalike.step.row_mixing import is_probe
from orcalike.step.whole_batch import Gathering, WholeBatch
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf
from orcalike.utils.nests import leaves


def plain_means(model: Model) -> list[Any]:
    mean = keras_api_of(model).keras.metrics.Mean
    return [metric for metric in model.metrics if type(metric) is mean]


def synchronized_layers(model: Model) -> list[Any]:
    api = keras_api_of(model)
    kind = api.keras.layers.BatchNormalization
    return [x for x in api.layers(model) if isinstance(x, kind) and x.synchronized]


@contextlib.contextmanager
def as_share_of_batch(
    model: Model,
    communicator: Communicator,
    share: Tensor,
    rows: Tensor,
    gathering: Gathering,
    *,
    training: bool,
    accumulating: bool = True,
) -> Iterator[None]:
    """Lasts while a step is traced. `share` is `rows` over the rows of the whole batch."""
    api = keras_api_of(model)
    distributed = communicator.size > 1
    whole = WholeBatch(model, communicator, share, gathering)
    reduced = []

    @tf.autograph.experimental.do_not_convert
    def reduce(optimizer: Any, gradients: list[Tensor], weights: list[Variable]) -> list[Tensor]:
        reduced.append(optimizer)
        reducer = GradientReducer(api, optimizer, communicator, share, accumulating)
        return reducer.reduce(gradients, weights)

    @tf.autograph.experimental.do_not_convert
    def moments(inputs: Any, axes: list[int], mask: Any) -> tuple[Any, Any]:
        return _moments_of_whole_batch(inputs, axes, mask, share, communicator)

    with contextlib.ExitStack() as stack:
        per_output = {id(metric) for metric in api.per_output_loss_metrics(model)}
        for metric in plain_means(model):
            weight = rows if id(metric) in per_output else share
            stack.enter_context(_weighted(metric, weight, share, whole))
        if distributed:
            stack.enter_context(whole.installed())
            losses = {id(loss): loss for loss in leaves(compiled_losses(model))}
            for loss in losses.values():
                if getattr(loss, "reduction", None) == "sum":
                    stack.enter_context(_scaled_to_whole_batch(loss, share, whole))
        if distributed and training:
            for optimizer in api.optimizers(model) + api.inner_optimizers(model):
                stack.enter_context(api.reducing(optimizer, functools.partial(reduce, optimizer)))
            for layer in synchronized_layers(model):
                stack.enter_context(api.with_moments(layer, moments))
        yield
    if distributed and training and model.trainable_variables and not reduced:
        raise ModelError(
            "The model's `train_step` applies no gradients through an optimizer of the model, so "
            "each worker would train alone. Keep the optimizer in an attribute of the model and "
            "call its `apply_gradients`, or use `num_workers=1`."
        )


def _weighted(
    metric: Any, weight: Any, share: Any, whole: WholeBatch
) -> contextlib.AbstractContextManager[Any]:
    """A `Mean` of one number a step would otherwise count every worker alike."""
    update = metric.update_state

    @tf.autograph.experimental.do_not_convert
    def update_state(values: Any, sample_weight: Any = None) -> Any:
        if is_probe():
            return None
        if sample_weight is None and getattr(values, "shape", ()) == ():
            sample_weight = weight
        elif whole.is_inside:  # every worker counts the same rows
            given = tf.ones(tf.shape(values)[:1]) if sample_weight is None else sample_weight
            sample_weight = tf.cast(given, share.dtype) * share
        return update(values, sample_weight=sample_weight)

    return overriding(metric, "update_state", update_state)


def _scaled_to_whole_batch(
    loss: Any, share: Any, whole: WholeBatch
) -> contextlib.AbstractContextManager[Any]:
    """Gradients are averaged by share, so a loss that sums its rows is first divided by it."""
    call = loss.call

    def scaled(y_true: Any, y_pred: Any) -> Any:
        values = call(y_true, y_pred)
        if whole.is_inside or is_probe():
            return values
        return values * tf.cast(tf.math.reciprocal_no_nan(share), values.dtype)

    return overriding(loss, "call", scaled)


def _moments_of_whole_batch(
    inputs: Any, axes: list[int], mask: Any, share: Any, communicator: Communicator
) -> tuple[Any, Any]:
    share = tf.cast(share, tf.float64)

    @tf.custom_gradient
    def sum_over_workers(local: Any) -> tuple[Any, Any]:
        def gradient(upstream: Any) -> Any:
            # The optimizer's reduction multiplies by the share once more.
            total = communicator.all_reduce(tf.math.multiply_no_nan(upstream, share))
            return tf.math.divide_no_nan(total, share)

        return communicator.all_reduce(local), gradient

    values = tf.cast(inputs, tf.float64)  # the variance below is a difference of large numbers
    counted = tf.ones_like(values) * tf.sign(share)
    if mask is not None:
        counted *= tf.cast(mask, tf.float64)[..., None]
    powers = [counted, counted * values, counted * values * values]
    sums = sum_over_workers(tf.stack([tf.reduce_sum(power, axes) for power in powers]))
    mean = tf.math.divide_no_nan(sums[1], sums[0])
    variance = tf.math.divide_no_nan(sums[2], sums[0]) - mean * mean
    return tf.cast(mean, inputs.dtype), tf.cast(tf.maximum(variance, 0), inputs.dtype)
