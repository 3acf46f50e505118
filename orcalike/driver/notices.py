"""What makes a fit commit at once: SIGTERM, a node that is about to go, or more workers."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from orcalike.cluster.ray_session import draining_node_ids
from orcalike.driver.members import seconds_between_checks
from orcalike.driver.worker_group import WorkerGroup
from orcalike.driver.workers import Workers
from orcalike.reporting.progress import tell_user

_COMMIT_S = 20  # Kubernetes, for one, kills a process 30 s after SIGTERM


class Terminated(BaseException):
    """The workers have not committed in time after SIGTERM."""


class Notices:
    """Watches the cluster and the process's signals while one fit runs on the workers."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._next_check = workers, 0.0
        self._sigterm_at: float | None = None
        self._announced: set[str] = set()

    @property
    def has_sigterm(self) -> bool:
        return self._sigterm_at is not None

    @contextlib.contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        """Python lets only the main thread handle signals."""
        before = signal.getsignal(signal.SIGTERM)
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or before in (None, signal.SIG_IGN):
            yield
            return
        signal.signal(signal.SIGTERM, self._note_sigterm)
        try:
            with contextlib.suppress(Terminated):
                yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def deliver_sigterm(self) -> None:
        """Does what the signal would have done. It returns if the program's own handler does."""
        self._sigterm_at = None
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            raise SystemExit(128 + signal.SIGTERM)  # which, unlike the signal, runs the exit hooks
        signal.raise_signal(signal.SIGTERM)

    def want_pause(self, group: WorkerGroup) -> bool:
        """Call it often. It also starts the workers and spares for which there is new room."""
        if self._sigterm_at is not None and time.monotonic() - self._sigterm_at > _COMMIT_S:
            raise Terminated
        if self.has_sigterm or time.monotonic() < self._next_check:
            return self.has_sigterm
        self._next_check = time.monotonic() + seconds_between_checks(group.size)
        draining = draining_node_ids()
        if leaving := {one.node for one in group.members.seated if one.node_id in draining}:
            if new := sorted(leaving - self._announced):
                tell_user(f"Committing, because {' and '.join(new)} will leave the cluster")
            self._announced |= leaving
            return True
        scaling = self._workers.scaling
        is_elastic = scaling.request.min_count is not None
        if not (is_elastic or scaling.request.spares) or (plan := scaling.plan()) is None:
            return False
        scaling.ask_for_more(plan)
        room = scaling.room_by_node(group.plan)
        group.runs.provide(plan, room)
        return is_elastic and min(len(group.members.on_nodes(room)), plan.count) > group.size

    def _note_sigterm(self, *_: object) -> None:
        self._sigterm_at = self._sigterm_at or time.monotonic()
