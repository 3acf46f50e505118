"""A worker's connection to the driver, through the coordinator."""

import time

import ray

from orcalike.distributed.communicator import Cancelled
from orcalike.distributed.messages import Commit, Event
from orcalike.utils.phases import phase

_LISTEN_EVERY_S = 1.0


class CoordinatorClient:
    """Sends the events of command `number`, and learns whether the driver has cancelled it."""

    def __init__(self, coordinator: "ray.actor.ActorHandle", number: int | None, rank: int) -> None:
        self.coordinator, self.number, self.rank = coordinator, number, rank
        self._unanswered: list[ray.ObjectRef] = []
        self._listened = time.monotonic()

    def post(self, event: Event) -> None:
        """Returns when the coordinator has this event, after all earlier ones."""
        self._is_still_wanted()
        self._unanswered.append(self.coordinator.post.remote(self.number, event))
        self._is_still_wanted()

    def report(self, event: Event) -> None:
        """Sends an event that all workers have, from rank 0, which seldom waits for the answer."""
        if self.rank != 0:
            return
        # The coordinator holds a commit back while it has one, and two held ones could swap.
        if isinstance(event, Commit) and not self._is_still_wanted():
            raise Cancelled
        self._unanswered.append(self.coordinator.post.remote(self.number, event))
        if time.monotonic() - self._listened > _LISTEN_EVERY_S:
            self._listened = time.monotonic()
            if not self._is_still_wanted():
                raise Cancelled

    def check_wanted(self) -> None:
        if not ray.get(self.coordinator.is_wanted.remote(self.number)):
            raise Cancelled

    def _is_still_wanted(self) -> bool:
        """Waits for the answers to all that has been sent."""
        answers, self._unanswered = self._unanswered, []
        with phase("waiting for the driver to take its report"):
            return not answers or all(ray.get(answers))
