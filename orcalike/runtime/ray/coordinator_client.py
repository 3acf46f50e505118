"""A worker's connection to the driver, through the coordinator."""

import time
from typing import Any

import ray

from orcalike.cluster.ray import tasks
from orcalike.collectives.communicator import Cancelled
from orcalike.protocol.events import DriverLink, Event, Wish
from orcalike.runtime.ray.members import seconds_between_checks
from orcalike.runtime.ray.messages import ArraysWanted, Message
from orcalike.state.transport import Commit, Supplied
from orcalike.utils.phases import phase

_LISTEN_EVERY_S = 0.3
_LONG_STEP_S = 1.0


class CoordinatorClient(DriverLink):
    """Sends the events of command `number`, and learns what the driver wants of that command."""

    wish = Wish.GO_ON
    put = staticmethod(tasks.put)

    def __init__(
        self, coordinator: Any, number: int, rank: int, workers: int, is_beside_driver: bool
    ) -> None:
        self.coordinator = coordinator
        self.number = number
        self.rank = rank
        self.is_beside_driver = is_beside_driver
        self._unanswered: list[ray.ObjectRef] = []
        self._listened = time.monotonic()
        self._asks_every = seconds_between_checks(workers)
        self._next_question = self._listened + self._asks_every

    def post(self, event: Message) -> None:
        self._listen()
        self._unanswered.append(self.coordinator.post.remote(self.number, event))
        self._listen()

    def report(self, event: Event) -> None:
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
        if time.monotonic() > self._next_question:
            self._unanswered.append(self.coordinator.wish.remote(self.number))
            self._listen_or_leave()
            self._next_question = time.monotonic() + self._asks_every

    def await_room(self) -> None:
        self._listen()
        self._unanswered.append(self.coordinator.await_room.remote(self.number))
        self._listen_or_leave()

    def ask_for_arrays(self) -> list[Supplied]:
        self.post(ArraysWanted())
        with phase("waiting for the driver to send the model's variables"):
            references = ray.get(self.coordinator.arrays.remote(self.number))
            if not references:
                raise Cancelled
        return references

    def release_arrays(self) -> None:
        if self.rank == 0:
            self.coordinator.supply.remote(self.number, [])

    def _listen_or_leave(self) -> None:
        self._listen()
        if self.wish is Wish.CANCEL:
            raise Cancelled

    def _listen(self) -> None:
        """Waits for the answers to all that has been sent."""
        answers = self._unanswered
        if answers:
            self._unanswered = []
            with phase("waiting for the driver to take its report"):
                self.wish = max(ray.get(answers), key=lambda wish: wish.value)
