"""The actor through which the driver commands one worker group, and hears from it.

Workers exchange no values here; they use their communicator. The actor lives on the driver's
node. It also owns the Ray Train run, so ending it ends every process of the run.
"""

import asyncio
import contextlib
import threading
import traceback

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.versions import check_ray_libraries
from orcalike.distributed.messages import Commit, Event, RunEnded
from orcalike.errors import OrcalikeError
from orcalike.utils.timeouts import CALL_TIMEOUT_S

_LONG_POLL_S = 30
_WORKER_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    # The controller cannot be aborted while it waits for resources; after this it tries again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
}


class OrcalikeCoordinator:
    """Holds the current command, and the events that the driver has not yet taken.

    A command is an object reference inside a list, so that Ray does not fetch it for this actor.
    """

    def __init__(self) -> None:
        self._number = 0
        self._attempt: str | None = None
        self._command: list[ray.ObjectRef] = []
        self._cancelled = False
        self._submitted = asyncio.Event()
        self._events: list[tuple[int | None, Event]] = []
        self._has_events = asyncio.Event()
        self._taken = asyncio.Event()
        self._controller: ray.actor.ActorHandle | None = None
        self._has_controller = asyncio.Event()

    async def launch(self, name: str, plan: WorkerPlan, directory: str) -> None:
        loop, me = asyncio.get_running_loop(), ray.get_runtime_context().current_actor

        def run() -> None:
            try:
                check_ray_libraries()
                from orcalike.distributed.launcher import run_workers  # takes seconds to import

                run_workers(name, me, plan, directory)
            except BaseException as error:
                is_ours = isinstance(error, OrcalikeError)
                ended = RunEnded(str(error) if is_ours else traceback.format_exc())
                asyncio.run_coroutine_threadsafe(self.post(None, ended), loop)
                remove_placement_groups(name)

        threading.Thread(target=run, daemon=True).start()

    async def adopt(self, controller: "ray.actor.ActorHandle") -> None:
        self._controller = controller
        self._has_controller.set()

    async def close(self) -> None:
        """Aborts the run, which frees its resources, and then exits."""
        await _wait(self._has_controller, _LONG_POLL_S)
        if self._controller is not None:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(self._controller.abort.remote(), CALL_TIMEOUT_S)
        ray.kill(ray.get_runtime_context().current_actor)

    async def submit(self, number: int, attempt: str | None, command: list[ray.ObjectRef]) -> None:
        """Offers a command to the workers of this attempt, or to any workers for `None`."""
        if number > self._number:
            self._number, self._attempt, self._command = number, attempt, command
            self._cancelled = False
            self._submitted.set()
            self._submitted = asyncio.Event()

    async def cancel(self, number: int, *, forget: bool = False) -> None:
        """With `forget`, it also drops the command, which holds the last references to its data."""
        if number == self._number:
            self._cancelled = True
            self._command = [] if forget else self._command

    async def next_command(self, attempt: str, seen: int) -> tuple[int, list[ray.ObjectRef]]:
        """Waits a while for a command after number `seen`. The list is empty if none has come."""
        if not self._has_command(attempt, seen):
            await _wait(self._submitted, _LONG_POLL_S)
        return (self._number, self._command) if self._has_command(attempt, seen) else (seen, [])

    async def post(self, number: int | None, event: Event) -> bool:
        """Keeps an event for the driver, and returns whether its command is still wanted.

        A commit waits until the driver has taken the one before, so that commits do not pile up.
        """
        while isinstance(event, Commit) and self._holds_commit() and self.is_wanted(number):
            self._taken.clear()
            await _wait(self._taken, _LONG_POLL_S)
        self._events.append((number, event))
        self._has_events.set()
        return self.is_wanted(number)

    async def poll(self, timeout: float) -> list[tuple[int | None, Event]]:
        await _wait(self._has_events, timeout)
        self._has_events.clear()
        self._taken.set()
        events, self._events = self._events, []
        return events

    def is_wanted(self, number: int | None) -> bool:
        return number == self._number and not self._cancelled

    def _has_command(self, attempt: str, seen: int) -> bool:
        return bool(self._command) and self._number > seen and self._attempt in (attempt, None)

    def _holds_commit(self) -> bool:
        return any(isinstance(event, Commit) for _, event in self._events)


def start_coordinator(
    name: str, plan: WorkerPlan, legacy_keras: bool, directory: str
) -> "ray.actor.ActorHandle":
    """Returns at once. The coordinator then starts the workers."""
    here = ray.get_runtime_context().get_node_id()
    variables = {**_WORKER_ENVIRONMENT, "TF_USE_LEGACY_KERAS": str(int(legacy_keras))}
    coordinator = ray.remote(
        num_cpus=0,
        max_concurrency=2 * plan.count + 16,
        scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
        runtime_env={"env_vars": variables},
    )(OrcalikeCoordinator).remote()
    coordinator.launch.remote(name, plan, directory)
    return coordinator


def remove_placement_groups(run_name: str) -> None:
    """Frees what a killed controller had reserved. Ray does so only if it has a dashboard."""
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(run_name) and group["state"] != "REMOVED":
            with contextlib.suppress(ValueError):  # it has gone meanwhile
                ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


async def _wait(event: asyncio.Event, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)
