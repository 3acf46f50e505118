"""The driver's side of a warm group of Ray Train workers."""

import collections
import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.context import Context
from orcalike.cluster.failures import cluster_failure
from orcalike.distributed.communicator import PeerLost
from orcalike.distributed.coordinator import remove_placement_groups, start_coordinator
from orcalike.distributed.messages import Command, Event, Joined, Outcome, RunEnded, StartFailed
from orcalike.driver.members import Members, WorkerLost, seconds_between_checks
from orcalike.errors import ArgumentError, ClusterError, warn
from orcalike.reporting.progress import tell_user
from orcalike.utils.checks import counted
from orcalike.utils.phases import phase
from orcalike.utils.timeouts import CALL_TIMEOUT_S, START_TIMEOUT, timeout

_POLL_S = 0.5
_SILENT_WAIT_S = 45  # longer than a closed group takes to give its resources back
_GRACE_S = 4  # for workers to leave a cancelled command, before they are replaced


class WorkerGroup:
    """Starts in the background, and then runs any estimator's commands, one at a time."""

    def __init__(self, context: Context, plan: WorkerPlan, legacy_keras: bool) -> None:
        self.context, self.plan, self.closed = context, plan, False
        self._name, self._members = f"orcalike-{uuid.uuid4().hex}", Members(plan.count)
        self._lock, self._has_started = threading.Lock(), False
        self._holder: threading.Thread | None = None
        self._number, self._polled, self._next_check = 0, time.monotonic(), 0.0
        self._poll: ray.ObjectRef | None = None
        self._closing: list[ray.ObjectRef] = []
        self._unread: collections.deque[tuple[int | None, Event]] = collections.deque()
        directory = str(context.scratch.new_folder("workers"))
        self._coordinator = start_coordinator(self._name, plan, legacy_keras, directory)

    @property
    def is_idle(self) -> bool:
        return not self._lock.locked()

    def node_of(self, rank: int) -> str:
        return self._members[rank].node if rank in self._members else ""

    def refuse_nested_call(self) -> None:
        if self._holder is threading.current_thread():
            raise ArgumentError(
                "This call needs the workers, but it was made from `on_epoch`, while they are "
                "still training. Pass `validation_data` to `fit`, or use `est.get_model()`."
            )

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Waits for another thread's call, for as long as that call is listening to the workers."""
        with phase("waiting for another thread's call to free the workers"):
            began = time.monotonic()
            while not self._lock.acquire(timeout=_POLL_S):
                if time.monotonic() - max(self._polled, began) > timeout(START_TIMEOUT):
                    raise ClusterError(
                        "Another thread's call holds the workers, and has stood still for "
                        f"{timeout(START_TIMEOUT):.0f} s. Check that its `on_epoch` does not wait "
                        f"for this call, or set {START_TIMEOUT} to wait longer."
                    )
        try:
            self._holder = threading.current_thread()
            yield
        except ray.exceptions.RayError as error:
            self.close()
            remove_placement_groups(self._name)
            raise WorkerLost(f"the workers' coordinator ({type(error).__name__})") from None
        finally:
            self._holder = None
            self._lock.release()

    def await_workers(self, is_still_wanted: Callable[[], bool]) -> bool:
        """Returns True once all are up, or False once the group is closed or no longer wanted."""
        limit, started, explained = timeout(START_TIMEOUT), time.monotonic(), False
        self._members.pings.clear()
        while is_still_wanted() and not self.closed:
            if self._members.are_complete:
                try:
                    self._members.check_alive(wait=1.0)
                    return True
                except WorkerLost:
                    self._members.restart()  # lost while idle, which costs nothing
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
            list(self._events())
        return False

    def run(self, command: Command) -> Generator[Event, None, None]:
        """Yields the command's events. A caller that closes the generator early cancels it."""
        self._number += 1
        outcomes: dict[int, Outcome] = {}
        try:
            self._submit(command, self._members[0].attempt)
            while len(outcomes) < self.plan.count and all(o.succeeded for o in outcomes.values()):
                yield from self._collect(outcomes)
            yield from self._wind_down(outcomes)
        except WorkerLost:
            self._members.restart()
            _raise_failure(outcomes, or_lost_connection=False)
            raise
        finally:
            with contextlib.suppress(WorkerLost):
                list(self._wind_down(outcomes))
        _raise_failure(outcomes, or_lost_connection=True)

    def offer(self, command: Command) -> None:
        """Gives idle or starting workers a command whose outcome nobody waits for."""
        if self._lock.acquire(blocking=False):
            self._number += 1
            self._submit(command, None)
            self._lock.release()

    def close(self, *, wait: bool = False) -> None:
        if not self.closed and ray.is_initialized():
            self._closing = [self._coordinator.close.remote()]
        self.closed = True
        if wait:
            ray.wait(self._closing, timeout=CALL_TIMEOUT_S)

    def _submit(self, command: Command, attempt: str | None) -> None:
        self._coordinator.submit.remote(self._number, attempt, [ray.put(command)])

    def _collect(self, outcomes: dict[int, Outcome]) -> Iterator[Event]:
        for event in self._events():
            if isinstance(event, Outcome):
                outcomes[event.rank] = event
            yield event
        if self.closed:
            raise WorkerLost("the workers' controller")
        if not self._members.are_complete or time.monotonic() > self._next_check:
            self._members.check_alive()
            self._next_check = time.monotonic() + seconds_between_checks(len(self._members))

    def _wind_down(self, outcomes: dict[int, Outcome]) -> Iterator[Event]:
        """Leaves the group idle, or restarting if a worker is stuck in a collective."""
        try:
            deadline = time.monotonic() + _GRACE_S
            while self._members and len(outcomes) < self.plan.count and time.monotonic() < deadline:
                self._coordinator.cancel.remote(self._number)
                yield from self._collect(outcomes)
        finally:
            self._coordinator.cancel.remote(self._number, forget=True)
            is_broken = any(outcome.broke_collectives for outcome in outcomes.values())
            if is_broken or len(outcomes) < self.plan.count:
                self._members.restart()

    def _events(self) -> Iterator[Event]:
        """Waits a moment for the events of the current command, and acts on those of the group."""
        if not self._unread:
            # The request outlives a KeyboardInterrupt, so that no event is lost to one.
            self._poll = self._poll or self._coordinator.poll.remote(_POLL_S)
            self._unread += ray.get(self._poll, timeout=timeout(START_TIMEOUT) + CALL_TIMEOUT_S)
            self._poll, self._polled = None, time.monotonic()
        while self._unread:
            number, event = self._unread.popleft()
            if isinstance(event, Joined):
                self._admit(event)
            elif isinstance(event, RunEnded) and self._has_started:
                self.close()
            elif isinstance(event, StartFailed | RunEnded):
                raise self._start_failure(event.reason)
            elif number == self._number:
                yield event

    def _admit(self, member: Joined) -> None:
        self._members.admit(member)
        self._has_started = True
        if member.notice and member.rank == 0:
            warn(member.notice)
        if "GPU" in self.plan.resources and not member.has_gpu:
            warn(
                f"`use_gpu=True`, but TensorFlow finds no GPU on {member.node}, so every worker "
                "uses the CPU. Install orcalike's `gpu` extra and NVIDIA's driver there; "
                "`orcalike doctor` shows TensorFlow's reason."
            )

    def _start_failure(self, reason: str) -> ClusterError:
        self.close()
        workers = counted(self.plan.count, "worker")
        return cluster_failure(f"Could not start {workers}: {reason}")


def _raise_failure(outcomes: dict[int, Outcome], *, or_lost_connection: bool) -> None:
    """A worker's own error comes before the errors that it has caused on the others."""
    failures = [outcome for _, outcome in sorted(outcomes.items()) if outcome.error]
    for failure in failures:
        if failure.out_of_memory:
            raise WorkerLost(f"the step of worker {failure.rank}", out_of_memory=True) from None
        if failure.error and not isinstance(failure.error, PeerLost):
            raise failure.error from None
    if failures and or_lost_connection:
        raise WorkerLost(f"the connection between the workers ({failures[0].error})")


def _resources_awaited() -> bool:
    """Tells a full cluster from workers that are only slow to start."""
    return any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())
