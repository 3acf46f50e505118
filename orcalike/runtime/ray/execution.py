"""One command on a worker group, from its submission to the last worker's outcome."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import ray

from orcalike.cluster.ray.tasks import put
from orcalike.collectives.communicator import PeerLost
from orcalike.errors import UserCodeError
from orcalike.protocol.commands import Command
from orcalike.protocol.events import Event, Progress
from orcalike.runtime.base import WorkerLost, WorkersInDoubt
from orcalike.runtime.ray.group import WorkerGroup
from orcalike.runtime.ray.members import seconds_between_checks
from orcalike.runtime.ray.messages import ArraysWanted, Message, Outcome
from orcalike.state.model_state import ModelState
from orcalike.state.transport import CommitReceiver, stored_arrays

_GRACE_S = 4  # for workers to leave a cancelled command, before they are replaced
_GRACE_AFTER_DEATH_S = 20  # longer, since a survivor may be in a long step, and is worth the wait
_WINDING_DOWN_POLL_S = 0.02


class Execution:
    """Whatever happens, it leaves the workers idle, and dissolves a formation that has broken."""

    def __init__(self, group: WorkerGroup, command: Command, state: ModelState) -> None:
        self._group = group
        self._members = group.members
        self._command = command
        self._unsent: ModelState | None = state
        self._commits = CommitReceiver()
        self._outcomes: dict[int, Outcome] = {}
        self._death: WorkerLost | None = None
        self._next_check = 0.0
        self._has_progress = False  # since the last check
        self._is_over = False

    def run(self, on_event: Callable[[Event], None], wants_pause: Callable[[], bool]) -> list[Any]:
        """An error in `on_event` cancels the command."""
        group = self._group
        try:
            group.submit(self._command)
            while self._awaited() and not self._has_failed():
                for event in self._collect(group.events()):
                    on_event(event)
                if time.monotonic() > self._next_check:
                    self._check_alive(trusts_progress=True)
                if wants_pause():
                    group.coordinator.pause.remote(group.number)
            with contextlib.closing(self._wind_down()) as last_events:
                for event in last_events:
                    on_event(event)
        finally:
            with contextlib.suppress(ray.exceptions.RayError):
                list(self._wind_down())
        self._raise_failure()
        return [self._outcomes[rank].result for rank in range(group.size)]

    def _awaited(self) -> list[int]:
        alive = self._members.alive
        seated = enumerate(self._members.seated)
        return [rank for rank, one in seated if one.id in alive and rank not in self._outcomes]

    def _has_failed(self) -> bool:
        succeeded = all(outcome.succeeded for outcome in self._outcomes.values())
        return not succeeded or self._death is not None or self._commits.has_lost_one

    def _is_broken(self) -> bool:
        return self._death is not None or any(o.broke_collectives for o in self._outcomes.values())

    def _collect(self, messages: Iterator[Message]) -> Iterator[Event]:
        group = self._group
        for message in messages:
            self._has_progress |= isinstance(message, Progress)
            if isinstance(message, Outcome):
                self._outcomes[message.rank] = message
            elif isinstance(message, ArraysWanted):
                if self._unsent is not None:
                    supplied = stored_arrays(self._unsent, put, group.size)
                    group.coordinator.supply.remote(group.number, supplied)
                self._unsent = None
            elif (whole := self._commits.take(message)) is not None:
                yield whole
        if group.closed:
            self._death = self._death or WorkerLost("the workers' controller")

    def _check_alive(self, *, trusts_progress: bool = False) -> None:
        """The workers move in lockstep, so the progress of one shows that all are alive."""
        is_silent = not (trusts_progress and self._has_progress)
        self._has_progress = False
        death = self._members.check_alive(seated=is_silent)
        self._death = self._death or death
        self._next_check = time.monotonic() + seconds_between_checks(len(self._members.alive))

    def _wind_down(self) -> Generator[Event, None, None]:
        """Waits for the survivors to leave the command, and dismisses those that are stuck."""
        if self._is_over:
            return
        group = self._group
        members = self._members
        began = time.monotonic()
        try:
            while self._awaited() and not group.closed:
                grace = _GRACE_AFTER_DEATH_S if self._death or self._has_lost_peer() else _GRACE_S
                if time.monotonic() - began > grace:
                    break
                group.coordinator.cancel.remote(group.number)
                self._check_alive()
                if self._is_broken():
                    members.dissolve()
                yield from self._collect(group.events(_WINDING_DOWN_POLL_S))
            if self._death is not None:  # the dead may have had a last word
                yield from self._collect(group.events(_WINDING_DOWN_POLL_S))
        finally:
            self._is_over = True
            group.coordinator.cancel.remote(group.number, forget=True)
            members.dismiss([members.seated[rank] for rank in self._awaited()])
            if self._is_broken() or len(self._outcomes) < group.size:
                members.dissolve()

    def _has_lost_peer(self) -> bool:
        return any(isinstance(outcome.error, PeerLost) for outcome in self._outcomes.values())

    def _raise_failure(self) -> None:
        """A worker's own error comes before the errors that it has caused on the others."""
        failures = [outcome for _, outcome in sorted(self._outcomes.items()) if outcome.error]
        for failure in failures:
            if failure.out_of_memory:
                raise WorkerLost(f"the step of worker {failure.rank}", out_of_memory=True) from None
            if failure.has_renewed_runtime and isinstance(failure.error, UserCodeError):
                self._group.close()  # a library may have kept a table or a graph from before
                raise WorkersInDoubt(failure.error)
            if failure.error and not isinstance(failure.error, PeerLost):
                raise failure.error from None
        if self._death is not None:
            raise self._death
        if failures:
            raise WorkerLost(f"the connection between the workers ({failures[0].error})")
        if self._has_failed():
            raise WorkerLost("the state that a worker had committed")
