"""A worker's connection to the driver, through the coordinator."""

from dataclasses import dataclass

import ray

from orcalike.distributed.communicator import Cancelled
from orcalike.distributed.messages import Event
from orcalike.utils.phases import phase


@dataclass(frozen=True)
class CoordinatorClient:
    """Sends the events of command `number`, and learns whether the driver has cancelled it."""

    coordinator: "ray.actor.ActorHandle"
    number: int | None
    rank: int

    def post(self, event: Event) -> bool:
        """Returns whether the command is still wanted."""
        with phase("waiting for the driver to take its report"):
            return ray.get(self.coordinator.post.remote(self.number, event))

    def report(self, event: Event) -> None:
        """Posts an event that all workers have. Only rank 0 sends it."""
        if self.rank == 0 and not self.post(event):
            raise Cancelled

    def check_wanted(self) -> None:
        if not ray.get(self.coordinator.is_wanted.remote(self.number)):
            raise Cancelled
