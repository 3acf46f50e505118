"""Turns `class_weight` into a weight for each row, or for each of its places."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orcalike.errors import DataError
from orcalike.model.class_weight import ClassWeight, by_output
from orcalike.model.inspection import takes_class_numbers
from orcalike.model.signature import TensorSpecs
from orcalike.utils.lazy_tf import Model, Tensor, tf
from orcalike.utils.nests import map_leaves, named_leaves


@dataclass(frozen=True)
class ClassWeights:
    """The weights go by the classes' numbers, and none is `"balanced"` any more."""

    model: Model
    outputs: TensorSpecs
    weights: ClassWeight

    def applied_to(self, batch: tuple[Any, ...], *, are_listed: bool) -> tuple[Any, ...]:
        labels = batch[1] if len(batch) > 1 else None
        given = batch[2] if len(batch) > 2 else None
        names = self._names_of(labels)
        if not names:
            raise DataError("`class_weight` needs labels, and the data has none.")
        chosen = by_output(self.weights, names)
        if not isinstance(given, Mapping | list | tuple):
            given = map_leaves(lambda _: given, labels)
        indexed = {spec.name for spec in self.outputs.items if spec.labels == "class_index"}
        each_name = iter(names)

        def weight_of(classes: Tensor, own: Tensor | None) -> Tensor | None:
            name = next(each_name)
            if name not in chosen:
                return own
            has_places = classes.shape.rank == 2 and (are_listed or len(batch) > 3)
            are_numbers = has_places or name in indexed or takes_class_numbers(self.model)
            return _times(_by_class(classes, chosen[name], are_numbers=are_numbers), own)

        return batch[0], labels, map_leaves(weight_of, labels, given), *batch[3:]

    def _names_of(self, labels: Any) -> list[str]:
        """Of the output of each label."""
        keys = [key for key, _ in named_leaves(labels)]
        names = [spec.name for spec in self.outputs.items if spec.labels != "none"]
        if all(keys) or len(keys) != len(names):
            return keys
        return names


def _by_class(classes: Tensor, weights: Mapping[int, float], *, are_numbers: bool) -> Tensor:
    rank = classes.shape.rank
    # Keras would take any last axis for one-hot, also that of a sequence of class numbers.
    if rank > 1 and classes.shape[-1] == 1:
        classes = tf.squeeze(classes, axis=-1)
    elif rank > 1 and not (are_numbers or classes.shape[-1] is None):
        classes = tf.argmax(classes, axis=-1)
    classes = tf.round(tf.cast(classes, tf.float64))
    keys = tf.constant([float(key) for key in weights], tf.float64)
    # The extra last entry is the weight of a class that is not listed.
    values = tf.constant([*map(float, weights.values()), 1.0])
    matches = tf.concat([classes[..., None] == keys, tf.ones_like(classes, tf.bool)[..., None]], -1)
    return tf.gather(values, tf.argmax(matches, axis=-1))


def _times(weight: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return weight
    if given.shape.rank > weight.shape.rank and given.shape[-1] != 1:  # one for each unit
        return weight[..., None] * tf.cast(given, tf.float32)
    shape = tf.concat([tf.shape(given), tf.ones([weight.shape.rank], tf.int32)], 0)
    aligned = tf.reshape(tf.cast(given, tf.float32), shape[: weight.shape.rank])
    return tf.ensure_shape(weight * aligned, weight.shape)
