"""Gives each worker exactly its rows of the random numbers that one process would draw.

TensorFlow's generator, Philox, computes its numbers from a key and a counter. All workers have the
same of both, and each moves the counter to where its rows begin.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.patches import tensorflow_random as kernels
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tensorflow import inlining_functions, public_function
from orcalike.patches.tools import Handlers, intercepting
from orcalike.step.row_axes import Stretch, known_sizes
from orcalike.step.share import Share
from orcalike.step.whole_batch import WholeBatch
from orcalike.utils.lazy_tf import Model, Tensor, Variable, tf


@contextlib.contextmanager
def drawing(model: Model, whole: WholeBatch, seed: int, count: Variable) -> Iterator[None]:
    is_shared = whole.group.size > 1
    with (
        intercepting(inlining_functions(even_compiled=is_shared)),
        intercepting(_by_rows(whole) if is_shared else {}),
        intercepting(_seeded_by_step(model, whole, _StepSeeds(seed, whole.share, count))),
    ):
        yield


def new_count() -> Variable:
    """Draws are counted in a variable, since one inside a loop is traced once and runs often."""
    return tf.Variable(0, trainable=False, dtype=tf.int64)


class _StepSeeds:
    """Seeds for the draws whose own state could be neither saved nor divided among workers.

    That of `tf.random.normal` is inside its kernel, and a generator that no layer holds is no part
    of the model. These seeds follow from the estimator's seed, the step and the order of the draws.
    """

    def __init__(self, seed: int, share: Share, count: Variable) -> None:
        self._seed = seed
        self._share = share
        self._count = count
        self._has_drawn = False
        self._outside_any_loop = contextlib.nullcontext
        if not tf.executing_eagerly():
            self._outside_any_loop = tf.compat.v1.get_default_graph().as_default

    def next(self) -> Tensor:
        if not self._has_drawn:
            with self._outside_any_loop():
                self._count.assign(0)
        self._has_drawn = True
        parts = tf.stack([self._share.step, self._count.assign_add(1) + (self._seed << 32)])
        with intercepting(None):
            return tf.random.stateless_uniform([2], parts, 0, 2**31 - 2, tf.int64)


def _seeded_by_step(model: Model, whole: WholeBatch, seeds: _StepSeeds) -> Handlers:
    api = keras_api_of(model)
    saved = set(map(id, api.random_states(model)))

    def next_seed() -> Tensor:
        whole.gathering.draws = True
        return seeds.next()

    def redirect(stateless: Callable[..., Tensor], _: Any, *args: Any, **kwargs: Any) -> Tensor:
        return stateless(next_seed(), *args, **kwargs)

    def unless_saved(convert: Any, original: Any, generator: Any, *args: Any, **kwargs: Any) -> Any:
        whole.gathering.draws = True
        is_saved = id(generator.state) in saved
        return original(generator, *args, **kwargs) if is_saved else convert(next_seed())

    def vectorize(original: Any, *args: Any, **kwargs: Any) -> Any:
        """All iterations would share one seed."""
        with intercepting(dict.fromkeys(kernels.stateful())):
            return original(*args, **kwargs)

    return {
        **{place: functools.partial(redirect, x) for place, x in kernels.stateful().items()},
        **dict.fromkeys(api.seed_steps(), functools.partial(unless_saved, tf.identity)),
        kernels.generator_step(): functools.partial(unless_saved, kernels.key_and_counter),
        public_function("vectorized_map"): vectorize,
    }


def _by_rows(whole: WholeBatch) -> Handlers:
    def stretch_of(shape: Any) -> Stretch | None:
        whole.gathering.draws = True
        return None if whole.is_inside else whole.axes.stretch(tf.convert_to_tensor(shape))

    def draw(kernel: kernels.Kernel, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = kernels.arguments_of(original, args, kwargs)
        shape = tf.shape(given["logits"]) if "logits" in given else given["shape"]
        stretch = stretch_of(shape)
        if stretch is None:
            return original(**given)
        if stretch.axis == 0 and kernels.can_skip(kernel, given):
            return _own_rows_alone(original, given, kernel, stretch)
        if "shape" in given:
            given["shape"] = stretch.whole_shape(shape)
        for name in kernel.parameters:
            own = stretch_of(tf.shape(given[name]))
            given[name] = given[name] if own is None else own.widened(given[name])
        return stretch.own_part(original(**given))

    def advance(original: Callable[..., Any], generator: Any, shape: Any) -> Any:
        stretch = stretch_of(shape)
        return original(generator, shape if stretch is None else stretch.whole_shape(shape))

    handlers = {place: functools.partial(draw, x) for place, x in kernels.stateless().items()}
    return {**handlers, kernels.generator_step(): advance}


def _own_rows_alone(
    original: Callable[..., Tensor], given: dict[str, Any], kernel: kernels.Kernel, stretch: Stretch
) -> Tensor:
    shape = tf.convert_to_tensor(given["shape"])
    dtype = given["minval"].dtype if "minval" in given else tf.as_dtype(given["dtype"])
    group, counts_of_group = kernels.groups_of(kernel, dtype)
    is_ranked = shape.shape.is_fully_defined()
    known_width = tf.TensorShape(known_sizes(shape)[1:]).num_elements() if is_ranked else None
    counts = tf.constant([counts_of_group, 0], tf.uint64)
    if stretch.copies == 1 and known_width and known_width % group == 0:  # which most layers have
        skipped = tf.cast(stretch.start, tf.uint64) * (counts * (known_width // group))
        return original(**given | {"counter": given["counter"] + skipped})

    width = tf.reduce_prod(tf.cast(shape[1:], tf.int64))
    size = tf.cast(stretch.size, tf.int64) * width
    parts = []
    for copy in range(stretch.copies):
        start = tf.cast(stretch.start + copy * stretch.whole, tf.int64) * width
        lead = start % group
        skipped = tf.cast(start // group, tf.uint64) * counts
        moved = {"shape": tf.stack([lead + size]), "counter": given["counter"] + skipped}
        parts.append(original(**given | moved)[lead:])
    return tf.reshape(tf.concat(parts, 0), shape)
