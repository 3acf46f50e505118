"""Named arrays, each with the way in which it is spread over the workers.

One worker holds the replicated arrays, and its own part of each other one. The whole is what all
workers hold together, and any number of workers can take their arrays from it.
"""

import collections
import enum
from typing import NamedTuple

import numpy as np

ROWS = "rows"  # the name of the number of rows behind each worker's own values


class Placement(enum.StrEnum):
    """How an array is spread. The values are stored in checkpoints."""

    REPLICATED = "replicated"  # every worker has the same
    PER_RANK = "per rank"  # each has a value of its own, such as a mean over its rows
    SHARDED = "sharded"  # each has some rows of an embedding table; see `segments.py`


class Key(NamedTuple):
    """A replicated array, or one rank's part of another."""

    name: str
    placement: Placement = Placement.REPLICATED
    rank: int = 0
    generation: int = 0


Arrays = dict[Key, np.ndarray]


def nbytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def divided(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Returns the replicated arrays, and the others."""
    common = {key: x for key, x in arrays.items() if key.placement is Placement.REPLICATED}
    return common, {key: x for key, x in arrays.items() if key not in common}


def of_rank(whole: Arrays, rank: int, size: int) -> dict[str, np.ndarray]:
    """One worker's arrays that are not sharded, by their names.

    For another number of workers than before, each gets the mean of the earlier ones' own values.
    """
    common, others = divided(whole)
    own = {key.name: array for key, array in common.items()}
    parts = collections.defaultdict(list)
    for key in sorted(key for key in others if key.placement is Placement.PER_RANK):
        parts[key.name].append(others[key])
    for name, by_rank in parts.items():
        if len(by_rank) == size:
            own[name] = by_rank[rank]
        elif name != ROWS:
            own[name] = _mean(by_rank, parts.get(ROWS))
    return own


def _mean(values: list[np.ndarray], rows: list[np.ndarray] | None) -> np.ndarray:
    first = values[0]
    if first.dtype.kind not in "fV" or all(np.array_equal(first, other) for other in values):
        return first
    return np.asarray(np.average(np.array(values, np.float64), 0, rows)).astype(first.dtype)
