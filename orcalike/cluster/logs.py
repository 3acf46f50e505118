"""Sends the output of Ray, Spark and the workers to one file instead of the screen."""

import logging
import os
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from orcalike.patches.ray import diverting_output
from orcalike.patches.tools import overriding
from orcalike.utils.phases import logger
from orcalike.utils.redaction import redacted

_ENGINE_LOGGERS = ("ray", "ray.data", "ray.train", "raydp", "py4j")
_ENGINE_ACTORS = ("RayTrainWorker", "TrainController", "RayDP", "PlacementGroupCleaner")


def log_handler(log: "EngineLog | None") -> logging.Handler:
    """Returns a handler that writes to the log, or to stderr for `None`."""
    handler = logging.StreamHandler(log or sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.setLevel(logging.INFO)
    return handler


class EngineLog:
    """The log file of one context. `close` undoes every redirection and keeps the file."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(".log", time.strftime("orcalike-%Y%m%d-%H%M%S-"))
        os.close(descriptor)
        self.path = Path(name)
        # Append mode, because Ray's processes write to the same file as they start.
        self.file = self.path.open("a", buffering=1, encoding="utf-8", errors="replace")
        self._undo = ExitStack()
        self._undo.callback(self.file.close)
        self._handler = log_handler(self)
        logger.addHandler(self._handler)
        self._undo.callback(logger.removeHandler, self._handler)

    def write(self, text: str) -> None:
        with suppress(ValueError):  # closed
            self.file.write(redacted(text))

    def pipe(self) -> IO[str]:
        """For a child process whose output may hold credentials. Close it once that has started."""
        reading, writing = os.pipe()

        def copy() -> None:
            with open(reading, encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    self.write(line)

        threading.Thread(target=copy, name="orcalike-log", daemon=True).start()
        return open(writing, "w", encoding="utf-8")

    def capture_loggers(self) -> None:
        """Call after importing an engine, since each sets up its handlers at import."""
        for engine in map(logging.getLogger, _ENGINE_LOGGERS):
            if engine.handlers != [self._handler]:
                self._undo.enter_context(overriding(engine, "handlers", [self._handler]))
                self._undo.enter_context(overriding(engine, "propagate", False))

    def capture_ray_output(self, *, engines_only: bool) -> None:
        """With `engines_only`, the user's own tasks and actors still print."""

        def take(data: dict[str, Any]) -> bool:
            source = str(data.get("actor_name") or data.get("task_name") or "")
            from_engine = not source or source.startswith((*_ENGINE_ACTORS, "orcalike", "Orcalike"))
            if engines_only and not from_engine:
                return False
            if data.get("pid") == "autoscaler":  # it prints its whole status every few seconds
                self.write("".join(f"{x}\n" for x in data["lines"] if ":event_summary:" in x))
            else:
                prefix = f"({source} pid={data.get('pid')} ip={data.get('ip')})"
                self.write("".join(f"{prefix} {line}\n" for line in data["lines"]))
            return True

        self._undo.enter_context(diverting_output(take))

    def close(self) -> None:
        self._undo.close()
