"""Makes `GradientTape.gradient` return what it would in one process.

The gradient of a weight is summed over the workers, so a step's own code can clip it, log it or
take a trial step with it. That of an input belongs to its row, and stays where that is.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.model.inspection import has_own
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.layers import tf_variable_of
from orcalike.patches.tensorflow import public_function
from orcalike.patches.tools import intercepting
from orcalike.step.gradients import GradientReducer
from orcalike.step.share import in_weighted_backward_pass, is_in_weighted_backward_pass
from orcalike.step.whole_batch import WholeBatch
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf


class WholeGradients:
    """For one run or one trace of a step.

    Attributes:
        has_applied: Whether an optimizer of the model has been given gradients.
    """

    def __init__(self, model: Model, whole: WholeBatch, *, accumulating: bool) -> None:
        self._model = model
        self._whole = whole
        self._api = api = keras_api_of(model)
        # Keras's own step hands the gradients on unseen, which allows some shortcuts.
        optimizer = None if has_own(model, "train_step") else getattr(model, "optimizer", None)
        self._reducer = GradientReducer(
            api, optimizer, whole.group, whole.share.fraction, accumulating
        )
        self._summed: set[int] = set()
        self.has_applied = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        api = self._api
        tape = tf.GradientTape
        row_by_row = [(tape, "jacobian"), (tape, "batch_jacobian")]
        row_by_row += map(public_function, ("map_fn", "vectorized_map"))
        handlers = dict.fromkeys(row_by_row, _leaving_gradients_alone)
        reduce = tf.autograph.experimental.do_not_convert(self._average_the_rest)
        with contextlib.ExitStack() as stack:
            stack.enter_context(intercepting({**handlers, (tape, "gradient"): self._gradient}))
            for optimizer in api.optimizers(self._model) + api.inner_optimizers(self._model):
                stack.enter_context(api.reducing(optimizer, reduce))
            yield

    def _gradient(
        self,
        original: Callable[..., Any],
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        targets = tf.nest.flatten(target)
        is_nested = is_in_weighted_backward_pass()  # as when activations are recomputed
        if is_nested or self._whole.is_inside or not all(isinstance(x, tf.Tensor) for x in targets):
            return original(tape, target, sources, output_gradients, *args, **kwargs)
        flat_sources = tf.nest.flatten(sources)
        is_common = [not self._has_rows(source) for source in flat_sources]
        given = tf.nest.flatten(output_gradients)
        if output_gradients is None:
            given = [None] * len(targets)
        firsts = [
            self._first_gradient(*x, any(is_common)) for x in zip(targets, given, strict=True)
        ]
        with in_weighted_backward_pass():
            gradients = original(tape, targets, flat_sources, firsts, *args, **kwargs)
        if any(is_common):
            self._whole.gathering.is_used = True
            self._summed.update(id(tf_variable_of(source)) for source in flat_sources)
            gradients = _replacing(gradients, flat_sources, is_common, self._reducer.reduce)
        return tf.nest.pack_sequence_as(sources, gradients)

    def _first_gradient(self, target: Tensor, given: Any, is_for_weights: bool) -> Any:
        """A tape adds up the values of rows. It takes one number for a mean over them."""
        gathering = self._whole.gathering
        first = tf.ones_like(target) if given is None else given
        if self._has_rows(target):
            return first
        if not is_for_weights:  # where it is as often a sum, which the self-check can tell
            gathering.has_input_gradients = True
            if not gathering.mends.input_gradients_of_means:
                return first
        return first * tf.cast(self._whole.share.fraction, target.dtype)

    def _has_rows(self, value: Any) -> bool:
        if isinstance(tf_variable_of(value), tf.Variable):
            return False
        if not isinstance(value, tf.Tensor):
            return True
        return self._whole.axes.find(tf.shape(value)) is not None

    def _average_the_rest(self, gradients: list[Tensor], weights: list[Variable]) -> list[Tensor]:
        """Those that no tape has summed, such as a mean of the clipped gradients of single rows."""
        self.has_applied = True
        is_own = [id(tf_variable_of(weight)) not in self._summed for weight in weights]
        return _replacing(gradients, weights, is_own, self._reducer.average)


def _replacing(
    gradients: list[Tensor], sources: list[Any], chosen: list[bool], reduce: Callable[..., Any]
) -> list[Tensor]:
    numbers = [n for n, gradient in enumerate(gradients) if chosen[n] and gradient is not None]
    if not numbers:
        return gradients
    results = reduce([gradients[n] for n in numbers], [sources[n] for n in numbers])
    by_number = dict(zip(numbers, results, strict=True))
    return [by_number.get(n, gradient) for n, gradient in enumerate(gradients)]


def _leaving_gradients_alone(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Inside these, a gradient is that of one row, and workers would not ask equally often."""
    with intercepting({(tf.GradientTape, "gradient"): None}):
        return original(*args, **kwargs)
