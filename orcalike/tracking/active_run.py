"""Lets callbacks on a worker log to the MLflow run that is active on the driver."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlparse

from orcalike.errors import TrackingError
from orcalike.model.callbacks import is_mlflows

# How a pickle spells that package or a module in it, and not a path that merely has the word.
_NAMES_MLFLOW = re.compile(rb"\x8c.mlflow[.\x94]", re.DOTALL)
_started_for_callbacks: set[str] = set()


def users_active_run() -> Any:
    """The run of the `mlflow.start_run()` that this thread is in, if any."""
    run = mlflow.active_run() if (mlflow := sys.modules.get("mlflow")) else None
    return None if run is None or run.info.run_id in _started_for_callbacks else run


@dataclass(frozen=True)
class ActiveRun:
    """A run, and whether only the driver's machine can reach its store."""

    uri: str
    run_id: str
    is_local: bool

    @classmethod
    def for_callbacks(cls, callbacks: list[object], code: bytes) -> "ActiveRun | None":
        """Returns `None` unless their serialized code uses MLflow."""
        if (mlflow := sys.modules.get("mlflow")) is None or not _NAMES_MLFLOW.search(code):
            return None
        run = mlflow.active_run()
        if run is None and any(map(is_mlflows, callbacks)):
            run = mlflow.start_run()  # as the callback's first call would in one process
            _started_for_callbacks.add(run.info.run_id)
        uri = mlflow.get_tracking_uri()
        is_local = urlparse(uri).scheme in ("file", "sqlite") or uri.startswith(("/", "."))
        return run and cls(uri, run.info.run_id, is_local)

    @contextlib.contextmanager
    def joined(self, is_beside_driver: bool) -> Iterator[None]:
        import mlflow

        if self.is_local and not is_beside_driver:
            raise TrackingError(
                f"A callback logs to MLflow at {self.uri}, which is on the driver's disk, but it "
                "runs on another node. Use a tracking server, log from `on_epoch`, or pass "
                "`experiment=` to have the fit recorded."
            )
        if (active := mlflow.active_run()) and active.info.run_id == self.run_id:
            yield  # on the driver's own thread
            return
        before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        with contextlib.ExitStack() as undo:
            undo.callback(mlflow.set_tracking_uri, before)
            mlflow.set_tracking_uri(self.uri)
            mlflow.start_run(self.run_id)
            undo.callback(mlflow.end_run, "RUNNING")  # the driver decides how it ends
            undo.callback(mlflow.flush_async_logging)
            yield
