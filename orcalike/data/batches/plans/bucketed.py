"""The shuffle with rows of like length in each batch.

Each place of a batch has rows of its own, which are a fair sample of the table. It sorts those
that the shuffle gives it in some thousand steps by their length, and one step then takes every
place's n-th shortest row. So all places, and all workers, have like amounts of work. No worker
needs another's lengths, and the order does not depend on the number of workers.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.plans.shuffled import Shuffled, permuted

# A change in any of these is a new `ORDER_VERSION`.
_BUCKETS_A_DOUBLING = 8  # rows of one bucket stay shuffled, so each pass has other batches
_SORTED_ROWS = 2**22
_FEWEST_SORTED_STEPS = 256
_SALT = 100


def buckets_of(lengths: np.ndarray) -> np.ndarray:
    """By comparing whole numbers, since a logarithm may round differently on another node."""
    doublings, parts = np.divmod(np.arange(255), _BUCKETS_A_DOUBLING)
    bounds = ((_BUCKETS_A_DOUBLING + parts) << doublings) // _BUCKETS_A_DOUBLING
    return np.searchsorted(bounds, lengths, side="right").astype(np.uint8)


@dataclass(frozen=True, kw_only=True)
class Bucketed(Shuffled):
    """The short last batch stays as the shuffle has it.

    Attributes:
        read_buckets: Gives the bucket of each row of a part.
    """

    read_buckets: Callable[[Part], np.ndarray] = field(compare=False)

    def positions(self, pass_number: int, steps: range) -> np.ndarray:
        if steps.start >= self._lines:
            return super().positions(pass_number, steps)
        bounds = self._bounds
        first, last = np.searchsorted(bounds, [steps[0], steps[-1]], side="right") - 1
        parts = []
        for stretch in range(first, last + 1):
            own = slice(max(steps.start - bounds[stretch], 0), steps.stop - bounds[stretch])
            parts.append(self._sorted(pass_number, stretch)[own].ravel())
        return np.concatenate(parts)

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        """The first step of each stretch that is sorted by itself."""
        count = -(-self._lines // max(_SORTED_ROWS // self.batch_size, _FEWEST_SORTED_STEPS))
        return np.arange(count + 1) * self._lines // count

    @functools.cached_property
    def _buckets(self) -> np.ndarray:
        return self.read_buckets(self.part)

    @functools.cached_property
    def _sorted(self) -> Callable[[int, int], np.ndarray]:
        return functools.lru_cache(2)(self._sort)

    def _sort(self, pass_number: int, stretch: int) -> np.ndarray:
        steps = range(*self._bounds[stretch : stretch + 2])
        positions = super().positions(pass_number, steps).reshape(len(steps), -1)
        order = np.argsort(self._buckets[positions], axis=0, kind="stable")
        turns = permuted(np.arange(len(steps)), self.seed, _SALT, pass_number, stretch)
        return np.take_along_axis(positions, order[turns], axis=0)
