"""A worker's line to the other workers and to the driver, for the length of one command."""

from typing import Any

import ray

from orcalike.distributed.collectives import Collectives


class Cancelled(BaseException):
    """The driver no longer wants this command. User code must not be able to swallow it."""


class CoordinatorClient:
    """Small values go through the coordinator, not through TensorFlow's collectives.

    An exchange there can be called off when a peer fails, and the group stays usable. A
    collective that loses a member blocks for good.
    """

    def __init__(self, coordinator: Any, number: int, collectives: Collectives) -> None:
        self.collectives = collectives
        self.rank, self.size = collectives.rank, collectives.size
        self.in_collectives = False
        self._coordinator = coordinator
        self._number = number
        self._turn = 0

    def exchange(self, value: Any) -> list[Any]:
        """Every worker's value, by rank. All must call it, in the same order."""
        if self.size == 1:
            return [value]
        self._turn += 1
        call = self._coordinator.exchange.remote(self._number, self._turn, self.rank, value)
        values = ray.get(call)
        if values is None:
            raise Cancelled
        return values

    def report(self, event: Any) -> None:
        """Rank 0 speaks for all."""
        if self.rank == 0 and not self.tell(event):
            raise Cancelled

    def check_wanted(self) -> None:
        if not ray.get(self._coordinator.is_running.remote(self._number)):
            raise Cancelled

    def tell(self, event: Any) -> bool:
        return ray.get(self._coordinator.post.remote(self._number, event))
