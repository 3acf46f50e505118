"""The file that `fit(profile=...)` writes."""

import json
import time

from orcalike.io import storage
from orcalike.utils.timeline import TraceEvent


class Profile:
    """Collects the workers' timelines. It writes at once, so that a bad location shows early."""

    def __init__(self, location: str) -> None:
        self.events: list[TraceEvent] = []
        self._location, self._began = location, time.monotonic()
        self.write()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def write(self) -> None:
        storage.write_bytes(self._location, json.dumps({"traceEvents": self.events}).encode())
