"""Counts what one call loses, and decides when to give up."""

from orcalike.cluster.context import Context
from orcalike.distributed.messages import TrainingPosition
from orcalike.driver.worker_group import WorkerLost
from orcalike.errors import DataLost
from orcalike.utils.checks import counted

_KEPT = "The estimator keeps its last good state."


class Failures:
    def __init__(self, context: Context, limit: int) -> None:
        self._context, self._limit = context, limit
        self._count = 0
        self._out_of_memory_after: set[str] = set()

    def count(self, lost: WorkerLost | DataLost, at: TrainingPosition | None) -> str:
        """Returns the line for the user, or raises where another try is not due."""
        self._count += 1
        place = at.describe() if at else "the start of this call"
        is_memory = isinstance(lost, WorkerLost) and lost.out_of_memory
        last = self._count > self._limit
        if is_memory and (last or place in self._out_of_memory_after):
            # The same steps would run again, and need the same memory.
            again = ", for the second time" if place in self._out_of_memory_after else ""
            raise self._context.failure(
                f"Lost {lost}{again}, after {place}. Lower `batch_size`, or raise "
                f"`memory_per_worker` so that fewer workers share a node. {_KEPT}"
            ) from None
        if last:
            raise self._context.failure(
                f"Lost {lost}. That makes {counted(self._count, 'failure')}, more than "
                f"max_failures={self._limit}. {_KEPT}"
            ) from None
        if is_memory:
            self._out_of_memory_after.add(place)
        action = f"resuming from {place}" if at else "retrying"
        return f"Lost {lost}; {action} (failure {self._count} of {self._limit})"
