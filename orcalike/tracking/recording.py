"""Writes one run to MLflow on a thread, so that a slow or dead server never holds training up."""

import collections
import functools
import math
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

import tenacity
from more_itertools import chunked

from orcalike.datasets.reference import Origin
from orcalike.errors import warn
from orcalike.tracking import store
from orcalike.tracking.run_inputs import as_inputs
from orcalike.utils.redaction import redacted, redacted_setting
from orcalike.utils.timeouts import TRACKING_TIMEOUT, timeout

_RETRY_EVERY_S = 5
_PASSING = (408, 429, *range(500, 600))
_LONGEST_PARAM, _LONGEST_KEY = 500, 250
_INPUTS_AT_ONCE = 200
_SLOWEST_BYTES_A_SECOND = 100_000


@dataclass(frozen=True)
class _Write:
    """One call that is queued. It is tried no more once it is `dropped`."""

    result: "AsyncResult[None]"
    dropped: threading.Event
    transfer_seconds: float | None  # that an upload may take


class Recording:
    """Each write is kept until the server has taken it, so an outage only delays it.

    Attributes:
        run_id: `None` until the server has answered.
    """

    def __init__(
        self,
        experiment: str,
        tags: Mapping[str, str],
        *,
        joining: str | None = None,
        uri: str | None = None,
    ) -> None:
        self.uri, self.run_id = uri or store.tracking_uri(), joining
        # Files have a store of their own, whose failure must not keep the run from its status.
        self._thread, self._uploading = ThreadPool(1), ThreadPool(1)
        self._writes, self._status = collections.deque[_Write](), ""
        self._failure: BaseException | None = None  # of the write that is being tried again
        self._refusal: BaseException | None = None  # of the first write that was given up
        self._metric_keys: dict[str, str] = {}
        if joining is None:
            self._add(functools.partial(self._create, experiment, dict(tags)))

    def settings(self, values: Mapping[str, Any]) -> None:
        make, keys = store.load_mlflow().entities.Param, _distinct_keys(values, {})
        params = [make(keys[n], redacted_setting(n, x)[:_LONGEST_PARAM]) for n, x in values.items()]
        self._call("log_batch", params=params)

    def datasets(self, origins: list[Origin]) -> None:
        for inputs in chunked(as_inputs(origins), _INPUTS_AT_ONCE):
            self._call("log_inputs", inputs)

    def metrics(self, values: Mapping[str, Any], step: int) -> None:
        make, now = store.load_mlflow().entities.Metric, int(time.time() * 1000)
        numbers = {n: v for n, v in values.items() if isinstance(v, float) and not math.isnan(v)}
        keys = self._metric_keys = _distinct_keys(numbers, self._metric_keys)
        self._call("log_batch", [make(keys[n], value, now, step) for n, value in numbers.items()])

    def tag(self, name: str, value: str) -> None:
        self._call("set_tag", name, value)

    def upload(self, files: Mapping[str, bytes], folder: str) -> None:
        def write(client: Any) -> None:
            with tempfile.TemporaryDirectory() as draft:
                for name, content in files.items():
                    Path(draft, name).write_bytes(content)
                client.log_artifacts(self.run_id, draft, folder)

        self._add_upload(write, list(map(len, files.values())))

    def upload_folder(self, source: Path, folder: str) -> None:
        sizes = [path.stat().st_size for path in source.rglob("*") if path.is_file()]
        self._add_upload(lambda to: to.log_artifacts(self.run_id, str(source), folder), sizes)

    def end(self, status: str) -> None:
        """`wait` writes it, after all else."""
        self._status = status

    def wait(self) -> bool:
        """Returns whether all writes are stored. It gives up on one that takes too long."""
        while self._writes or self._status:
            if not self._writes:
                self._call("set_terminated", self._status)
                self._status = ""
            if not self._ends_in_time(write := self._writes[0]):
                if write.transfer_seconds is None:
                    return False
                self._refusal = self._refusal or self._failure or TimeoutError()
                write.dropped.set()
            self._writes.popleft()
        return self._refusal is None

    def close(self, *, quietly: bool = False) -> bool:
        """Like `wait`, with a warning where something is missing."""
        is_stored = self.wait()
        if not is_stored and not quietly:
            warn(f"This run is not fully recorded. {self.trouble}")
        for write in self._writes:
            write.dropped.set()
        self._thread.close()
        self._uploading.close()
        return is_stored

    @property
    def trouble(self) -> str:
        error = self._refusal or self._failure
        cause = f"failed: {error}" if error and error.args else store.silence()
        return redacted(f"MLflow at {self.uri} {cause}")[:500]

    def _ends_in_time(self, write: _Write) -> bool:
        began = time.monotonic()
        while not write.result.ready():
            transfer = 0 if self._failure else write.transfer_seconds or 0
            if time.monotonic() - began > timeout(TRACKING_TIMEOUT) + transfer:
                return False
            write.result.wait(0.1)
        return True

    def _create(self, experiment: str, tags: dict[str, str], client: Any) -> None:
        run = client.create_run(store.experiment_id(client, experiment), tags=tags)
        self.run_id = run.info.run_id

    def _call(self, method: str, *arguments: Any, **options: Any) -> None:
        self._add(lambda to: getattr(to, method)(self.run_id, *arguments, **options))

    def _add(self, write: Callable[[Any], Any]) -> None:
        result = self._thread.apply_async(self._send, [write, dropped := threading.Event()])
        self._writes.append(_Write(result, dropped, None))

    def _add_upload(self, write: Callable[[Any], Any], sizes: list[int]) -> None:
        earlier, dropped = self._thread.apply_async(bool), threading.Event()

        def send() -> None:
            earlier.wait()  # which create the run
            self._send(write, dropped)

        seconds = min(len(sizes) + sum(sizes) / _SLOWEST_BYTES_A_SECOND, store.TRANSFER_TIMEOUT_S)
        self._writes.append(_Write(self._uploading.apply_async(send), dropped, seconds))

    def _send(self, write: Callable[[Any], Any], dropped: threading.Event) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._note_failure),
            wait=tenacity.wait_fixed(_RETRY_EVERY_S),
            stop=tenacity.stop_when_event_set(dropped),
        )
        try:
            retrying(lambda: write(store.client_for(self.uri)))
        finally:
            self._failure = None

    def _note_failure(self, error: BaseException) -> bool:
        """Returns whether another try may succeed. An error about a file has its name."""
        status = getattr(error, "get_http_status_code", None)
        is_outage = isinstance(error, OSError) and error.filename is None
        is_passing = status() in _PASSING if status else is_outage
        self._failure = error if is_passing else None
        self._refusal = self._refusal or (None if is_passing else error)
        return is_passing


def key_of(name: object) -> str:
    """The name, as far as MLflow allows it. It reads a name with slashes as a relative path."""
    key = re.sub(r"[^\w\-. /:]", "_", str(name))[:_LONGEST_KEY]
    is_plain_path = not {"", ".", ".."} & set(key.split("/")) and not key.startswith("..")
    return key if is_plain_path else re.sub(r"^\.|/|^$", "_", key)


def _distinct_keys(names: Iterable[str], known: dict[str, str]) -> dict[str, str]:
    """Names that differ only in what MLflow does not allow are numbered."""
    keys = dict(known)
    for name in sorted(names, key=lambda name: key_of(name) != name):
        if name not in keys:
            taken, key, number = set(keys.values()), key_of(name), 1
            while key in taken:
                key = f"{key_of(name)[: _LONGEST_KEY - 10]}_{(number := number + 1)}"
            keys[name] = key
    return keys
