"""The driver's side of a warm group of Ray Train workers."""

import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.context import Context
from orcalike.distributed.coordinator import OrcalikeCoordinator
from orcalike.distributed.messages import Command, Joined, Outcome, StartFailed, WarmUpTrace
from orcalike.errors import ClusterError, OrcalikeWarning
from orcalike.reporting.progress import tell_user
from orcalike.utils.checks import counted
from orcalike.utils.timeouts import FREEZE_TIMEOUT, START_TIMEOUT, timeout

_POLL_S = 0.5
_CALL_TIMEOUT_S = 120
_SILENT_WAIT_S = 45  # longer than a closed group takes to give its resources back
_MEMORY_MONITOR = "running low on memory"  # what Ray says of a process that it killed for that
_GRACE_S = 4  # for workers to leave a command that was called off, before they are replaced

_WORKER_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    # The controller cannot be aborted while it waits for resources; after this it tries again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
}


class WorkerLost(Exception):
    """A worker died, froze or ran out of memory. The group will be usable again."""

    def __init__(self, who: str, *, out_of_memory: bool = False) -> None:
        super().__init__(f"{who}, which ran out of memory" if out_of_memory else who)
        self.out_of_memory = out_of_memory


def _resources_awaited() -> bool:
    """Tells a full cluster from workers that are only slow to start."""
    return any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())


class WorkerGroup:
    """Starts in the background, then serves any estimator's commands, one at a time."""

    def __init__(self, context: Context, plan: WorkerPlan, legacy_keras: bool) -> None:
        self.plan = plan
        self.closed = False
        self.lock = threading.Lock()
        self._context = context
        self._members: dict[int, Joined] = {}
        self._pings: dict[int, tuple[ray.ObjectRef, float]] = {}
        self._poll: ray.ObjectRef | None = None
        self._number = 0
        self._closing: list[ray.ObjectRef] = []
        here = ray.get_runtime_context().get_node_id()
        variables = {**_WORKER_ENVIRONMENT, "TF_USE_LEGACY_KERAS": str(int(legacy_keras))}
        self._coordinator = ray.remote(
            num_cpus=0,
            max_concurrency=2 * plan.count + 16,
            scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
            runtime_env={"env_vars": variables},
        )(OrcalikeCoordinator).remote(plan.count)
        self._coordinator.launch.remote(plan, str(context.scratch.new_folder("workers")))

    def run(
        self, command: Command, listen: Callable[[Any], None], before_start: Callable[[], None]
    ) -> list[Any]:
        """Returns each worker's result. `listen` gets what rank 0 reports meanwhile.

        `before_start` is called again and again until the workers are up. Either may raise.
        """
        with self.lock:
            try:
                self._await_members(before_start)
                return self._run(command, listen)
            except ray.exceptions.RayError as error:
                self.close()
                raise WorkerLost(f"the workers' coordinator ({type(error).__name__})") from None

    def trace_ahead(self, warm_up_trace: WarmUpTrace) -> None:
        """Returns at once."""
        self._coordinator.suggest.remote([ray.put(warm_up_trace)])

    def close(self) -> None:
        """Returns at once; the workers end in the background."""
        if not self.closed:
            self.closed = True
            if ray.is_initialized():
                self._closing = [self._coordinator.close.remote()]

    def await_closed(self) -> None:
        """Its resources stay taken if the process that started it ends before this."""
        ray.wait(self._closing, timeout=_CALL_TIMEOUT_S)

    def _run(self, command: Command, listen: Callable[[Any], None]) -> list[Any]:
        self._number += 1
        outcomes: dict[int, Outcome] = {}

        def collect() -> None:
            for event in self._events():
                if isinstance(event, Outcome):
                    outcomes[event.rank] = event
                else:
                    listen(event)
            self._check_alive()

        try:
            self._call("submit", self._number, self._members[0].attempt, [ray.put(command)])
            while len(outcomes) < self.plan.count and all(o.succeeded for o in outcomes.values()):
                collect()
        except WorkerLost:
            self._restart()
            raise
        finally:
            self._wind_down(outcomes, collect)

        failures = [outcome for _, outcome in sorted(outcomes.items()) if outcome.error]
        for failure in failures:
            if failure.out_of_memory:
                raise WorkerLost(f"the step of worker {failure.rank}", out_of_memory=True)
            if failure.error is not None and not failure.caused_by_peer:
                raise failure.error
        if failures:
            raise WorkerLost(f"the connection between the workers ({failures[0].error})")
        return [outcomes[rank].result for rank in range(self.plan.count)]

    def _wind_down(self, outcomes: dict[int, Outcome], collect: Callable[[], None]) -> None:
        """Leaves the group idle, or restarting where a worker is stuck in a collective."""
        try:
            if self._members and len(outcomes) < self.plan.count:
                self._call("cancel")
                deadline = time.monotonic() + _GRACE_S
                while len(outcomes) < self.plan.count and time.monotonic() < deadline:
                    collect()
        except WorkerLost:
            if not any(o.error and not o.caused_by_peer for o in outcomes.values()):
                raise
        finally:
            self._coordinator.forget.remote()
            broken = any(outcome.broke_collectives for outcome in outcomes.values())
            if broken or len(outcomes) < self.plan.count:
                self._restart()

    def _restart(self) -> None:
        """Ray Train notices that its workers are gone, and starts new ones."""
        for member in self._members.values():
            ray.kill(member.actor)
        self._members, self._pings = {}, {}

    def _await_members(self, before_start: Callable[[], None]) -> None:
        limit, started, explained = timeout(START_TIMEOUT), time.monotonic(), False
        self._pings.clear()
        while True:
            before_start()
            if len(self._members) == self.plan.count:
                try:
                    self._check_alive(wait=1.0)
                    return
                except WorkerLost:
                    self._restart()  # lost while idle, which costs nothing
            waited = time.monotonic() - started
            if not explained and waited > min(_SILENT_WAIT_S, limit / 2) and _resources_awaited():
                explained = True
                tell_user(
                    f"Waiting up to {limit:.0f} s for other work to free resources for "
                    f"{counted(self.plan.count, 'worker')}; `ray status` shows what is in use"
                )
            if waited > limit:
                raise self._start_failure(
                    f"only {len(self._members)} came up in {limit:.0f} s. Each "
                    f"needs {self.plan.resources}, and the cluster has "
                    f"{ray.available_resources()} free. Free some resources, or set "
                    f"{START_TIMEOUT} to wait longer."
                )
            self._events()

    def _start_failure(self, reason: str) -> ClusterError:
        self.close()
        return self._context.failure(
            f"Could not start {counted(self.plan.count, 'worker')}: {reason}"
        )

    def _events(self) -> list[Any]:
        """Waits a moment for the events of the current command, and notes those of the group."""
        # The request outlives a KeyboardInterrupt, so that no event is lost to one.
        self._poll = self._poll or self._coordinator.poll.remote(_POLL_S)
        received = ray.get(self._poll, timeout=timeout(START_TIMEOUT) + _CALL_TIMEOUT_S)
        self._poll = None
        for _, event in received:
            if isinstance(event, StartFailed):
                raise self._start_failure(event.reason)
            if isinstance(event, Joined):
                self._admit(event)
        return [event for number, event in received if number == self._number]

    def _admit(self, member: Joined) -> None:
        if any(other.attempt != member.attempt for other in self._members.values()):
            self._members, self._pings = {}, {}
        self._members[member.rank] = member
        if "GPU" in self.plan.resources and not member.has_gpu:
            warnings.warn(
                f"`use_gpu=True`, but TensorFlow finds no GPU on {member.node} and uses the CPU. "
                "Install `tensorflow[and-cuda]` and NVIDIA's driver there.",
                OrcalikeWarning,
                stacklevel=1,
            )

    def _check_alive(self, wait: float = 0.05) -> None:
        """A worker answers pings on a thread of its own, so a slow one is not taken for lost."""
        if len(self._members) < self.plan.count:
            raise WorkerLost("a worker")
        now = time.monotonic()
        for rank, member in self._members.items():
            if rank not in self._pings:
                self._pings[rank] = (member.actor.__ray_ready__.remote(), now)
        pings = [ping for ping, _ in self._pings.values()]
        answered, _ = ray.wait(pings, num_returns=len(pings), timeout=wait)
        lost = []
        for rank, (ping, sent) in list(self._pings.items()):
            who = f"worker {rank} on {self._members[rank].node}"
            if ping in answered:
                del self._pings[rank]
                try:
                    ray.get(ping)
                except ray.exceptions.RayError as error:
                    if _MEMORY_MONITOR in str(error):
                        raise WorkerLost(who, out_of_memory=True) from None
                    lost.append(("ray.kill" in str(error), who))
            elif now - sent > timeout(FREEZE_TIMEOUT):
                lost.append((False, f"{who}, silent for {now - sent:.0f} s (see {FREEZE_TIMEOUT})"))
        if lost:
            causes = [who for killed_by_ray_train, who in lost if not killed_by_ray_train]
            raise WorkerLost(" and ".join(causes[:3]) or "a worker")

    def _call(self, method: str, *arguments: Any) -> Any:
        reply = getattr(self._coordinator, method).remote(*arguments)
        return ray.get(reply, timeout=_CALL_TIMEOUT_S)
