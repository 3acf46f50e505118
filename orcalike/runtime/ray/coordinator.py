"""The actor through which the driver commands one worker group, and hears from it.

Workers exchange no values here; they use their communicator. A large state passes by as references.
The actor lives on the driver's node. It also owns the Ray Train runs, so ending it ends every
process of the group.
"""

import asyncio
import collections
import contextlib
import threading
import traceback
from collections.abc import Callable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.ray.nodes import this_node_id
from orcalike.errors import OrcalikeError
from orcalike.protocol.events import TookSnapshot, Wish
from orcalike.runtime.ray.members import seconds_between_checks
from orcalike.runtime.ray.messages import Message, RunEnded
from orcalike.state.transport import Commit, CommitPart, Supplied
from orcalike.utils.references import Ref

_ABORT_S = 3  # a controller does not answer while it waits for a place for a worker
_LONG_POLL_S = 30
_MOST_CALLS = 100_000  # each worker waits in one, and a group may grow
_WORKER_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    # After so long a wait for resources, the controller asks for them anew.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
}


class OrcalikeCoordinator:
    """Holds the current command, and the events that the driver has not yet taken.

    A command is a reference in a list, which is empty once the command has been dropped.
    """

    def __init__(self) -> None:
        self._number = 0
        self._wish = Wish.CANCEL
        self._workers: set[str] = set()
        self._command: list[Ref] = []
        self._arrays: list[Supplied] = []
        self._events: list[tuple[int | None, Message]] = []
        self._driver_has_part = False
        self._controllers: dict[str, ray.actor.ActorHandle | None] = {}  # by the name of the run
        # One for each thing that is waited for, so that an event wakes no idle worker.
        self._changes = collections.defaultdict[str, asyncio.Event](asyncio.Event)

    async def launch(self, name: str, plan: WorkerPlan, nodes: list[str], directory: str) -> None:
        """Starts a run of the plan's workers and spares, each on its node, or anywhere."""
        loop = asyncio.get_running_loop()
        me = ray.get_runtime_context().current_actor
        self._controllers[name] = None

        def run() -> None:
            try:
                from orcalike.runtime.ray.launcher import run_workers  # takes seconds to import

                run_workers(name, me, plan, nodes, directory)
            except BaseException as error:
                if name in self._controllers:
                    is_ours = isinstance(error, OrcalikeError)
                    reason = str(error) if is_ours else traceback.format_exc()
                    ended = RunEnded(reason, isinstance(error, ray.exceptions.RayActorError))
                    asyncio.run_coroutine_threadsafe(self.post(None, ended), loop)
                    remove_placement_groups(name)

        threading.Thread(target=run, daemon=True).start()

    async def adopt(self, name: str, controller: "ray.actor.ActorHandle") -> None:
        self._controllers[name] = controller
        self._announce("controllers")

    async def end_run(self, name: str) -> None:
        """Ends its workers, and frees its resources."""
        await self._until("controllers", lambda: self._controllers.get(name, True) is not None)
        controller = self._controllers.pop(name, None)
        if controller is not None:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(controller.abort.remote(), _ABORT_S)
            ray.kill(controller)
        remove_placement_groups(name)

    async def close(self) -> None:
        await asyncio.gather(*map(self.end_run, list(self._controllers)))
        ray.kill(ray.get_runtime_context().current_actor)

    async def submit(self, number: int, workers: set[str], command: list[Ref]) -> None:
        if number > self._number:
            self._number = number
            self._workers = workers
            self._command = command
            self._wish = Wish.GO_ON
            self._arrays = []
            self._announce("command")

    async def pause(self, number: int) -> None:
        if self.wish(number) is Wish.GO_ON:
            self._wish = Wish.PAUSE

    async def cancel(self, number: int, *, forget: bool = False) -> None:
        """With `forget`, it also drops the command, which holds the last references to its data."""
        if number == self._number:
            self._wish = Wish.CANCEL
            self._arrays = []
            self._command = [] if forget else self._command
            self._announce("driver")

    async def next_command(self, worker: str, seen: int) -> tuple[int, list[Ref]]:
        """Waits a while for a command after number `seen`. The list is empty if none has come."""

        def has_come() -> bool:
            return bool(self._command) and self._number > seen and worker in self._workers

        is_there = await self._until("command", has_come)
        return (self._number, self._command) if is_there else (seen, [])

    async def supply(self, number: int, arrays: list[Supplied]) -> None:
        """Offers the command's arrays to the workers. An empty list takes them back."""
        if self.wish(number) is not Wish.CANCEL:
            self._arrays = arrays
            self._announce("driver")

    async def arrays(self, number: int) -> list[Supplied]:
        """Waits for `supply`. The list is empty if the command is cancelled first."""
        await self._hold(number, lambda: not self._arrays)
        return self._arrays if number == self._number else []

    async def post(self, number: int | None, event: Message) -> Wish:
        """Keeps an event for the driver.

        A commit waits until the driver has taken the one before, and a snapshot replaces the one
        before, so that neither piles up.
        """
        if isinstance(event, Commit):
            await self._hold(number, lambda: self._holds(Commit))
        if isinstance(event, TookSnapshot):
            self._events = [one for one in self._events if not isinstance(one[1], TookSnapshot)]
        self._events.append((number, event))
        self._announce("events")
        return self.wish(number)

    async def await_room(self, number: int) -> Wish:
        """Returns once the driver has stored all parts of the last large commit."""
        await self._hold(number, lambda: self._driver_has_part or self._holds(CommitPart))
        return self.wish(number)

    async def poll(self, timeout: float) -> list[tuple[int | None, Message]]:
        """The driver asks again when it has dealt with all that it got."""
        self._driver_has_part = False
        self._announce("driver")
        await self._until("events", lambda: bool(self._events), timeout)
        self._driver_has_part = self._holds(CommitPart)
        events = self._events
        self._events = []
        self._announce("driver")
        return events

    def wish(self, number: int | None) -> Wish:
        return self._wish if number == self._number else Wish.CANCEL

    def _holds(self, kind: type) -> bool:
        return any(isinstance(event, kind) for _, event in self._events)

    async def _hold(self, number: int | None, must_wait: Callable[[], bool]) -> None:
        while not await self._until(
            "driver", lambda: not must_wait() or self.wish(number) is Wish.CANCEL
        ):
            pass

    async def _until(
        self, subject: str, is_met: Callable[[], bool], timeout: float = _LONG_POLL_S
    ) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not is_met():
                    await self._changes[subject].wait()
        return is_met()

    def _announce(self, subject: str) -> None:
        change = self._changes.pop(subject, None)
        if change is not None:
            change.set()


def start_coordinator(legacy_keras: bool, workers: int) -> "ray.actor.ActorHandle":
    variables = {
        **_WORKER_ENVIRONMENT,
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": str(max(seconds_between_checks(workers), 1)),
        "TF_USE_LEGACY_KERAS": str(int(legacy_keras)),
    }
    return ray.remote(
        num_cpus=0,
        max_concurrency=_MOST_CALLS,
        enable_task_events=False,  # or each report would also be sent to Ray's head
        scheduling_strategy=NodeAffinitySchedulingStrategy(this_node_id(), soft=False),
        runtime_env={"env_vars": variables},
    )(OrcalikeCoordinator).remote()


def remove_placement_groups(run_name: str) -> None:
    """Frees what a killed controller had reserved. Ray does so only if it has a dashboard."""
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(run_name) and group["state"] != "REMOVED":
            with contextlib.suppress(ValueError):  # it has gone meanwhile
                ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))
