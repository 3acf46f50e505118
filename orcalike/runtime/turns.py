"""Lets the calls of several threads use the same workers, one after another."""

import contextlib
import threading
import time
from collections.abc import Iterator

from orcalike.errors import ArgumentError, ClusterError
from orcalike.utils.phases import phase
from orcalike.utils.timeouts import START_TIMEOUT, timeout

_POLL_S = 0.5


class Turns:
    """Knows whose turn it is.

    Attributes:
        lock: Is held by a call, or by other work that gives way as soon as `is_wanted` is set.
        holder: The thread of the call.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_wanted = threading.Event()
        self.holder: threading.Thread | None = None
        self.last_progress = time.monotonic()

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()

    def refuse_nested_call(self) -> None:
        if self.holder is threading.current_thread():
            raise ArgumentError(
                "This call needs the workers, but it was made from `on_epoch`, while they are "
                "still training. Pass `validation_data` to `fit`, or use `est.get_model()`."
            )

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Waits for another thread's call, for as long as that call makes progress."""
        with phase("waiting for another thread's call to free the workers"):
            began = time.monotonic()
            self.is_wanted.set()
            while not self.lock.acquire(timeout=_POLL_S):
                self.is_wanted.set()
                if time.monotonic() - max(self.last_progress, began) > timeout(START_TIMEOUT):
                    raise ClusterError(
                        "Another thread's call holds the workers, and has stood still for "
                        f"{timeout(START_TIMEOUT):.0f} s. Check that its `on_epoch` does not wait "
                        f"for this call, or set {START_TIMEOUT} to wait longer."
                    )
        try:
            self.holder = threading.current_thread()
            yield
        finally:
            self.holder = None
            self.lock.release()
