"""One command on a worker group, from its submission to the last worker's outcome."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator

import ray

from orcalike.distributed.communicator import PeerLost
from orcalike.distributed.messages import Command, Event, Outcome, VariablesWanted
from orcalike.driver.members import WorkerLost, seconds_between_checks
from orcalike.driver.state_files import CommitReceiver, put_variables
from orcalike.driver.worker_group import WorkerGroup
from orcalike.errors import UserCodeError
from orcalike.model.state import ModelState

_GRACE_S = 4  # for workers to leave a cancelled command, before they are replaced
_GRACE_AFTER_LOSS_S = 20  # longer, since a survivor may be in a long step, and is worth the wait
_WINDING_DOWN_POLL_S = 0.02


class RuntimeInDoubt(Exception):
    """User code has failed on a worker whose TensorFlow runtime was renewed, perhaps for that.

    A library may have kept a table or a traced function from before.
    """

    def __init__(self, error: UserCodeError) -> None:
        self.error = error


class Execution:
    """Whatever happens, it leaves the workers idle, and dissolves a formation that has broken.

    `state` is the command's, for workers that ask for its variables.
    """

    def __init__(self, group: WorkerGroup, command: Command, state: ModelState) -> None:
        self._group, self._members, self._command = group, group.members, command
        self._unsent: ModelState | None = state
        self._commits = CommitReceiver()
        self._outcomes: dict[int, Outcome] = {}
        self._loss: WorkerLost | None = None
        self._next_check, self._is_over = 0.0, False

    def events(self, wants_pause: Callable[[], bool]) -> Generator[Event, None, None]:
        """A caller that closes the generator early cancels the command."""
        group = self._group
        try:
            group.submit(self._command)
            while self._awaited() and not self._has_failed():
                yield from self._collect(group.events())
                if time.monotonic() > self._next_check:
                    self._check_alive()
                if wants_pause():
                    group.coordinator.pause.remote(group.number)
            yield from self._wind_down()
        finally:
            with contextlib.suppress(ray.exceptions.RayError):
                list(self._wind_down())
        self._raise_failure()

    def _awaited(self) -> list[int]:
        alive, seated = self._members.alive, enumerate(self._members.seated)
        return [rank for rank, one in seated if one.id in alive and rank not in self._outcomes]

    def _has_failed(self) -> bool:
        succeeded = all(outcome.succeeded for outcome in self._outcomes.values())
        return not succeeded or self._loss is not None or self._commits.has_lost_one

    def _is_broken(self) -> bool:
        return self._loss is not None or any(o.broke_collectives for o in self._outcomes.values())

    def _collect(self, events: Iterator[Event]) -> Iterator[Event]:
        group = self._group
        for event in events:
            if isinstance(event, Outcome):
                self._outcomes[event.rank] = event
            if isinstance(event, VariablesWanted) and self._unsent is not None:
                state, self._unsent = self._unsent, None
                group.coordinator.supply.remote(group.number, put_variables(state))
            elif (whole := self._commits.take(event)) is not None:
                yield whole
        if group.closed:
            self._loss = self._loss or WorkerLost("the workers' controller")

    def _check_alive(self) -> None:
        loss = self._members.check_alive()
        self._loss = self._loss or loss
        self._next_check = time.monotonic() + seconds_between_checks(len(self._members.alive))

    def _wind_down(self) -> Iterator[Event]:
        """Waits for the survivors to leave the command, and dismisses those that are stuck."""
        if self._is_over:
            return
        group, members, began = self._group, self._members, time.monotonic()
        try:
            while self._awaited() and not group.closed:
                grace = _GRACE_AFTER_LOSS_S if self._loss or self._has_lost_peer() else _GRACE_S
                if time.monotonic() - began > grace:
                    break
                group.coordinator.cancel.remote(group.number)
                self._check_alive()
                if self._is_broken():
                    members.dissolve()
                yield from self._collect(group.events(_WINDING_DOWN_POLL_S))
            if self._loss is not None:  # the dead may have had a last word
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
                raise RuntimeInDoubt(failure.error)
            if failure.error and not isinstance(failure.error, PeerLost):
                raise failure.error from None
        if self._loss is not None:
            raise self._loss
        if failures:
            raise WorkerLost(f"the connection between the workers ({failures[0].error})")
        if self._has_failed():
            raise WorkerLost("the state that a worker had committed")
