"""What one worker did when, as events in the Trace Event Format that Perfetto opens."""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from orcalike.utils.context_variables import holding

TraceEvent = dict[str, Any]

MAX_EVENTS = 500_000  # of all workers together

_current: ContextVar["Timeline | None"] = ContextVar("timeline", default=None)


class Timeline:
    """Collects events from any thread. Times are `time.perf_counter()`, and count from `origin`."""

    def __init__(self, rank: int, name: str, origin: float, room: int) -> None:
        self._rank, self._origin, self._room = rank, origin, room
        self._threads: dict[str, int] = {}
        self._events: list[TraceEvent] = []
        self._lock = threading.RLock()
        self._add(ph="M", name="process_name", args={"name": name})

    def add_span(self, name: str, track: str, start: float, end: float) -> None:
        with self._lock:
            if track not in self._threads:
                self._threads[track] = number = len(self._threads) + 1
                self._add(ph="M", name="thread_name", tid=number, args={"name": track})
            began, ended = self._microseconds(start), self._microseconds(end)
            self._add(ph="X", name=name, tid=self._threads[track], ts=began, dur=ended - began)

    def add_value(self, name: str, value: float, since: float) -> None:
        self._add(ph="C", name=name, ts=self._microseconds(since), args={"value": value})

    def drain(self) -> list[TraceEvent]:
        with self._lock:
            events, self._events = self._events, []
        return events

    def _add(self, **event: Any) -> None:
        with self._lock:
            self._room -= 1
            if self._room == 0:
                now = self._microseconds(time.perf_counter())
                event = {"ph": "i", "s": "p", "name": "the timeline is full", "ts": now}
            if self._room >= 0:
                self._events.append({"pid": self._rank, **event})

    def _microseconds(self, moment: float) -> int:
        return round((moment - self._origin) * 1e6)


def current() -> Timeline | None:
    return _current.get()


def recording(timeline: Timeline) -> contextlib.AbstractContextManager[None]:
    return holding(_current, timeline)


@contextlib.contextmanager
def span(name: str, track: str = "training loop") -> Iterator[None]:
    """Puts the block on the timeline, if one is being recorded."""
    timeline, start = _current.get(), time.perf_counter()
    try:
        yield
    finally:
        if timeline is not None:
            timeline.add_span(name, track, start, time.perf_counter())
