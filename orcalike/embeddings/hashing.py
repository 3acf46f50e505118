"""What follows from an id alone: the worker that holds its row, and its first vector."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from orcalike.errors import ArgumentError
from orcalike.patches.keras.api import KERAS_3
from orcalike.utils.lazy_tf import Tensor, tf

Distribution = Callable[[Tensor], Tensor]  # from uniform numbers between 0 and 1 to its own

# The constants of SplitMix64, a published generator whose n-th number needs no earlier one.
_STRIDE = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
_FRACTION_BITS = 52
_CUT_TAIL = statistics.NormalDist().cdf(-2)  # Keras truncates at two standard deviations


def buckets_of(ids: Tensor, count: int) -> Tensor:
    """Spreads any ids evenly, also those that are all even."""
    hashes = tf.bitcast(_shifted(_mixed(_as_words(ids)), 1), tf.int64)
    return hashes % count


def first_vectors(ids: Tensor, seed: Tensor, width: int, distribution: Distribution) -> Tensor:
    """In float64. TensorFlow's generators take one seed for a draw, and this has one for a row."""
    starts = _mixed(_as_words(ids) + _mixed(tf.bitcast(seed, tf.uint64)))
    steps = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(_STRIDE)
    bits = _shifted(_mixed(starts[:, None] + tf.constant(steps)), 64 - _FRACTION_BITS)
    uniform = (tf.cast(tf.bitcast(bits, tf.int64), tf.float64) + 0.5) * 2.0**-_FRACTION_BITS
    return distribution(uniform)


def distribution_of(initializer: Any) -> Distribution:
    kinds = KERAS_3.keras.initializers

    def normal(uniform: Tensor) -> Tensor:
        return initializer.mean + initializer.stddev * tf.math.ndtri(uniform)

    distributions: dict[type, Distribution] = {
        kinds.RandomUniform: lambda x: initializer.minval * (1 - x) + initializer.maxval * x,
        kinds.RandomNormal: normal,
        kinds.TruncatedNormal: lambda x: normal(_CUT_TAIL + x * (1 - 2 * _CUT_TAIL)),
        kinds.Zeros: tf.zeros_like,
        kinds.Ones: tf.ones_like,
        kinds.Constant: lambda x: tf.zeros_like(x) + np.float64(initializer.value),
    }
    is_table = np.ndim(getattr(initializer, "value", 0)) > 1
    if type(initializer) not in distributions or is_table:
        raise ArgumentError(
            "A DynamicEmbedding fills one row at a time, and has no number of rows, so it cannot "
            f"use this {type(initializer).__name__}. Pass RandomUniform, RandomNormal, "
            "TruncatedNormal, Zeros, Ones or a Constant number as `embeddings_initializer`."
        )
    return distributions[type(initializer)]


def _as_words(ids: Tensor) -> Tensor:
    if ids.dtype == tf.string:
        ids = tf.strings.to_hash_bucket_fast(ids, np.iinfo(np.int64).max)
    return tf.bitcast(ids, tf.uint64)


def _mixed(words: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        words = tf.bitwise.bitwise_xor(words, _shifted(words, shift)) * _word(factor)
    return tf.bitwise.bitwise_xor(words, _shifted(words, _LAST_SHIFT))


def _shifted(words: Tensor, bits: int) -> Tensor:
    return tf.bitwise.right_shift(words, _word(bits))


def _word(number: int) -> Tensor:
    return tf.constant(np.uint64(number))
