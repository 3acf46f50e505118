"""Knows which rows have changed, so that a commit need not read the others."""

import abc
from collections.abc import Sequence

import numpy as np

from orcalike.utils.lazy_tf import Tensor, Variable, tf


class MarkedRows(abc.ABC):
    """Variables that have a row at each *place*, and a mark where a row has been written.

    Attributes:
        name: For messages.
        is_rewritten: Whether any row may have changed, with or without a mark.
        segments: How many commits have held only changed rows, since the last with all rows.
        rows_in_segments: The rows of those, together.
    """

    def __init__(self, name: str, places: int) -> None:
        self.name = name
        self.is_rewritten = True
        self.segments = 0
        self.rows_in_segments = 0
        with tf.init_scope():
            self._marks = tf.Variable(tf.zeros([places], tf.bool), trainable=False, shape=[None])
            self._is_finite = tf.Variable(True, trainable=False)

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @property
    @abc.abstractmethod
    def row_bytes(self) -> int:
        """With the state of the optimizer."""

    def write(
        self,
        places: Tensor,
        variables: Sequence[Variable],
        rows: Sequence[Tensor],
        *,
        is_checked: bool = False,
    ) -> None:
        """`is_checked` is for rows of which another worker knows whether they are finite."""
        for variable, values in zip(variables, rows, strict=True):
            scatter(variable, places, values)
        self.mark(places, None if is_checked or not rows else total_of(rows))

    def mark(self, places: Tensor, total: Tensor | None) -> None:
        """For rows that have been written, and whose values have this sum."""
        scatter(self._marks, places, tf.constant(True))
        if total is not None:
            self._is_finite.assign(self._is_finite & tf.math.is_finite(total))

    def is_finite(self) -> bool:
        """Whether all rows were that have been written since `forget_changes`."""
        return bool(self._is_finite.numpy())

    def changed_places(self) -> np.ndarray:
        return np.flatnonzero(self._marks.numpy())

    def forget_changes(self) -> None:
        self._marks.assign(tf.zeros([length_of(self._marks)], tf.bool))
        self._is_finite.assign(True)
        self.is_rewritten = False


def total_of(rows: Sequence[Tensor]) -> Tensor:
    """It is finite if they all are. In half precision it could overflow."""
    return tf.add_n([tf.reduce_sum(tf.cast(values, tf.float32)) for values in rows])


def scatter(variable: Variable, places: Tensor, values: Tensor) -> None:
    """Goes past the variable's own methods, by which a plain table notices other writers."""
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=places, updates=values)


def length_of(variable: Variable) -> Tensor:
    """`tf.shape` would read it, which after a sparse update makes a copy."""
    return tf.raw_ops.VariableShape(input=variable.handle, out_type=tf.int64)[0]


def bytes_in_row(variable: Variable) -> int:
    return variable.shape[1:].num_elements() * variable.dtype.size


def scatter_add(variable: Variable, places: Tensor, values: Tensor) -> None:
    tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=places, updates=values)
