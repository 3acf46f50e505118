"""Which rows each step trains on.

The order is a pure function of the table's size, the batch size, the seed and the pass. It does
not depend on the number of workers, and any step can be computed without those before it.

A table that fits in the shuffle memory gets one uniform permutation. For a larger one, the places
of a batch are divided among a few lanes. A lane hands out one pool of rows after another, each in
a uniform order. A pool is a stratified sample of the table: one window of consecutive rows from
each of its equal parts, dealt anew in each pass. So any worker's share spans the table, however
that is sorted, while the worker reads only the pools of its own lanes.

In version 1 of the order, a lane was one stretch of the table, and a pool one window of it.
"""

import functools
from dataclasses import dataclass

import numpy as np

ORDER_VERSION = 2
MIN_WINDOWS = 64  # in memory at a time
WINDOW_BYTES = 4 * 2**20
_WINDOWS_A_POOL = 16
POOL_BYTES = _WINDOWS_A_POOL * WINDOW_BYTES
_FEWEST_WINDOWS_A_PASS = 1024  # a table of a few pools is cheap to read in shorter windows
_MIN_ROW_BYTES = 64  # a row costs this much in indices alone


def share_of(batch_rows: int, rank: int, workers: int) -> tuple[int, int]:
    """The places of a batch that a worker serves. Shares differ by one row at most."""
    return -(-rank * batch_rows // workers), -(-(rank + 1) * batch_rows // workers)


def share_size(batch_rows: int, rank: int, workers: int) -> int:
    return len(range(*share_of(batch_rows, rank, workers)))


@dataclass(frozen=True, kw_only=True)
class RowOrder:
    """The order of the rows in one pass. With `seed=None` it is the table's own order."""

    rows: int
    batch_size: int
    seed: tuple[int, ...] | None
    row_bytes: int
    memory: int
    largest_block: int = 0  # bytes that can only be read together, such as one file's rows
    version: int = ORDER_VERSION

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
        # With windows smaller than a block, each block would be read many times over.
        most = max(self.memory // max(self.largest_block, 1), 1)
        windows = min(max(MIN_WINDOWS, self.memory // WINDOW_BYTES), most)
        if self.rows <= self.rows_in_memory:
            return self._stretches(1)
        if self.version == 1:
            return self._stretches(min(windows, self.batch_size))
        count = min(max(windows // _WINDOWS_A_POOL, 1), self.batch_size)
        return self._stratified(count, windows // count, most // count)

    def _stratified(self, count: int, fewest_strata: int, most_strata: int) -> list["_Lane"]:
        pool_rows, by_lane = max(self.rows_in_memory // count, 1), []
        for rows in self._rows_of_lanes(count):
            pools = max(-(-rows // pool_rows), 1)
            by_lane.append(np.diff(np.arange(pools + 1) * rows // pools))
        pool_sizes = np.concatenate(by_lane)
        strata = min(max(fewest_strata, _FEWEST_WINDOWS_A_PASS // len(pool_sizes)), most_strata)

        # From here on, an array has a row for each stratum and a column for each pool.
        generator = np.random.default_rng((*(self.seed or ()), count))
        rounding = generator.integers(strata, size=len(pool_sizes))
        sizes = np.diff((np.arange(strata + 1)[:, None] * pool_sizes + rounding) // strata, axis=0)
        dealt = generator.permuted(np.indices(sizes.shape)[1], axis=1)
        ends, dealt_sizes = np.empty_like(sizes), np.take_along_axis(sizes, dealt, axis=1)
        np.put_along_axis(ends, dealt, dealt_sizes.cumsum().reshape(sizes.shape), axis=1)
        cuts = np.cumsum([len(pools) for pools in by_lane])[:-1]
        pools_of_lanes = zip(np.split((ends - sizes).T, cuts), np.split(sizes.T, cuts), strict=True)
        return [self._lane(number, count, *own) for number, own in enumerate(pools_of_lanes)]

    def _stretches(self, count: int) -> list["_Lane"]:
        lanes, first_row, window = [], 0, max(self.rows_in_memory // count, 1)
        for number, rows in enumerate(self._rows_of_lanes(count)):
            generator = np.random.default_rng((*(self.seed or ()), number, 0))
            starts = generator.permutation(np.arange(0, rows, window))[:, None]
            sizes = np.minimum(rows - starts, window)
            lanes.append(self._lane(number, count, first_row + starts, sizes))
            first_row += rows
        return lanes

    def _rows_of_lanes(self, count: int) -> list[int]:
        full_steps, last_rows = divmod(self.rows, self.batch_size)
        return [
            full_steps * share_size(self.batch_size, number, count)
            + share_size(last_rows, number, count)
            for number in range(count)
        ]

    def _lane(self, number: int, count: int, starts: np.ndarray, sizes: np.ndarray) -> "_Lane":
        rows_a_step = share_size(self.batch_size, number, count)
        return _Lane(starts, sizes, rows_a_step, (*(self.seed or ()), number))


class _Lane:
    """Fills the same places in every batch. `starts` and `sizes` give each pool's windows."""

    def __init__(
        self, starts: np.ndarray, sizes: np.ndarray, rows_a_step: int, seed: tuple[int, ...]
    ) -> None:
        self.rows_a_step = rows_a_step
        self._starts, self._sizes, self._seed = starts, sizes, seed
        self._bounds = np.r_[0, sizes.sum(axis=1).cumsum()]
        self._latest: tuple[int, np.ndarray] | None = None

    def row_numbers(self, draws: np.ndarray) -> np.ndarray:
        """The rows that this lane hands out at these turns, which must be ascending."""
        turns = draws.ravel()
        rows = np.empty_like(turns)
        first, last = np.searchsorted(self._bounds, turns[[0, -1]], side="right") - 1
        for pool in range(first, last + 1):
            inside = slice(*np.searchsorted(turns, self._bounds[pool : pool + 2]))
            rows[inside] = self._shuffled(pool)[turns[inside] - self._bounds[pool]]
        return rows.reshape(draws.shape)

    def _shuffled(self, pool: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != pool:
            starts, sizes = self._starts[pool], self._sizes[pool]
            rows = np.concatenate(list(map(np.arange, starts, starts + sizes)))
            self._latest = pool, np.random.default_rng((*self._seed, 1 + pool)).permutation(rows)
        return self._latest[1]
