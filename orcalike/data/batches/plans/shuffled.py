"""The shuffle. It depends on the rows, the batch size, the seed and the pass, and on nothing else.

Each place of a batch has rows of its own, one for each step. So a worker, which serves a run of
places, needs the same rows in every pass, however many workers there are.

The table is cut into 64 strata. Every 16 places are a lane, which has one strip of each stratum,
and deals its rows out to them like cards. A place's rows therefore span a sorted table, and
neighbours can still meet in a batch. One round of that dealing is a line.

In each pass, every place goes through its lines in an order of its own. If there are many, it goes
through one pool of them after another, so that a part on a disk is not read at random. A pool has
windows of consecutive lines from every stratum.

The rows beyond the last full batch trade places with rows from all over the table, so that every
row has the same chance to be in the short batch.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orcalike.data.batches.plans.base import BatchPlan
from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.shares import Shares, first_places
from orcalike.data.columns.flat_values import offsets_of, positions_within
from orcalike.data.columns.row_hashes import mixed

# A change in any of these is a new `ORDER_VERSION`.
_STRATA = 64
_LANE_PLACES = 16
_WINDOW_LINES = 16
_POOL_ROWS = 2**22
_FEWEST_POOL_LINES = 256


class _Choice(enum.IntEnum):
    """Keeps the random numbers for different purposes apart."""

    STRIPS = 0
    WINDOWS = 1
    LINES = 2
    TURNS = 3
    SHIFTS = 4
    TRADING_PLACES = 5
    TRADED_LINES = 6


@dataclass(frozen=True, kw_only=True)
class Shuffled(BatchPlan):
    """`batch_size` may not exceed `rows`."""

    seed: int

    def shares(self, pass_number: int, step: int) -> Shares:
        if step < self._lines:
            return super().shares(pass_number, step)
        firsts = first_places(self.batch_size, self.workers)
        return tuple(np.diff(self._extras_before(firsts, pass_number)).tolist())

    def positions(self, pass_number: int, steps: range) -> np.ndarray:
        order = self._pass(pass_number)
        return order.positions(steps) if steps.start < self._lines else order.last_batch

    @property
    def _lines(self) -> int:
        return self.rows // self.batch_size

    @property
    def _extra_rows(self) -> int:
        return self.rows % self.batch_size

    @functools.cached_property
    def part(self) -> Part:
        places = self._places(self.batch_size)
        lanes = np.unique(np.array(places, np.int64) // _LANE_PLACES)
        starts = np.maximum(lanes * _LANE_PLACES, places.start)
        stops = np.minimum((lanes + 1) * _LANE_PLACES, places.stop)
        first_rows, strides = self._strips_of(starts)
        strips = np.broadcast_arrays(first_rows, self._stratum_lines, stops - starts, strides)

        # All the extra rows that `_extras_before` can give these places, in any pass.
        first_extra = places.start * self._extra_rows // self.batch_size
        extras = -(-places.stop * self._extra_rows // self.batch_size) - first_extra
        last_strip = (self._lines * self.batch_size + first_extra, extras * bool(places), 1, 1)
        return Part(*map(np.append, strips, last_strip))

    @functools.cached_property
    def _first_lines(self) -> np.ndarray:
        """Of each stratum, and then the number of lines."""
        return np.arange(_STRATA + 1) * self._lines // _STRATA

    @property
    def _stratum_lines(self) -> np.ndarray:
        return np.diff(self._first_lines)[:, None]

    def _strips_of(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each place's first row in each stratum, and the distance from there to its next row."""
        batch_size = self.batch_size
        lanes = -(-batch_size // _LANE_PLACES)
        # Or a table of files that are each sorted would give a worker the same end of each.
        turns = permuted(np.arange(_STRATA), self.seed, _Choice.STRIPS)
        rotation = turns * lanes // _STRATA * _LANE_PLACES
        column = places % _LANE_PLACES
        lane = places - column
        in_stratum = (lane - rotation[:, None]) % batch_size * self._stratum_lines + column
        first_rows = self._first_lines[:-1, None] * batch_size + in_stratum
        return first_rows, np.minimum(batch_size - lane, _LANE_PLACES)

    @functools.cached_property
    def _layout(self) -> "_Layout":
        places = np.array(self._places(self.batch_size), np.int64)
        lanes = places // _LANE_PLACES - places[0] // _LANE_PLACES
        starts = self.part.positions(self._strips_of(places)[0])
        return _Layout(places, self._first_lines, starts, np.bincount(lanes)[lanes])

    def _extras_before(self, places: np.ndarray, pass_number: int) -> np.ndarray:
        """The places that get an extra row are evenly spaced, from a random one on."""
        return -((self._offset(pass_number) - places * self._extra_rows) // self.batch_size)

    def _offset(self, pass_number: int) -> int:
        key = self.seed, _Choice.TRADING_PLACES, pass_number
        return int(drawn(np.arange(1), self.batch_size, *key)[0])

    @functools.cached_property
    def _pass(self) -> Callable[[int], "_Pass"]:
        return functools.lru_cache(2)(self._new_pass)  # one pass is begun before the last ends

    def _new_pass(self, pass_number: int) -> "_Pass":
        layout = self._layout
        own = self._places(self.batch_size)
        extras = np.arange(*self._extras_before(np.array([own.start, own.stop]), pass_number))
        places = (extras * self.batch_size + self._offset(pass_number)) // max(self._extra_rows, 1)
        partners = drawn(extras, self.rows, self.seed, _Choice.TRADED_LINES, pass_number)
        lines = partners // self.batch_size
        trades = lines < self._lines  # an extra row that has drawn another one stays where it is
        columns = places[trades] - own.start

        last_batch = self.part.positions(self._lines * self.batch_size + extras)
        leaving = np.full(len(own), -1)
        entering = np.zeros(len(own), np.int64)
        leaving[columns] = layout.positions(*layout.located(lines[trades]), columns)
        entering[columns] = last_batch[trades]
        last_batch[trades] = leaving[columns]
        pools = _Pools(self._lines, self.batch_size, self.seed, pass_number)
        return _Pass(layout, pools, leaving, entering, last_batch)


@dataclass(frozen=True)
class _Layout:
    """Where a worker's part has the rows of its places. A column is a place's number among them.

    Attributes:
        starts: The position of each column's first row, in each stratum.
        strides: The distance from each column's row to its next.
    """

    places: np.ndarray
    first_lines: np.ndarray
    starts: np.ndarray
    strides: np.ndarray

    def located(self, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stratum of each line, and its number there."""
        strata = np.searchsorted(self.first_lines, lines, side="right") - 1
        return strata, lines - self.first_lines[strata]

    def positions(self, strata: np.ndarray, lines: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.starts.take(strata * len(self.places) + columns) + lines * self.strides[columns]


class _Pools:
    """One pass's division of the lines, which is the same for all places."""

    def __init__(self, lines: int, batch_size: int, seed: int, pass_number: int) -> None:
        self._seed = seed
        self._pass_number = pass_number
        pool_lines = max(_POOL_ROWS // batch_size, _FEWEST_POOL_LINES)
        count = -(-lines // pool_lines)
        of_a_pool = max(min(pool_lines, lines) // (_STRATA * _WINDOW_LINES), 1)
        windows = np.arange(_STRATA * count * of_a_pool).reshape(_STRATA, -1)
        self._first_lines = np.arange(windows.size + 1) * lines // windows.size
        dealt = permuted(windows, seed, _Choice.WINDOWS, pass_number)
        self._windows = dealt.reshape(_STRATA, count, -1).swapaxes(0, 1).reshape(count, -1)
        self._sizes = np.diff(self._first_lines)[self._windows]
        self.first_steps = offsets_of(self._sizes.sum(axis=1))

    def order(self, pool: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A random Latin square: in its step `n`, a place takes `lines[turns[n] + its shift]`."""
        seed = self._seed
        which = self._pass_number, pool
        sizes = self._sizes[pool]
        lines = self._first_lines[self._windows[pool]].repeat(sizes) + positions_within(sizes)
        lines = permuted(lines, seed, _Choice.LINES, *which)
        turns = permuted(np.arange(len(lines)), seed, _Choice.TURNS, *which)
        shifts = drawn(places, len(lines), seed, _Choice.SHIFTS, *which)
        return np.tile(lines, 2), turns, shifts


class _Pass:
    """One worker's rows in one pass. A column's `leaving` row gives way to its `entering` one."""

    def __init__(
        self,
        layout: _Layout,
        pools: _Pools,
        leaving: np.ndarray,
        entering: np.ndarray,
        last_batch: np.ndarray,
    ) -> None:
        self._layout = layout
        self._pools = pools
        self._leaving = leaving
        self._entering = entering
        self.last_batch = last_batch
        self._order = functools.lru_cache(1)(self._order_of)

    def positions(self, steps: range) -> np.ndarray:
        bounds = self._pools.first_steps
        first, last = np.searchsorted(bounds, [steps[0], steps[-1]], side="right") - 1
        columns = np.arange(len(self._layout.places))
        parts = []
        for pool in range(first, last + 1):
            strata, lines, turns, shifts = self._order(pool)
            own_turns = turns[max(steps.start - bounds[pool], 0) : steps.stop - bounds[pool]]
            taken = own_turns[:, None] + shifts
            positions = self._layout.positions(strata.take(taken), lines.take(taken), columns)
            np.copyto(positions, self._entering, where=positions == self._leaving)
            parts.append(positions.ravel())
        return np.concatenate(parts)

    def _order_of(self, pool: int) -> tuple[np.ndarray, ...]:
        lines, turns, shifts = self._pools.order(pool, self._layout.places)
        return *self._layout.located(lines), turns, shifts


def _random_bits(numbers: np.ndarray, *key: int) -> np.ndarray:
    """By hashing, since NumPy's generators may change between its releases."""
    salt = np.random.SeedSequence(key).generate_state(1, np.uint64)
    return mixed(numbers.ravel().astype(np.uint64) + salt).reshape(numbers.shape)


def drawn(numbers: np.ndarray, below: int, *key: int) -> np.ndarray:
    return (_random_bits(numbers, *key) % np.uint64(below)).astype(np.int64)


def permuted(numbers: np.ndarray, *key: int) -> np.ndarray:
    """Along the last axis. The numbers must differ from each other."""
    return np.take_along_axis(numbers, np.argsort(_random_bits(numbers, *key)), axis=-1)
