"""Puts SIGTERM off while a fit commits."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

_COMMIT_S = 20  # Kubernetes, for one, kills a process 30 s after SIGTERM


class Terminated(BaseException):
    """The workers have not committed in time after SIGTERM."""


class Sigterm:
    """The signal, as one fit has seen it."""

    def __init__(self) -> None:
        self.came_at: float | None = None

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Python lets only the main thread handle signals."""
        before = signal.getsignal(signal.SIGTERM)
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or before in (None, signal.SIG_IGN):
            yield
            return
        signal.signal(signal.SIGTERM, self._note)
        try:
            with contextlib.suppress(Terminated):
                yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def wants_pause(self) -> bool:
        if self.came_at is not None and time.monotonic() - self.came_at > _COMMIT_S:
            raise Terminated
        return self.came_at is not None

    def deliver(self) -> None:
        """Does what the signal would have done. It returns if the program's own handler does."""
        self.came_at = None
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            raise SystemExit(128 + signal.SIGTERM)  # which, unlike the signal, runs the exit hooks
        signal.raise_signal(signal.SIGTERM)

    def _note(self, *_: object) -> None:
        self.came_at = self.came_at or time.monotonic()
