"""A worker's connection to the driver, through the coordinator."""

from dataclasses import dataclass, field

import ray

from orcalike.distributed.communicator import Cancelled
from orcalike.distributed.messages import Event
from orcalike.utils.phases import phase


@dataclass
class CoordinatorClient:
    """Sends the events of command `number`, and learns whether the driver has cancelled it."""

    coordinator: "ray.actor.ActorHandle"
    number: int | None
    rank: int
    _answer: ray.ObjectRef | None = field(default=None, init=False)  # to the last `notify`

    def post(self, event: Event) -> bool:
        """Returns whether the command is still wanted."""
        with phase("waiting for the driver to take its report"):
            return ray.get(self.coordinator.post.remote(self.number, event))

    def report(self, event: Event) -> None:
        """Posts an event that all workers have. Only rank 0 sends it."""
        if self.rank == 0 and not self.post(event):
            raise Cancelled

    def notify(self, event: Event) -> None:
        """Like `report`, but the steps go on, and a cancellation shows at the next call."""
        if self.rank == 0:
            with phase("waiting for the driver to take its report"):
                if self._answer is not None and not ray.get(self._answer):
                    raise Cancelled
                self._answer = self.coordinator.post.remote(self.number, event)

    def check_wanted(self) -> None:
        if not ray.get(self.coordinator.is_wanted.remote(self.number)):
            raise Cancelled
