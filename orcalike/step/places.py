"""Keeps padded labels out of the compiled losses and metrics, and puts weights on their own axis.

Keras leaves a place out only if the model's output has a mask, and then only in some metrics. It
also broadcasts a row's weight along the last axis, which for a sequence is that of its tokens.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orcalike.data.batches.padder import Padder
from orcalike.data.batches.steps import BatchReader
from orcalike.errors import DataError, ModelError
from orcalike.model.inspection import loss_of_each_output
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.patches.keras.layers import MASK, annotate, annotations_of, mask_of
from orcalike.patches.tools import CallingInstead, overriding, overriding_each
from orcalike.step import missing_labels
from orcalike.step.habits import Habit, Scorer, habit_of, mixes_labels, usual_habit
from orcalike.utils.lazy_tf import Model, Tensor, tf
from orcalike.utils.nests import leaves, map_leaves

_USUAL_FILLS = (0, -1)
_NAME_IT = 'name the label that it skips, as in `padding={"tags": orcalike.Padding(value=-1)}`'

_Scored = tuple[Any, Any, Any]  # labels, an output and weights


@dataclass(frozen=True)
class Places:
    """What one kind of step has learned of its losses and metrics.

    Attributes:
        stated_fills: For each label, the value that the user has said is skipped, or `None`.
        are_listed: Whether the places are the rows of a group or a window, each with its weight.
        has_missing_labels: Whether the weights mark labels that are missing.
    """

    stated_fills: tuple[Any, ...] = ()
    are_listed: bool = False
    has_missing_labels: bool = False
    _habits: dict[Any, Habit | None] = field(default_factory=dict)

    @classmethod
    def of(cls, padder: Padder | None, are_listed: bool, has_missing_labels: bool) -> "Places":
        return cls(padder.stated_fills if padder else (), are_listed, has_missing_labels)

    @classmethod
    def for_batches(cls, reader: BatchReader) -> "Places":
        return cls.of(reader.padder, reader.has_listed_labels, reader.has_missing_labels)

    @contextlib.contextmanager
    def in_losses(self, model: Model, *, is_padded: bool) -> Iterator[None]:
        api = keras_api_of(model)
        container = getattr(model, api.containers[0], None)
        seen: list[Any] = []

        def scorers(outputs: Any) -> list[Scorer | None]:
            return [_function_of(loss, api) for loss in loss_of_each_output(model, outputs)]

        with contextlib.ExitStack() as stack:
            if container is not None:
                call = self._for_all_outputs(container, scorers, api, seen)
                if self.has_missing_labels:
                    call = self._checking_first(call, scorers)
                stack.enter_context(
                    overriding(model, api.containers[0], CallingInstead(container, call))
                )
            yield
        if is_padded and not seen and self._stated(None) is None:
            raise ModelError(
                "The labels differ in length, and the model's own step does not hand them to its "
                f"compiled loss, so it would score their padding. Make it skip it, and {_NAME_IT}."
            )

    @contextlib.contextmanager
    def in_metrics(self, model: Model) -> Iterator[None]:
        api = keras_api_of(model)
        container = getattr(model, api.containers[1], None)
        if container is None:
            yield
            return
        update = container.update_state

        def update_each(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            api.build_metrics(container, y_true, y_pred)
            update_one = functools.partial(self._update, api)
            with overriding_each(container.metrics, "update_state", update_one):
                return update(y_true, y_pred, sample_weight)

        if api.masks_all_metrics:
            update_each = self._for_all_outputs(update, lambda x: [None] * len(leaves(x)), api, [])
        with overriding(container, "update_state", update_each):
            yield

    def _checking_first(
        self, function: Callable[..., Any], scorers: Callable[[Any], list[Scorer | None]]
    ) -> Any:
        """A weight of 0 must be enough to keep a missing label's stand-in out of the loss."""

        @tf.autograph.experimental.do_not_convert
        def call(y_true: Any, y_pred: Any, sample_weight: Any = None, *more: Any, **kw: Any) -> Any:
            if not leaves(sample_weight):
                raise missing_labels.ignored_weights()
            given = _by_output(y_true, y_pred, sample_weight)
            for number, (scorer, one) in enumerate(zip(scorers(y_pred), given, strict=False)):
                if scorer is None or one[0] is None or one[2] is None:
                    continue
                labels, output, _ = self._prepared(number, scorer, one, None)
                has_places = self.are_listed and one[2].shape.rank > 1
                if mixes_labels(scorer, labels, output, 1 + has_places):
                    raise ModelError(
                        f"{missing_labels.NEEDS} a loss that returns a value for each row, which "
                        "depends on that row's label alone. Return one, or drop the rows that "
                        "have no label."
                    )
            return function(y_true, y_pred, sample_weight, *more, **kw)

        return call

    def _for_all_outputs(
        self,
        function: Callable[..., Any],
        scorers: Callable[[Any], list[Scorer | None]],
        api: Any,
        masked: list[Any],
    ) -> Any:
        @tf.autograph.experimental.do_not_convert
        def call(y_true: Any, y_pred: Any, sample_weight: Any = None, *more: Any, **kw: Any) -> Any:
            arguments = y_true, y_pred, sample_weight
            given = _by_output(*arguments)
            if any(_needs_care(*one) for one in given):
                masked.extend(one for one in given if mask_of(one[0]) is not None)
                numbers = itertools.count()  # of the labels, which some outputs lack
                prepared = [
                    self._prepared(n, scorer, one, next(numbers)) if one[0] is not None else one
                    for n, (scorer, one) in enumerate(zip(scorers(y_pred), given, strict=True))
                ]
                if any(new is not old for new, old in zip(prepared, given, strict=True)):
                    arguments = _like(y_pred, prepared)
            with api.converting():
                return function(*arguments, *more, **kw)

        return call

    def _update(
        self,
        api: Any,
        metric: Any,
        update: Any,
        y_true: Any,
        y_pred: Any,
        sample_weight: Any = None,
    ) -> Any:
        scored = y_true, y_pred, sample_weight
        if api.wraps_function(metric):
            scored = self._prepared(metric.name, api.function_of_metric(metric), scored, None)
        elif _needs_care(*scored):
            scored = _as_long_as_the_output(scored)
            scored = _for_a_metric_with_state(scored, is_of_keras(type(metric).update_state))
        return update(scored[0], scored[1], sample_weight=scored[2])

    def _prepared(
        self, owner: int | str, scorer: Scorer | None, scored: _Scored, label: int | None
    ) -> _Scored:
        """`owner` is a loss's number, or a metric's name."""
        if not _needs_care(*scored):
            return scored
        scored = _as_long_as_the_output(scored)
        labels, output, weights = scored
        mask = mask_of(labels)
        habit = self._habit(owner, scorer, scored, self._stated(label))
        if habit is None:
            return scored
        is_by_unit = weights is not None and weights.shape[1:] == output.shape[1:] and mask is None
        if self.has_missing_labels and is_by_unit and isinstance(owner, str) and habit.rank == 1:
            weights = tf.reduce_min(weights, axis=-1)  # its one value needs all of those labels
        weights = _aligned(weights, output, habit, mask, may_average=self.are_listed)
        if mask is None and not habit.needs_axis:
            return scored if weights is scored[2] else (labels, output, weights)
        notes = annotations_of(output)
        own_mask = notes.pop(MASK, None)
        if mask is not None:
            labels = tf.where(_up_to_rank(mask, labels.shape.rank), labels, _as(habit.fill, labels))
        if habit.needs_axis:
            labels, output, notes = map_leaves(lambda x: x[..., None], (labels, output, notes))
        output = tf.identity(output)
        if habit.axes > 1 and (mask is not None or own_mask is not None):
            notes[MASK] = _both(mask, own_mask, output, habit)
        elif own_mask is not None and not habit.axes:  # a loss of one number may read it itself
            notes[MASK] = own_mask
        annotate(output, notes)
        return labels, output, weights

    def _habit(
        self, owner: int | str, scorer: Scorer | None, scored: _Scored, stated: Any
    ) -> Habit | None:
        labels, output, weights = scored
        is_padded = mask_of(labels) is not None
        has_places = is_padded or (weights.shape.rank > 1 and weights.shape[1] != 1)
        if scorer is None:
            return usual_habit(output, has_places=has_places)
        key = owner, str(labels.shape[1:]), str(output.shape[1:]), is_padded, has_places
        if key not in self._habits:
            fills = [fill for fill in (stated, *_USUAL_FILLS) if fill is not None] * is_padded
            self._habits[key] = habit_of(scorer, labels, output, fills, has_places=has_places)
        habit = self._habits[key]
        if not is_padded or (habit is not None and habit.fill is not None):
            return habit
        if stated is None:
            subject = f"The metric {owner!r}" if isinstance(owner, str) else "The loss"
            raise ModelError(
                f"{subject} would count the padding of labels that differ in length. Let it return "
                f"one value for each place. Or make it skip the padding itself, and {_NAME_IT}."
            )
        return replace(habit or Habit(rank=1, axes=0), fill=stated)

    def _stated(self, label: int | None) -> Any:
        """For any label, the first that has been stated."""
        fills = self.stated_fills if label is None else self.stated_fills[label : label + 1]
        return next((fill for fill in fills if fill is not None), None)


def with_masked_labels(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """Takes a `Padder`'s batch. The masks go with the labels, as Keras's go with an output."""
    if len(batch) < 4:
        return batch

    def masked(labels: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            labels = tf.identity(labels)
            annotate(labels, {MASK: mask})
        return labels

    x, y, weights, masks = batch
    y = map_leaves(masked, y, masks)
    return (x, y) if weights is None else (x, y, weights)


def _function_of(loss: Any, api: Any) -> Scorer | None:
    with contextlib.suppress(TypeError, ValueError):  # such as "crossentropy", which is no loss yet
        found = api.keras.losses.get(loss)
        return found.call if isinstance(found, api.keras.losses.Loss) else found
    return None


def _by_output(labels: Any, outputs: Any, weights: Any) -> list[_Scored]:
    """It is empty for an arrangement that only Keras can make out."""
    if isinstance(outputs, Mapping | list | tuple):
        if not isinstance(labels, Mapping | list | tuple):
            return []
        if not isinstance(weights, Mapping | list | tuple):
            weights = map_leaves(lambda _: weights, outputs)
    found: list[_Scored] = []
    with contextlib.suppress(KeyError, TypeError, ValueError):
        map_leaves(lambda p, y, w: found.append((y, p, w)), outputs, labels, weights)
        return found
    return []


def _like(outputs: Any, scored: list[_Scored]) -> _Scored:
    def arranged(values: Any) -> Any:
        return map_leaves(lambda _: next(values), outputs)

    labels, results, weights = (arranged(iter(part)) for part in zip(*scored, strict=True))
    return labels, results, weights if leaves(weights) else None


def _needs_care(labels: Any, output: Any, weights: Any) -> bool:
    if not all(isinstance(x, tf.Tensor) and x.shape.rank for x in (labels, output)):
        return False
    if mask_of(labels) is not None:
        return True
    is_weighted = isinstance(weights, tf.Tensor) and bool(weights.shape.rank)
    if not is_weighted or 1 < weights.shape.rank == output.shape.rank - 1:  # one for each place
        return False
    return any(size != 1 for size in output.shape[1:])


def _as_long_as_the_output(scored: _Scored) -> _Scored:
    """A model that pads a ragged input by itself goes only as far as this worker's rows."""
    labels, output, weights = scored
    mask = mask_of(labels)
    if mask is None or output.shape.rank < 2 or labels.shape[1] is not None:
        return scored
    needed = tf.reduce_max(tf.reduce_sum(tf.cast(mask, tf.int32), axis=1))
    length = tf.maximum(tf.shape(output)[1], needed)
    labels = labels[:, :length]
    annotate(labels, {MASK: mask[:, :length]})
    has_places = weights is not None and weights.shape.rank > 1 and weights.shape[1] is None
    return labels, output, weights[:, :length] if has_places else weights


def _aligned(
    weights: Any, output: Tensor, habit: Habit, mask: Tensor | None, *, may_average: bool
) -> Any:
    """Gives them the shape of the function's values."""
    if weights is None or not habit.axes:
        return weights
    given = weights
    while weights.shape.rank > 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.shape.rank > habit.rank:
        if mask is None and not may_average:
            raise DataError(
                f"The weights have the shape {tuple(given.shape[1:])} a row, but a loss or metric "
                "has one value for each row. Give it one weight a row, with a dict in "
                "`sample_weight_col` if the model has several outputs."
            )
        counted = tf.ones_like(weights) if mask is None else tf.cast(mask, weights.dtype)
        return tf.math.divide_no_nan(tf.reduce_sum(weights * counted, 1), tf.reduce_sum(counted, 1))
    if weights.shape.rank == habit.rank:
        return given if given.shape.rank <= habit.rank + 1 else weights
    return _spread(weights, output, habit)


def _spread(tensor: Tensor, output: Tensor, habit: Habit) -> Tensor:
    """To each place, since a mean by weights adds them up."""
    if tensor.shape.rank < habit.axes:
        tensor = tf.broadcast_to(_up_to_rank(tensor, habit.axes), tf.shape(output)[: habit.axes])
        tensor = tf.ensure_shape(tensor, output.shape[: habit.axes])
    return _up_to_rank(tensor, habit.rank)


def _both(mask: Tensor | None, own: Tensor | None, output: Tensor, habit: Habit) -> Tensor:
    masks = [_spread(tf.cast(x, tf.bool), output, habit) for x in (mask, own) if x is not None]
    return functools.reduce(tf.logical_and, masks)


def _for_a_metric_with_state(scored: _Scored, is_of_places: bool) -> _Scored:
    """Keras's own get the real places as rows. Another may rank a list, and gets weights of 0."""
    labels, output, weights = scored
    mask = mask_of(labels)
    if mask is None:
        habit = usual_habit(output, has_places=False)
        is_by_row = is_of_places and weights.shape.rank < habit.rank
        return (labels, output, _spread(weights, output, habit)) if is_by_row else scored
    counted = tf.cast(mask, tf.float32)
    if weights is not None:
        weights = tf.cast(weights, tf.float32)
        counted = _up_to_rank(counted, weights.shape.rank) * _up_to_rank(weights, 2)
    if not is_of_places:
        return labels, output, counted
    parts = [_up_to_rank(tf.boolean_mask(x, mask), 2) for x in (labels, output)]
    return parts[0], parts[1], None if weights is None else tf.boolean_mask(counted, mask)


def _up_to_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(..., *[None] * (rank - tensor.shape.rank))]


def _as(fill: Any, like: Tensor) -> Tensor:
    return tf.constant(fill) if like.dtype == tf.string else tf.cast(fill, like.dtype)
