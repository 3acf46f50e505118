"""Leaves a row out of the loss and the metrics of each output whose label it lacks.

The loss gets a weight of 0 there. So do all compiled metrics, although Keras gives weights only to
those in `weighted_metrics`.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from orcalike.errors import ModelError
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.patches.keras.layers import HAS_LABEL, annotate, annotations_of
from orcalike.patches.tools import overriding, overriding_each
from orcalike.step.row_mixing import is_probe
from orcalike.utils.lazy_tf import Model, Tensor, tf
from orcalike.utils.nests import leaves, map_leaves

NEEDS = '`missing_labels="ignore"` needs'


def with_marks_read(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """A table's weights are NaN where a label is missing. The labels take that knowledge over."""

    def noting(labels: Tensor, weights: Tensor) -> Tensor:
        noted = tf.identity(labels)
        annotate(noted, annotations_of(labels) | {HAS_LABEL: ~tf.math.is_nan(weights)})
        return noted

    x, y, marked = batch
    weights = map_leaves(lambda w: tf.where(tf.math.is_nan(w), tf.zeros_like(w), w), marked)
    return x, map_leaves(noting, y, marked), weights


def check_are_used(weights: Any) -> None:
    """After a step has been traced with them."""
    if not tf.executing_eagerly() and not any(one.consumers() for one in leaves(weights)):
        raise ignored_weights()


def ignored_weights() -> ModelError:
    return ModelError(
        f"{NEEDS} a step that weights its loss, and the model's own step or `compute_loss` does "
        "not. Multiply each row's loss by its `sample_weight`, or pass that to the compiled loss."
    )


@contextlib.contextmanager
def in_metrics(model: Model) -> Iterator[None]:
    api = keras_api_of(model)
    container = getattr(model, api.containers[1], None)
    if container is None:
        yield
        return
    update = container.update_state

    @tf.autograph.experimental.do_not_convert
    def update_both(y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        api.build_metrics(container, y_true, y_pred)
        if is_probe() or not container.metrics:  # which shows what the metrics do, on any rows
            update(y_true, y_pred, sample_weight)
            return
        has_labels = map_leaves(_has_label, y_true)
        weights = sample_weight if leaves(sample_weight) else has_labels
        for are_plain, own_weights in ((True, has_labels), (False, weights)):
            update_one = functools.partial(_update, api, are_plain)
            with (
                overriding_each(container.metrics, "update_state", update_one),
                api.weighting_only(container, plain=are_plain),
            ):
                update(y_true, y_pred, own_weights)

    with overriding(container, "update_state", update_both):
        yield


def _has_label(labels: Tensor) -> Tensor:
    marks = annotations_of(labels).get(HAS_LABEL)
    if marks is None:
        raise ModelError(
            f"{NEEDS} the compiled metrics to get the labels as the step got them, or it cannot "
            "tell them which are missing. Change the labels in a `transform` or in the metric."
        )
    return tf.cast(marks, tf.float32)


def _update(
    api: Any,
    is_plain: bool,
    metric: Any,
    update: Any,
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
) -> None:
    """A metric of the user's may ignore weights, so it does not get the rows that have none."""
    weights = sample_weight
    if isinstance(metric, api.keras.metrics.FBetaScore) and weights.shape.rank > 1:
        weights = tf.reduce_min(weights, axis=1)  # it takes one for each row
    is_stock = is_of_keras(type(metric).update_state)
    if api.wraps_function(metric):
        is_stock &= is_of_keras(api.function_of_metric(metric).func)
    if is_stock:
        update(y_true, y_pred, sample_weight=weights)
        return
    counts = tf.reduce_any(weights != 0, axis=list(range(1, weights.shape.rank)))

    def own_rows(tensor: Tensor) -> Tensor:
        rows = tf.boolean_mask(tensor, counts)
        annotate(rows, map_leaves(lambda x: tf.boolean_mask(x, counts), annotations_of(tensor)))
        return rows

    def update_own_rows() -> None:
        own_weights = None if is_plain and weights.shape.rank == 1 else own_rows(weights)
        with api.converting():
            update(own_rows(y_true), own_rows(y_pred), sample_weight=own_weights)

    tf.cond(tf.reduce_any(counts), update_own_rows, lambda: None)
