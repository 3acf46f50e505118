"""Logs what a thread is doing, so that a stall shows what each process was waiting for."""

import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orcalike.utils import timeline

logger = logging.getLogger("orcalike")
logger.addHandler(logging.NullHandler())  # or a wait at a breakpoint would be reported on screen

_REPORT_EVERY_S = 60.0
_CHECK_EVERY_S = 0.25


@dataclass(eq=False)
class _Phase:
    """One stretch of work that has begun and not ended."""

    thread: str
    doing: str
    began: float
    limit: float
    on_limit: Callable[[], None] | None
    reports: int = 0


_open: set[_Phase] = set()


@contextlib.contextmanager
def phase(
    doing: str, limit: float = math.inf, on_limit: Callable[[], None] | None = None
) -> Iterator[None]:
    """Logs a warning for every minute that the block lasts, and puts it on any timeline.

    After `limit` seconds, another thread calls `on_limit`, which should make the block end.
    """
    _start_watching()
    current = _Phase(threading.current_thread().name, doing, time.monotonic(), limit, on_limit)
    logger.debug("%s is %s", current.thread, doing)
    _open.add(current)
    try:
        with timeline.span(doing):
            yield
    finally:
        _open.discard(current)


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="orcalike-phases", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(_CHECK_EVERY_S)
        for one in _open.copy():
            seconds = time.monotonic() - one.began
            if seconds > min((one.reports + 1) * _REPORT_EVERY_S, one.limit):
                one.reports += 1
                logger.warning("%s has been %s for %.0f s", one.thread, one.doing, seconds)
            if seconds > one.limit and one.on_limit is not None:
                one.limit = math.inf
                one.on_limit()
