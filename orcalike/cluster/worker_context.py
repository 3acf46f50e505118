"""Tells user code which worker it runs on."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from orcalike.utils.context_variables import holding


@dataclass(frozen=True)
class WorkerContext:
    """`rank` counts from 0 to `size - 1`, where `size` is the number of workers."""

    rank: int
    size: int

    def all_gather(self, tensor: Any) -> Any:
        """Joins all workers' rows of a tensor, in the order of the batch. It is differentiable.

        Use it in a `train_step`, a `test_step` or a layer whose loss compares rows, such as one
        with in-batch negatives. Every worker must make the same calls in the same order.

        Args:
            tensor: A tensor whose first axis counts this worker's rows. A list or a dict of
                tensors is gathered at the cost of one.

        Returns:
            The rows of the whole batch. On one worker, in plain Keras, and outside a step of `fit`
            or `evaluate`, that is the tensor itself.

        Raises:
            ArgumentError: A tensor has no axis.
        """
        gather = _gather.get()
        return tensor if gather is None else gather(tensor)


_of_process = [WorkerContext(rank=0, size=1)]
_of_thread: ContextVar[WorkerContext | None] = ContextVar("worker_context", default=None)
_gather: ContextVar[Callable[[Any], Any] | None] = ContextVar("all_gather", default=None)


def worker_context() -> WorkerContext:
    """Tells a creator or a callback which worker it runs on.

    Returns:
        The calling worker's rank and the number of workers. Outside a worker it is rank 0 of 1,
        so the same code runs in plain Keras.
    """
    return _of_thread.get() or _of_process[0]


def set_process_context(rank: int, size: int) -> None:
    _of_process[0] = WorkerContext(rank, size)


def acting_as(rank: int, size: int) -> contextlib.AbstractContextManager[None]:
    """Changes what `worker_context` returns in this thread alone."""
    return holding(_of_thread, WorkerContext(rank, size))


def gathering_with(gather: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Connects `all_gather` to the other workers, while this thread traces or runs a step."""
    return holding(_gather, gather)
