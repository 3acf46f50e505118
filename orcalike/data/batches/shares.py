"""How the places of a batch are divided among the workers."""

from typing import TypeVar

import numpy as np

Shares = tuple[int, ...]  # each worker's rows of one batch, by rank

_Rows = TypeVar("_Rows", int, np.ndarray)


def share_of(batch_rows: _Rows, rank: int, workers: int) -> tuple[_Rows, _Rows]:
    """The places of a batch that a worker serves. Shares differ by one row at most."""
    return -(-rank * batch_rows // workers), -(-(rank + 1) * batch_rows // workers)


def first_places(batch_rows: int, workers: int) -> np.ndarray:
    """Where each worker's share begins, and then where the batch ends."""
    return -(-np.arange(workers + 1) * batch_rows // workers)


def even_shares(batch_rows: int, workers: int) -> Shares:
    return tuple(np.diff(first_places(batch_rows, workers)).tolist())
