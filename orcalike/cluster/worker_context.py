"""Tells user code which worker it runs on."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerContext:
    """`rank` counts from 0 to `size - 1`, where `size` is the number of workers."""

    rank: int
    size: int


_of_process = [WorkerContext(rank=0, size=1)]
_of_thread: ContextVar[WorkerContext | None] = ContextVar("worker_context", default=None)


def worker_context() -> WorkerContext:
    """Tells a creator or a callback which worker it runs on.

    Returns:
        The calling worker's rank and the number of workers. Outside a worker it is rank 0 of 1,
        so the same code runs in plain Keras.
    """
    return _of_thread.get() or _of_process[0]


def set_process_context(rank: int, size: int) -> None:
    _of_process[0] = WorkerContext(rank, size)


@contextlib.contextmanager
def acting_as(rank: int, size: int) -> Iterator[None]:
    """Changes what `worker_context` returns in this thread alone."""
    token = _of_thread.set(WorkerContext(rank, size))
    try:
        yield
    finally:
        _of_thread.reset(token)
