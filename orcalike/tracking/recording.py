"""Writes one run to MLflow on a thread, so that a slow or dead server never holds training up."""

import collections
import functools
import math
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

import tenacity

from orcalike.datasets.lineage import origins_to_json
from orcalike.datasets.reference import Origin
from orcalike.errors import warn
from orcalike.tracking import store
from orcalike.utils.redaction import redacted, redacted_setting
from orcalike.utils.timeouts import TRACKING_TIMEOUT, timeout

MODEL_FILE = "model.keras"
_RETRY_EVERY_S = 5
_UPLOAD_TIMEOUT_S = 3600
_PASSING = (408, 429, *range(500, 600))
_LONGEST_PARAM = 500


class Recording:
    """Each write is kept until the server has taken it, so an outage only delays it.

    Attributes:
        run_id: `None` until the server has answered.
    """

    def __init__(
        self, experiment: str, tags: Mapping[str, str], *, joining: str | None = None
    ) -> None:
        self.uri, self.run_id = store.tracking_uri(), joining
        self._thread, self._closed = ThreadPool(1), threading.Event()
        self._writes: collections.deque[tuple[AsyncResult[None], float]] = collections.deque()
        self._failure: BaseException | None = None  # of the write that is being tried again
        self._refusal: BaseException | None = None  # of the first write that was given up
        if joining is None:
            self._add(functools.partial(self._create, experiment, dict(tags)))

    def settings(self, values: Mapping[str, Any]) -> None:
        make = store.load_mlflow().entities.Param
        params = [make(_key(n), redacted_setting(n, x)[:_LONGEST_PARAM]) for n, x in values.items()]
        self._call("log_batch", params=params)

    def datasets(self, origins: list[Origin]) -> None:
        entities = store.load_mlflow().entities
        self._call("set_tag", store.DATASETS_TAG, origins_to_json(origins))
        shown = [
            entities.Dataset(
                str(x)[-_LONGEST_PARAM:], x.fingerprint, x.format or "orcalike", x.name
            )
            for x in origins
        ]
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
        """Returns whether all writes are stored. It gives up on one that takes too long."""
        while self._writes:
            (write, patience), began = self._writes[0], time.monotonic()
            while not write.ready():
                limit = timeout(TRACKING_TIMEOUT) + (0 if self._failure else patience)
                if time.monotonic() - began > limit:
                    return False
                write.wait(0.1)
            self._writes.popleft()
        return self._refusal is None

    def close(self, *, quietly: bool = False) -> bool:
        """Like `wait`, with a warning where something is missing."""
        is_stored = self.wait()
        if not is_stored and not quietly:
            warn(f"This run is not fully recorded. {self.trouble}")
        self._closed.set()
        self._thread.close()
        return is_stored

    @property
    def trouble(self) -> str:
        error, limit = self._refusal or self._failure, timeout(TRACKING_TIMEOUT)
        silence = f"did not answer in {limit:.0f} s (see {TRACKING_TIMEOUT})."
        return redacted(f"MLflow at {self.uri} {f'failed: {error}' if error else silence}")[:500]

    def _create(self, experiment: str, tags: dict[str, str], client: Any) -> None:
        run = client.create_run(store.experiment_id(client, experiment), tags=tags)
        self.run_id = run.info.run_id

    def _call(self, method: str, *arguments: Any, patience: float = 0, **options: Any) -> None:
        self._add(lambda to: getattr(to, method)(self.run_id, *arguments, **options), patience)

    def _add(self, write: Callable[[Any], Any], patience: float = 0) -> None:
        self._writes.append((self._thread.apply_async(self._send, [write]), patience))

    def _send(self, write: Callable[[Any], Any]) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._note_failure),
            wait=tenacity.wait_fixed(_RETRY_EVERY_S),
            stop=tenacity.stop_when_event_set(self._closed),
        )
        retrying(lambda: write(store.client_for(self.uri)))
        self._failure = None

    def _note_failure(self, error: BaseException) -> bool:
        """Returns whether another try may succeed."""
        status = getattr(error, "get_http_status_code", None)
        is_passing = status() in _PASSING if status else isinstance(error, OSError)
        self._failure = error if is_passing else None
        self._refusal = self._refusal or (None if is_passing else error)
        return is_passing


def _key(name: object) -> str:
    return "".join(x if x.isalnum() or x in "_-. " else "_" for x in str(name))[:250]
