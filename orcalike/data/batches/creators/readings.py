"""Checksums of what a data creator has given, by which a later program can tell if it is the same.

A table has a checksum before a fit begins. A creator's rows are known only once they are read.
"""

import enum
import zlib
from collections.abc import Callable
from typing import Any, TypedDict

from orcalike.utils.lazy_tf import Tensor, tf


class Reading(TypedDict):
    """The first steps of one pass. It is a dict because checkpoints hold it."""

    first_pass: int  # with which the creator was opened, and so seeded
    pass_number: int
    steps: int
    is_whole: bool
    labels: int
    features: int  # with the sample weights


class Rows(enum.Enum):
    """How a creator's rows compare with an earlier reading of them."""

    SAME = enum.auto()
    SAME_LABELS = enum.auto()  # beside features that are random
    OTHER = enum.auto()


def fingerprints_of(parts: Any) -> Tensor:
    """Some bytes for each tensor, which change with its values."""
    tensors = tf.nest.flatten(parts, expand_composites=True)
    marks = [_fingerprint_of(tensor) for tensor in tensors if tensor is not None]
    return tf.concat([tf.zeros([1], tf.uint8), *marks], 0)


def _fingerprint_of(tensor: Tensor) -> Tensor:
    """For an empty tensor, TensorFlow returns whatever was in the memory before."""
    has_values = tf.cast(tf.size(tensor) > 0, tf.uint8)
    return tf.fingerprint(tf.expand_dims(tensor, 0))[0] * has_values


def new_reading(first_pass: int, pass_number: int) -> Reading:
    return Reading(
        first_pass=first_pass,
        pass_number=pass_number,
        steps=0,
        is_whole=False,
        labels=0,
        features=0,
    )


def after_step(reading: Reading, labels: bytes, features: bytes) -> Reading:
    return {
        **reading,
        "steps": reading["steps"] + 1,
        "labels": zlib.crc32(labels, reading["labels"]),
        "features": zlib.crc32(features, reading["features"]),
    }


def compare(then: Reading, read_again: Callable[[], Reading]) -> Rows:
    now = read_again()
    if now == then:
        return Rows.SAME
    has_same_labels = {**now, "features": then["features"]} == then
    if has_same_labels and read_again()["features"] != now["features"]:
        return Rows.SAME_LABELS
    return Rows.OTHER
