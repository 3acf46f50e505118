"""Writes one run to MLflow on a thread, so that a slow or dead server never holds training up."""

import collections
import functools
import math
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orcalike.datasets.lineage import origins_to_json
from orcalike.datasets.reference import Origin
from orcalike.errors import OrcalikeWarning
from orcalike.tracking import store
from orcalike.utils.redaction import redacted, redacted_setting
from orcalike.utils.timeouts import TRACKING_TIMEOUT, timeout

MODEL_FILE = "model.keras"
_RETRY_EVERY_S = 5
_UPLOAD_TIMEOUT_S = 3600
_PASSING = (408, 429, *range(500, 600))
_PARAMS_A_CALL, _LONGEST_PARAM = 100, 500


class Recording:
    """Each write is kept until the server has taken it, so an outage only delays it.

    Attributes:
        run_id: `None` until the server has answered.
    """

    def __init__(
        self, experiment: str, tags: Mapping[str, str], *, joining: str | None = None
    ) -> None:
        self.uri, self.run_id = store.tracking_uri(), joining
        self._writes: collections.deque[tuple[Callable[[Any], Any], float]] = collections.deque()
        self._changed = threading.Condition()
        self._closed = False
        self._failure: Exception | None = None  # of the write that is being tried again
        self._refusal: Exception | None = None  # of the first write that was given up
        if joining is None:
            self._add(functools.partial(self._create, experiment, dict(tags)))
        threading.Thread(target=self._send, name="orcalike-tracking", daemon=True).start()

    def settings(self, values: Mapping[str, Any]) -> None:
        make = store.load_mlflow().entities.Param
        params = [
            make(_key(name), redacted_setting(name, value)[:_LONGEST_PARAM])
            for name, value in values.items()
        ]
        for first in range(0, len(params), _PARAMS_A_CALL):
            self._call("log_batch", params=params[first : first + _PARAMS_A_CALL])

    def datasets(self, origins: list[Origin]) -> None:
        entities = store.load_mlflow().entities
        self._call("set_tag", store.DATASETS_TAG, origins_to_json(origins))
        shown = [entities.Dataset(str(x), x.fingerprint, "orcalike", x.name) for x in origins]
        if shown:  # where MLflow's own pages look
            self._call("log_inputs", list(map(entities.DatasetInput, shown)))

    def metrics(self, values: Mapping[str, Any], step: int) -> None:
        make, now = store.load_mlflow().entities.Metric, int(time.time() * 1000)
        numbers = {n: v for n, v in values.items() if isinstance(v, float) and not math.isnan(v)}
        self._call("log_batch", [make(_key(n), value, now, step) for n, value in numbers.items()])

    def model(self, content: bytes, folder: str | None = None) -> None:
        def upload(client: Any) -> None:
            with tempfile.TemporaryDirectory() as draft:
                Path(draft, MODEL_FILE).write_bytes(content)
                client.log_artifacts(self.run_id, draft, folder)

        self._add(upload, _UPLOAD_TIMEOUT_S)

    def files(self, source: Path, folder: str) -> None:
        self._call("log_artifacts", str(source), folder, patience=_UPLOAD_TIMEOUT_S)

    def end(self, status: str) -> None:
        self._call("set_terminated", status)

    def wait(self) -> bool:
        """Whether all so far is stored. It waits only while the server is getting on."""
        with self._changed:
            while self._writes:
                first, failing = self._writes[0], self._failure is not None
                limit = timeout(TRACKING_TIMEOUT) + (0 if failing else first[1])
                moved = functools.partial(self._has_moved, first, failing)
                if not self._changed.wait_for(moved, limit):
                    return False
            return self._refusal is None

    def close(self, *, quietly: bool = False) -> bool:
        """Like `wait`, with a warning where something is missing."""
        is_stored = self.wait()
        if not is_stored and not quietly:
            warnings.warn(
                f"This run is not fully recorded. {self.trouble}", OrcalikeWarning, stacklevel=1
            )
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        return is_stored

    @property
    def trouble(self) -> str:
        if error := self._refusal or self._failure:
            return redacted(f"MLflow at {self.uri} failed: {error}")[:500]
        return redacted(
            f"MLflow at {self.uri} did not answer in {timeout(TRACKING_TIMEOUT):.0f} s "
            f"(see {TRACKING_TIMEOUT})."
        )

    def _has_moved(self, write: object, failing: bool) -> bool:
        is_past = not self._writes or self._writes[0] is not write
        return is_past or failing != (self._failure is not None)

    def _create(self, experiment: str, tags: dict[str, str], client: Any) -> None:
        run = client.create_run(store.experiment_id(client, experiment), tags=tags)
        self.run_id = run.info.run_id

    def _call(self, method: str, *arguments: Any, patience: float = 0, **options: Any) -> None:
        self._add(lambda to: getattr(to, method)(self.run_id, *arguments, **options), patience)

    def _add(self, write: Callable[[Any], Any], patience: float = 0) -> None:
        with self._changed:
            self._writes.append((write, patience))
            self._changed.notify_all()

    def _send(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._writes or self._closed)
                if not self._writes:
                    return
            error = None
            try:
                self._writes[0][0](store.client_for(self.uri))
            except Exception as raised:
                error = raised
            with self._changed:
                self._failure = None if error is None or _is_refusal(error) else error
                self._changed.notify_all()
                if self._failure is None:
                    self._refusal = self._refusal or error
                    self._writes.popleft()
                elif self._changed.wait_for(lambda: self._closed, _RETRY_EVERY_S):
                    return


def _is_refusal(error: Exception) -> bool:
    """Whether another try would fail in the same way."""
    status = getattr(error, "get_http_status_code", None)
    return status() not in _PASSING if status else not isinstance(error, OSError)


def _key(name: object) -> str:
    return "".join(x if x.isalnum() or x in "_-. " else "_" for x in str(name))[:250]
