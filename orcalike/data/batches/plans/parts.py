"""Some of a table's rows, described without a number for each."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from orcalike.data.columns.flat_values import offsets_of


class Part:
    """Rows in the table's order. A row's *position* is its number within the part.

    It consists of strips. A strip has some lines of `width` consecutive rows, which start `stride`
    rows apart. The arguments have a value for each strip, and no strip may reach into another.
    """

    def __init__(
        self, first_row: ArrayLike, lines: ArrayLike, width: ArrayLike, stride: ArrayLike
    ) -> None:
        given = np.array(np.broadcast_arrays(first_row, lines, width, stride), np.int64)
        strips = given.reshape(4, -1)
        strips = strips[:, (strips[1] > 0) & (strips[2] > 0)]
        self._first_row, lines, self._width, self._stride = strips[:, np.argsort(strips[0])]
        self._first_position = offsets_of(lines * self._width)

    @classmethod
    def between(cls, start: int, stop: int) -> Self:
        return cls(start, stop - start, 1, 1)

    @property
    def rows(self) -> int:
        return int(self._first_position[-1])

    def row_numbers(self, positions: np.ndarray) -> np.ndarray:
        strip = np.searchsorted(self._first_position, positions, side="right") - 1
        line, column = np.divmod(positions - self._first_position[strip], self._width[strip])
        return self._first_row[strip] + line * self._stride[strip] + column

    def positions(self, row_numbers: np.ndarray) -> np.ndarray:
        """How many of its rows come before each of these, which need not be its own."""
        strip = np.maximum(np.searchsorted(self._first_row, row_numbers, side="right") - 1, 0)
        inside = np.maximum(row_numbers - self._first_row[strip], 0)
        line, column = np.divmod(inside, self._stride[strip])
        before = line * self._width[strip] + np.minimum(column, self._width[strip])
        return np.minimum(self._first_position[strip] + before, self._first_position[strip + 1])
