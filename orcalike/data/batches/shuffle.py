"""Which rows each step trains on.

The order is a pure function of the table's size, the batch size, the seed and the pass. It does
not depend on the number of workers, and any step can be computed without those before it.

A table that fits in the shuffle memory gets one uniform permutation. A larger one is cut into
lanes, each a stretch of consecutive rows, and each lane fills a fixed range of places in every
batch. A lane is read a window at a time; each pass reorders the windows, and the rows within
each. So every batch draws evenly from the whole table, however it is sorted, while a worker
touches only the lanes of its own places, one window of each at a time.
"""

import functools
from dataclasses import dataclass

import numpy as np

MIN_LANES = 64
WINDOW_BYTES = 4 * 2**20
_MIN_ROW_BYTES = 64  # a row costs this much in indices alone


def share_of(batch_rows: int, rank: int, workers: int) -> tuple[int, int]:
    """The places of a batch that a worker serves. Shares differ by one row at most."""
    return -(-rank * batch_rows // workers), -(-(rank + 1) * batch_rows // workers)


@dataclass(frozen=True, kw_only=True)
class RowOrder:
    """The order of the rows in one pass. With `seed=None` it is the table's own order."""

    rows: int
    batch_size: int
    seed: tuple[int, ...] | None
    row_bytes: int
    memory: int
    largest_block: int = 0  # bytes that can only be read together, such as one file's rows

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def rows_in_memory(self) -> int:
        # Rounded, so that a few bytes of Arrow's bookkeeping cannot change the order.
        row_bytes = 1 << (max(self.row_bytes, _MIN_ROW_BYTES) - 1).bit_length()
        return max(self.memory // row_bytes, 1)

    def batch_rows(self, step: int) -> int:
        return min(self.batch_size, self.rows - step * self.batch_size)

    def row_numbers(self, steps: range, places: range) -> np.ndarray:
        """The table rows at these places, step after step. The steps must be of one size."""
        step_numbers = np.arange(steps.start, steps.stop)[:, None]
        if self.seed is None:
            return (step_numbers * self.batch_size + np.arange(places.start, places.stop)).ravel()
        parts = []
        for number, lane in enumerate(self._lanes):
            start, stop = share_of(self.batch_rows(steps.start), number, len(self._lanes))
            wanted = np.arange(max(start, places.start), min(stop, places.stop)) - start
            if len(wanted):
                parts.append(lane.row_numbers(step_numbers * lane.rows_a_step + wanted))
        return np.concatenate(parts, axis=1).ravel()

    @functools.cached_property
    def _lanes(self) -> list["_Lane"]:
        count = 1
        if self.rows > self.rows_in_memory:
            count = min(max(MIN_LANES, self.memory // WINDOW_BYTES), self.batch_size)
            # With windows smaller than a block, each block would be read many times over.
            count = max(min(count, self.memory // max(self.largest_block, 1)), 1)
        full_steps, last_rows = divmod(self.rows, self.batch_size)
        lanes, first_row = [], 0
        for number in range(count):
            rows_a_step = len(range(*share_of(self.batch_size, number, count)))
            rows = full_steps * rows_a_step + len(range(*share_of(last_rows, number, count)))
            window = max(self.rows_in_memory // count, 1)
            lanes.append(_Lane(first_row, rows, rows_a_step, window, (*(self.seed or ()), number)))
            first_row += rows
        return lanes


class _Lane:
    """A stretch of consecutive rows that fills the same places in every batch."""

    def __init__(
        self, first_row: int, rows: int, rows_a_step: int, window: int, seed: tuple[int, ...]
    ) -> None:
        self.rows_a_step = rows_a_step
        self._seed = seed
        starts = np.random.default_rng((*seed, 0)).permutation(np.arange(0, rows, window))
        self._window_starts = first_row + starts
        self._window_sizes = np.minimum(rows - starts, window)
        self._window_ends = np.cumsum(self._window_sizes)
        self._latest: tuple[int, np.ndarray] | None = None

    def row_numbers(self, draws: np.ndarray) -> np.ndarray:
        """The rows that this lane hands out at these turns, which must be ascending."""
        turns = draws.ravel()
        rows = np.empty_like(turns)
        first, last = np.searchsorted(self._window_ends, turns[[0, -1]], side="right")
        for window in range(first, last + 1):
            end = self._window_ends[window]
            begin = end - self._window_sizes[window]
            inside = slice(*np.searchsorted(turns, [begin, end]))
            rows[inside] = self._shuffled(window)[turns[inside] - begin]
        return rows.reshape(draws.shape)

    def _shuffled(self, window: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != window:
            generator = np.random.default_rng((*self._seed, 1 + window))
            order = generator.permutation(self._window_sizes[window])
            self._latest = window, self._window_starts[window] + order
        return self._latest[1]
