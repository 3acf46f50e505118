"""Turns `class_weight` into a weight for each row, or for each of its places."""

from collections.abc import Mapping
from typing import Any

from orcalike.errors import DataError
from orcalike.model.inspection import takes_class_numbers
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import leaves


def with_class_weights(
    model: Model, batch: tuple[Any, ...], weights: Mapping[int, float], *, are_listed: bool
) -> tuple[Any, ...]:
    labels = leaves(batch[1:2])
    if len(labels) != 1:
        raise DataError(
            f"`class_weight` needs one label for each row, but there are {len(labels)}. Compute "
            "a weight column and pass it as `sample_weight_col`."
        )
    classes = labels[0]
    rank = classes.shape.rank
    # Keras would take any last axis for one-hot, also that of a sequence of class numbers.
    is_sequence = classes.shape[-1] is None or (rank == 2 and (are_listed or len(batch) > 3))
    if rank > 1 and classes.shape[-1] == 1:
        classes = tf.squeeze(classes, axis=-1)
    elif rank > 1 and not (is_sequence or takes_class_numbers(model)):
        classes = tf.argmax(classes, axis=-1)
    classes = tf.round(tf.cast(classes, tf.float64))
    keys = tf.constant([float(key) for key in weights], tf.float64)
    # The extra last entry is the weight of a class that is not listed.
    values = tf.constant([*map(float, weights.values()), 1.0])
    matches = tf.concat([classes[..., None] == keys, tf.ones_like(classes, tf.bool)[..., None]], -1)
    weight = tf.gather(values, tf.argmax(matches, axis=-1))
    for given in leaves(batch[2:3]):
        shape = tf.concat([tf.shape(given), tf.ones([weight.shape.rank], tf.int32)], 0)
        aligned = tf.reshape(tf.cast(given, tf.float32), shape[: weight.shape.rank])
        weight = tf.ensure_shape(weight * aligned, weight.shape)
    return batch[0], batch[1], weight, *batch[3:]
