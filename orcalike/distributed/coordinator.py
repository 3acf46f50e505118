"""The actor, on the driver's node, through which the driver and one worker group talk.

It also owns the Ray Train run, so that ending it ends the run's every process.
"""

import asyncio
import contextlib
import threading
import traceback
from dataclasses import dataclass, field
from typing import Any

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.distributed.messages import Commit, StartFailed

_LONG_POLL_S = 30


@dataclass
class _Round:
    values: dict[int, Any] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class OrcalikeCoordinator:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._command: tuple[int, str, list[Any]] = (0, "", [])
        self._rehearsal: tuple[int, list[Any]] = (0, [])
        self._cancelled = True
        self._submitted = asyncio.Event()
        self._rounds: dict[int, _Round] = {}
        self._events: list[tuple[int | None, Any]] = []
        self._has_events = asyncio.Event()
        self._taken = asyncio.Event()
        self._controller: Any = None
        self._has_controller = asyncio.Event()

    async def launch(self, plan: WorkerPlan, folder: str) -> None:
        loop = asyncio.get_running_loop()
        me = ray.get_runtime_context().current_actor

        def run() -> None:
            try:
                from orcalike.distributed.launcher import run_workers  # seconds to import

                run_workers(me, plan, folder)
            except BaseException:
                failure = StartFailed(traceback.format_exc())
                asyncio.run_coroutine_threadsafe(self.post(None, failure), loop)

        threading.Thread(target=run, daemon=True).start()

    async def adopt(self, controller: Any) -> None:
        self._controller = controller
        self._has_controller.set()

    async def close(self) -> None:
        """Aborts the run, which frees its CPUs as killing it would not, and then exits."""
        await _wait(self._has_controller, _LONG_POLL_S)
        if self._controller is not None:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(self._controller.abort.remote(), 4 * _LONG_POLL_S)
        ray.kill(ray.get_runtime_context().current_actor)

    async def submit(self, number: int, attempt: str, command: list[Any]) -> None:
        await self.cancel()
        self._command, self._cancelled = (number, attempt, command), False
        self._wake_workers()

    async def suggest(self, warm_up_trace: list[Any]) -> None:
        """Tracing numbers the collectives, so all workers must rehearse the same, or none.

        A rehearsal therefore stands until every worker has been through the next command.
        """
        if not self._rehearsal[1] and not self._command[2]:
            self._rehearsal = (self._rehearsal[0] + 1, warm_up_trace)
            self._wake_workers()

    async def cancel(self) -> None:
        """Ends the current command: every exchange of it, open or later, gives `None`."""
        self._cancelled = True
        for round_ in self._rounds.values():
            round_.complete.set()
        self._rounds.clear()

    async def forget(self) -> None:
        """Drops the command, and with it the last references to its data."""
        await self.cancel()
        self._command = (self._command[0], "", [])
        self._rehearsal = (self._rehearsal[0], [])

    async def next_work(
        self, attempt: str, commands_seen: int, rehearsals_seen: int
    ) -> tuple[str, int, list[Any]] | None:
        def due() -> tuple[str, int, list[Any]] | None:
            if self._rehearsal[0] > rehearsals_seen and self._rehearsal[1]:
                return "rehearsal", *self._rehearsal
            number, addressed_to, command = self._command
            is_new = number > commands_seen and addressed_to == attempt
            return ("command", number, command) if is_new else None

        if due() is None:
            await _wait(self._submitted, _LONG_POLL_S)
        return due()

    async def exchange(self, number: int, turn: int, rank: int, value: Any) -> list[Any] | None:
        """Waits for every worker's value. The driver calls it off if a worker fails or is lost."""
        if not self.is_running(number):
            return None
        round_ = self._rounds.setdefault(turn, _Round())
        round_.values[rank] = value
        if len(round_.values) == self._workers:
            del self._rounds[turn]
            round_.complete.set()
        await round_.complete.wait()
        if len(round_.values) < self._workers:
            return None
        return [round_.values[rank] for rank in range(self._workers)]

    async def post(self, number: int | None, event: Any) -> bool:
        """Returns whether the command is still wanted.

        A commit waits until the driver has taken the one before, so that they do not pile up.
        """
        while isinstance(event, Commit) and self._holds_commit() and self.is_running(number):
            self._taken.clear()
            await _wait(self._taken, _LONG_POLL_S)
        self._events.append((number, event))
        self._has_events.set()
        return self.is_running(number)

    async def poll(self, timeout: float) -> list[tuple[int | None, Any]]:
        await _wait(self._has_events, timeout)
        self._has_events.clear()
        self._taken.set()
        events, self._events = self._events, []
        return events

    def is_running(self, number: int | None) -> bool:
        return number == self._command[0] and not self._cancelled

    def _holds_commit(self) -> bool:
        return any(isinstance(event, Commit) for _, event in self._events)

    def _wake_workers(self) -> None:
        self._submitted.set()
        self._submitted = asyncio.Event()


async def _wait(event: asyncio.Event, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)
