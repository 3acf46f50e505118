"""The driver's side of a warm group of Ray Train workers: how it starts, forms and grows."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.context import Context
from orcalike.cluster.failures import cluster_failure
from orcalike.cluster.ray.nodes import live_node_ids
from orcalike.cluster.ray.tasks import put
from orcalike.errors import warn
from orcalike.protocol.commands import Command
from orcalike.reporting.progress import tell_user
from orcalike.runtime.base import WorkerLost
from orcalike.runtime.ray.coordinator import remove_placement_groups, start_coordinator
from orcalike.runtime.ray.members import Members, choose
from orcalike.runtime.ray.messages import Joined, Message, RunEnded, StartFailed
from orcalike.runtime.ray.train_runs import TrainRuns
from orcalike.runtime.turns import Turns
from orcalike.utils.checks import counted
from orcalike.utils.phases import logger, phase
from orcalike.utils.timeouts import CALL_TIMEOUT_S, START_TIMEOUT, timeout

_POLL_S = 0.5
_SILENT_WAIT_S = 45  # longer than a closed group takes to give its resources back


@dataclass(frozen=True)
class Need:
    """What a call needs of a group: the plan's workers if it can have them, and at least `least`.

    `room` says how many of the group's workers each node that is up can hold.
    """

    plan: WorkerPlan
    least: int
    room: Mapping[str, int]


class WorkerGroup:
    """Starts in the background, and then serves any estimator's calls, one at a time.

    Attributes:
        plan: The one that it was started with. Its number of workers may have changed since.
        number: That of the latest command.
    """

    def __init__(self, context: Context, plan: WorkerPlan, legacy_keras: bool) -> None:
        self.context = context
        self.plan = plan
        self.legacy_keras = legacy_keras
        self.members = Members()
        self.number = 0
        self.closed = False
        self.turns = Turns()
        self._has_started = False
        self._offering: threading.Thread | None = None
        self._poll: ray.ObjectRef | None = None
        self._closing: list[ray.ObjectRef] = []
        self._unread: collections.deque[tuple[int | None, Message]] = collections.deque()
        self._notices: list[str] = []
        self._start_failure: str | None = None
        self._was_killed = False  # before any worker was up
        self.coordinator = start_coordinator(legacy_keras, plan.processes)
        self.runs = TrainRuns(self.coordinator, plan, str(context.scratch.new_folder("workers")))

    @property
    def size(self) -> int:
        return len(self.members.seated)

    @property
    def is_idle(self) -> bool:
        return self.turns.holder is None

    def can_meet(self, need: Need) -> bool:
        """Whether it can without a restart of all its workers."""
        if not self.members.seated:
            return need.plan == self.plan and not self.runs.with_lost_node(need.room)
        alive = list(self.members.alive.values())
        if sum(member.node_id in need.room for member in alive) >= need.plan.count:
            return True
        has_room = self.runs.reach(need.room) >= need.least
        return has_room and not self.runs.has_stalled(need.room, alive)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        with self.turns.taken():
            try:
                yield
            except ray.exceptions.RayError as error:
                self.close()
                remove_placement_groups(self.runs.name)
                raise WorkerLost(f"the workers' coordinator ({type(error).__name__})") from None

    def await_workers(self, need: Need, is_still_needed: Callable[[], bool]) -> bool:
        """Returns True once it has formed, or False if it must be chosen again."""
        limit = timeout(START_TIMEOUT)
        started = time.monotonic()
        explained = False
        self.members.forget_pings()
        while self._start_failure is None:
            if self.closed or not self.can_meet(need) or not is_still_needed():
                return False
            if self._has_formed(need):
                while self._notices:
                    warn(self._notices.pop(0))
                return True
            waited = time.monotonic() - started
            if not explained and waited > min(_SILENT_WAIT_S, limit / 2) and _resources_awaited():
                explained = True
                tell_user(
                    f"Waiting up to {limit:.0f} s for other work to free resources for "
                    f"{counted(need.plan.processes, 'worker')}; `ray status` shows what is in use"
                )
            if waited > limit:
                self._start_failure = (
                    f"only {len(self.members.alive)} came up in {limit:.0f} s. Each "
                    f"needs {self.plan.resources}, and the cluster has "
                    f"{ray.available_resources()} free. Free some resources, or set "
                    f"{START_TIMEOUT} to wait longer."
                )
            list(self.events())
        self.close()
        if self._was_killed:
            raise WorkerLost("the workers' controller")
        workers = counted(need.plan.processes, "worker")
        raise cluster_failure(f"Could not start {workers}: {self._start_failure}")

    def offer(self, command: Command) -> None:
        """Gives idle or starting workers a command whose outcome nobody waits for."""
        if not self.turns.lock.acquire(blocking=False):
            return
        if self.members.seated:
            if self.members.formation is not None:
                self.submit(command)
            self.turns.lock.release()
            return
        self.turns.is_wanted.clear()
        self._offering = threading.Thread(target=self._offer_when_up, args=[command], daemon=True)
        self._offering.start()

    def submit(self, command: Command) -> None:
        self.number += 1
        workers = {member.id for member in self.members.seated}
        addressed = put((self.members.formation, os.getcwd(), command))
        self.coordinator.submit.remote(self.number, workers, [addressed])

    def events(self, wait: float = 2 * _POLL_S) -> Iterator[Message]:
        """Waits a moment for the events of the current command, and acts on those of the group."""
        if not self._unread:
            # The request outlives a KeyboardInterrupt, so that no event is lost to one.
            if self._poll is None:
                self._poll = self.coordinator.poll.remote(_POLL_S)
                self.turns.note_progress()
            try:
                self._unread += ray.get(self._poll, timeout=wait)
                self._poll = None
            except TimeoutError:
                silence = time.monotonic() - self.turns.last_progress
                if silence > timeout(START_TIMEOUT) + CALL_TIMEOUT_S:
                    raise
        while self._unread:
            number, event = self._unread.popleft()
            if isinstance(event, Joined):
                self._admit(event)
            elif isinstance(event, RunEnded) and self._has_started:
                self.close()
            elif isinstance(event, StartFailed | RunEnded):
                self._start_failure = event.reason
                self._was_killed = isinstance(event, RunEnded) and event.was_killed
            elif number == self.number:
                yield event

    def close(self, *, wait: bool = False) -> None:
        self.turns.is_wanted.set()
        if self._offering not in (None, threading.current_thread()):
            self._offering.join(CALL_TIMEOUT_S)  # Ray must not stop under a thread that calls it
        if not self.closed and ray.is_initialized():
            self._closing = [self.coordinator.close.remote()]
        self.closed = True
        if wait:
            ray.wait(self._closing, timeout=CALL_TIMEOUT_S)

    def _offer_when_up(self, command: Command) -> None:
        try:
            while not self.turns.is_wanted.is_set() and self._start_failure is None:
                if self._has_formed(
                    Need(self.plan, self.plan.count, dict.fromkeys(live_node_ids(), 0))
                ):
                    self.submit(command)
                    return
                list(self.events(_POLL_S / 2))
        except Exception as error:  # the real command will meet it too
            logger.info("The workers got no warm-up trace: %r", error)
        finally:
            self.turns.lock.release()

    def _has_formed(self, need: Need) -> bool:
        members = self.members
        if members.check_alive(wait=1.0):
            members.dissolve()  # which costs nothing, since they were idle
        candidates = members.on_nodes(need.room)
        count = min(len(candidates), need.plan.count)
        if members.seated:
            self.runs.end_stranded(need.room)
            self.runs.provide(need.plan, need.room)
        # At first it waits for the spares too, so that the choice among them is always the same.
        if count < need.least or not (members.seated or len(candidates) >= need.plan.processes):
            return False
        chosen = choose(candidates, members.seated, count)
        if members.formation is not None and chosen == members.seated:
            return True
        with phase("forming the group"):
            layout = members.form(chosen, share_memory=self.plan.shares_memory)
        if layout is not None and layout.notice:
            self._notices.append(layout.notice)
        return layout is not None

    def _admit(self, member: Joined) -> None:
        self.members.alive[member.id] = member
        self.runs.note(member)
        self._has_started = True
        if "GPU" in self.plan.resources and not member.has_gpu:
            self._notices.append(
                f"`use_gpu=True`, but TensorFlow finds no GPU on {member.node}, so every worker "
                "uses the CPU. Install orcalike's `gpu` extra and NVIDIA's driver there; "
                "`orcalike doctor` shows TensorFlow's reason."
            )


def _resources_awaited() -> bool:
    """Tells a full cluster from workers that are only slow to start."""
    return any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())
