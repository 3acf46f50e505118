"""A precision-recall curve that can be counted in parts, for any number of rows.

It is exact up to a number of distinct probabilities. Past that, neighbours merge into the lowest
of them, so every point that remains is still a point of the exact curve. Which merge does not
depend on how the rows were divided.
"""

from dataclasses import dataclass

import numpy as np

_HALF = int(np.float64(0.5).view(np.int64))


@dataclass(frozen=True)
class Point:
    """What a threshold gives."""

    threshold: float
    precision: float
    recall: float


class Curve:
    """The weights of the positive and of the negative rows, at each probability."""

    def __init__(self, most_points: int) -> None:
        self._most_points = most_points
        self.dropped_bits = 0
        self.counts = np.empty((3, 0))  # probabilities, positives and negatives
        self._pending: list[np.ndarray] = []
        self._pending_rows = 0

    def add(self, probabilities: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> None:
        counts = np.stack([probabilities + 0.0, weights * is_positive, weights * ~is_positive])
        self._pending.append(counts[:, weights > 0])
        self._pending_rows += len(weights)
        if self._pending_rows > self._most_points:
            self.compact()

    def merge(self, other: "Curve") -> None:
        other.compact()
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        self._pending.append(other.counts)
        self.compact()

    def compact(self) -> None:
        if not self._pending:
            return
        counts = np.hstack([self.counts, *self._pending])
        self._pending = []
        self._pending_rows = 0
        if not counts.size:
            return
        counts = counts[:, np.argsort(counts[0], kind="stable")]
        keys = _keys(counts[0])
        while np.count_nonzero(np.diff(keys >> self.dropped_bits)) >= self._most_points:
            self.dropped_bits += 1
        firsts = np.flatnonzero(np.diff(keys >> self.dropped_bits, prepend=-1))
        self.counts = np.vstack([counts[0, firsts], np.add.reduceat(counts[1:], firsts, axis=1)])

    @property
    def totals(self) -> tuple[float, float]:
        """Of the positive and of the negative rows."""
        self.compact()
        return self.counts[1].sum(), self.counts[2].sum()

    def best(self, min_precision: float | None, min_recall: float | None) -> Point | None:
        """Within the bounds, it maximizes the measure that has none, or else F1."""
        self.compact()
        thresholds, positives, negatives = self.counts[:, ::-1]
        found = np.cumsum(positives)
        flagged = found + np.cumsum(negatives)
        precisions = found / flagged
        recalls = found / found[-1]
        measure = found / (flagged + found[-1])
        if (min_precision is None) != (min_recall is None):
            measure = precisions if min_precision is None else recalls
        is_allowed = (precisions >= (min_precision or 0)) & (recalls >= (min_recall or 0))
        allowed = np.flatnonzero(is_allowed & (found > 0))
        if not len(allowed):
            return None
        # Among equals, more recall wins, and then the higher threshold.
        best = allowed[np.lexsort([-allowed, recalls[allowed], measure[allowed]])[-1]]
        return Point(float(thresholds[best]), float(precisions[best]), float(recalls[best]))


def _keys(probabilities: np.ndarray) -> np.ndarray:
    """Integers in the same order, whose high bits are as fine near 1 as they are near 0."""
    nearest_end = np.minimum(probabilities, 1 - probabilities).view(np.int64)
    return np.where(probabilities < 0.5, nearest_end, 2 * _HALF - nearest_end)
