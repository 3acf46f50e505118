"""A worker's connection to the driver, through the coordinator."""

import time

import ray

from orcalike.distributed.communicator import Cancelled
from orcalike.distributed.messages import Commit, Event, VariablesWanted, Wish
from orcalike.utils.phases import phase

_LISTEN_EVERY_S, _LONG_STEP_S = 0.3, 1.0


class CoordinatorClient:
    """Sends the events of command `number`, and learns what the driver wants of that command.

    Attributes:
        wish: The driver's, as last heard.
    """

    def __init__(self, coordinator: "ray.actor.ActorHandle", number: int | None, rank: int) -> None:
        self.coordinator, self.number, self.rank = coordinator, number, rank
        self.wish = Wish.GO_ON
        self._unanswered: list[ray.ObjectRef] = []
        self._listened = time.monotonic()

    def post(self, event: Event) -> None:
        """Returns when the coordinator has this event, after all earlier ones."""
        self._listen()
        self._unanswered.append(self.coordinator.post.remote(self.number, event))
        self._listen()

    def report(self, event: Event) -> None:
        """Sends an event that all workers have, from rank 0, which seldom waits for the answer."""
        if self.rank != 0:
            return
        silence = time.monotonic() - self._listened
        # The coordinator holds a commit back while it has one, and two held ones could swap.
        if isinstance(event, Commit) or silence > _LISTEN_EVERY_S:
            self._listened = time.monotonic()
            self._listen_or_leave()  # before this one is sent, so that the answers have long come
        self._unanswered.append(self.coordinator.post.remote(self.number, event))
        if silence > _LONG_STEP_S:  # beside which the wait is nothing, and the next chance is far
            self._listen_or_leave()

    def check_wanted(self) -> None:
        self._unanswered.append(self.coordinator.wish.remote(self.number))
        self._listen_or_leave()

    def await_room(self) -> None:
        """Returns once the driver has stored the last large commit."""
        self._listen()
        self._unanswered.append(self.coordinator.await_room.remote(self.number))
        self._listen_or_leave()

    def ask_for_variables(self) -> list[ray.ObjectRef]:
        self.post(VariablesWanted())
        with phase("waiting for the driver to send the model's variables"):
            if not (references := ray.get(self.coordinator.variables.remote(self.number))):
                raise Cancelled
        return references

    def release_variables(self) -> None:
        """Call it once every worker has them."""
        if self.rank == 0:
            self.coordinator.supply.remote(self.number, [])

    def _listen_or_leave(self) -> None:
        self._listen()
        if self.wish is Wish.CANCEL:
            raise Cancelled

    def _listen(self) -> None:
        """Waits for the answers to all that has been sent."""
        if answers := self._unanswered:
            self._unanswered = []
            with phase("waiting for the driver to take its report"):
                self.wish = max(ray.get(answers), key=lambda wish: wish.value)
