"""Tells user code which worker it runs on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerContext:
    """`rank` counts from 0 to `size - 1`, where `size` is the number of workers."""

    rank: int
    size: int


_current = WorkerContext(rank=0, size=1)


def worker_context() -> WorkerContext:
    """The calling worker's place in its group, inside a creator or a callback.

    Anywhere else it is rank 0 of 1, so the same code runs in plain Keras.
    """
    return _current


@contextlib.contextmanager
def acting_as(rank: int, size: int) -> Iterator[None]:
    global _current
    before, _current = _current, WorkerContext(rank, size)
    try:
        yield
    finally:
        _current = before
