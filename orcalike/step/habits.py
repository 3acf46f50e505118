"""Tries a loss or a metric on made-up rows, to see how it treats the places of an output.

A place is a token of a sequence, an item of a list or a pixel. Only a function's values can show
whether it has one for each place, and which label it takes for padding.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.step.row_mixing import probing
from orcalike.utils.lazy_tf import Tensor, tf

Scorer = Callable[[Tensor, Tensor], Tensor]

_ROWS = 8
_LENGTH = 3
_ADDED = 4


@dataclass(frozen=True, kw_only=True)
class Habit:
    """How a function of labels and outputs must be called.

    Attributes:
        rank: Of its values.
        axes: How many of their first axes are those of the output. From 2 on, they have places.
        needs_axis: Whether it gets a last axis of size 1, or it would take a mean over the places.
        fill: A label for padding that changes none of its other values, if one was found.
    """

    rank: int
    axes: int
    needs_axis: bool = False
    fill: float | None = None


def usual_habit(output: Tensor, *, has_places: bool) -> Habit:
    """That of Keras's own losses, for a function that cannot be had."""
    needs_axis = has_places and output.shape.rank == 2
    rank = output.shape.rank - 1 + needs_axis
    return Habit(rank=rank, axes=rank, needs_axis=needs_axis, fill=0)


def habit_of(
    scorer: Scorer, labels: Tensor, output: Tensor, fills: Sequence[float], *, has_places: bool
) -> Habit | None:
    """Returns `None` if it fails on made-up rows. Padding is tried if there are `fills`."""
    with _trying():
        generator = np.random.RandomState(0)
        length = _LENGTH if fills or output.shape.rank > 2 else None
        y = generator.randint(2, size=_shape(labels, length))
        p = generator.uniform(0.1, 0.9, size=_shape(output, length))

        def score(y: np.ndarray, p: np.ndarray) -> np.ndarray:
            return np.asarray(scorer(tf.cast(y, tf.float32), tf.cast(p, tf.float32)), np.float64)

        values = score(y, p)
        if has_places and _is_mean_of_places(score, y, p, values):
            return Habit(rank=2, axes=2, needs_axis=True, fill=0)
        axes = next(n for n in range(values.ndim, -1, -1) if values.shape[:n] == p.shape[:n])

        def is_skipped(fill: float) -> bool:
            with contextlib.suppress(Exception):
                extremes = generator.choice([0.01, 0.99], (_ROWS, _ADDED, *p.shape[2:]))
                longer = np.concatenate([p, extremes], axis=1)
                added = np.full((_ROWS, _ADDED, *y.shape[2:]), fill)
                padded = score(np.concatenate([y, added], axis=1), longer)
                own = padded[:, :_LENGTH] if axes > 1 else padded
                return _are_close(own, values) and bool(np.isfinite(padded).all())
            return False

        return Habit(rank=values.ndim, axes=axes, fill=next(filter(is_skipped, fills), None))
    return None


def _shape(tensor: Tensor, length: int | None) -> list[int]:
    shape = [_ROWS, *(size or _LENGTH for size in tensor.shape[1:])]
    return [_ROWS, length, *shape[2:]] if length and len(shape) > 1 else shape


def _is_mean_of_places(score: Any, y: np.ndarray, p: np.ndarray, values: np.ndarray) -> bool:
    with contextlib.suppress(Exception):
        each = score(y[..., None], p[..., None])
        return each.shape == y.shape == p.shape and _are_close(each.mean(axis=1), values)
    return False


def _are_close(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-4, atol=1e-6)


def mixes_labels(scorer: Scorer, labels: Tensor, output: Tensor, axes: int) -> bool:
    """Whether one label changes the values of other rows, or with 2 axes of other places."""
    with _trying():
        generator = np.random.RandomState(0)
        y = generator.randint(2, size=_shape(labels, None))
        p = tf.constant(generator.uniform(0.1, 0.9, size=_shape(output, None)), tf.float32)
        first = (0,) * axes
        changed = y.copy()
        changed[first] = 1 - y[first]
        before, after = (np.array(scorer(tf.cast(x, tf.float32), p)) for x in (y, changed))
        if before.shape[:axes] != y.shape[:axes]:
            return True
        after[first] = before[first]
        return not np.allclose(before, after, rtol=1e-4, atol=1e-6, equal_nan=True)
    return False


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    with tf.init_scope(), probing(), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        yield
