"""Runs on the whole batch those layers that cannot work on a share of it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from orcalike.model.running.rows import slice_rows
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.layers import pads_to_the_longest
from orcalike.patches.tools import overriding
from orcalike.step.gathering import gather_rows, has_rows
from orcalike.step.whole_batch import WholeBatch
from orcalike.utils.lazy_tf import Model, Tensor, tf
from orcalike.utils.nests import map_leaves


@contextlib.contextmanager
def with_whole_layers(model: Model, whole: WholeBatch, *, training: bool) -> Iterator[None]:
    api = keras_api_of(model)
    vectorization = api.keras.layers.TextVectorization
    with contextlib.ExitStack() as stack:
        for number, layer in enumerate(api.layers(model)):
            if (training and api.mixes_rows(layer)) or number in whole.gathering.mends.layers:
                call = on_whole_batch(api.traceable(layer.call), whole)
                stack.enter_context(overriding(layer, "call", call))
            elif isinstance(layer, vectorization) and pads_to_the_longest(layer):
                stack.enter_context(overriding(layer, "call", _padded_alike(layer.call, whole)))
        yield


def on_whole_batch(function: Callable[..., Any], whole: WholeBatch) -> Callable[..., Any]:
    """Every worker computes all rows, and keeps its own."""
    share = whole.share

    def own_rows(value: Any) -> Any:
        stop = share.first + tf.maximum(share.rows, 1)
        return slice_rows(value, share.first, stop) if has_rows(value) else value

    @tf.autograph.experimental.do_not_convert
    def call(*args: Any, **kwargs: Any) -> Any:
        if whole.is_inside:
            return function(*args, **kwargs)
        whole.gathering.is_used = True
        args, kwargs = gather_rows((args, kwargs), whole.group, share.fraction)
        with whole.inside():
            results = function(*args, **kwargs)
        own = map_leaves(own_rows, results)
        whole.axes.note_own_rows(own)
        return own

    return call


def _padded_alike(vectorize: Callable[[Any], Tensor], whole: WholeBatch) -> Callable[[Any], Tensor]:
    """Each worker would pad its texts only as far as its own longest."""

    @tf.autograph.experimental.do_not_convert
    def call(inputs: Any) -> Tensor:
        tokens = vectorize(inputs)
        if whole.is_inside or tokens.shape.rank != 2:
            return tokens
        whole.gathering.is_used = True
        length = tf.shape(tokens, tf.int64)[1:]
        missing = whole.group.all_reduce(length, "max") - length
        padded = tf.pad(tokens, [[0, 0], [0, missing[0]]])
        whole.axes.note_own_rows(padded)
        return padded

    return call
