"""The checkpoints in a `model_dir`. Each is named after its run, which deletes only its own."""

import collections
import contextlib
import re
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numpy as np
import tenacity

from orcalike.errors import StorageError, warn
from orcalike.io import locations, storage
from orcalike.state.arrays import Key
from orcalike.state.checkpoint import Checkpoint, DamagedCheckpoint, Entry, read, write
from orcalike.utils.phases import logger
from orcalike.utils.redaction import redacted

KEPT = 3
MOST_FAILURES = 3  # of checkpoints in a row

_ATTEMPTS = 3  # at one checkpoint
_RETRY_S = 0.25
_LONGEST_S = 30  # since a remote store has been tried for a minute already
_NAME = re.compile(r"checkpoint-(\d+)(?:-([0-9a-f]{8}))?\.npz")
_UNNAMED_RUN = "0" * 8  # before version 4, a file's name did not tell its run


def new_run() -> str:
    return uuid.uuid4().hex[:8]


class Listed(NamedTuple):
    """A checkpoint's file. The numbers count on through all runs of a directory."""

    number: int
    run: str
    name: str


class Found(NamedTuple):
    """A checkpoint that has been read. `name` is for messages."""

    checkpoint: Checkpoint
    run: str
    name: str


class CheckpointManager:
    """Writes on a thread. Where storage is slower than training, only the newest is written."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._writer = ThreadPoolExecutor(1, "orcalike-checkpoints")
        self._waiting: collections.deque[tuple[Checkpoint, str]] = collections.deque(maxlen=1)
        self._failures: list[str] = []  # since the last checkpoint that was written
        self._stored: dict[Key, tuple[weakref.ref[np.ndarray], Entry]] = {}  # the lasting arrays
        self._needs: dict[str, set[str]] = {}  # of each file that it has written, the files read

    def files(self) -> list[Listed]:
        """Oldest first."""
        matches = filter(None, map(_NAME.fullmatch, storage.names_in(self.directory)))
        return sorted(Listed(int(x[1]), x[2] or _UNNAMED_RUN, x[0]) for x in matches)

    def newest(self, run: str | None = None) -> Found | None:
        """The newest whole one of this run, or else of the run that has written last."""
        files = self.files()
        if files and run is None:
            run = files[-1].run
        files = [file for file in files if file.run == run]
        for file in reversed(files):
            location = locations.join(self.directory, file.name)
            try:
                with storage.local_copy(location) as content:
                    checkpoint = read(content, redacted(location), self._open_earlier)
                return Found(checkpoint, file.run, redacted(location))
            except DamagedCheckpoint as error:
                warn(f"Skipped a checkpoint: {error}")
        if files:
            raise StorageError(
                f"Every checkpoint of the latest run in {self.directory} is damaged. To start "
                "afresh, leave out `resume=True`."
            )
        return None

    def _open_earlier(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if name not in {file.name for file in self.files()}:
            raise FileNotFoundError(f"some of its weights are in {name}, which is missing")
        return storage.local_copy(locations.join(self.directory, name))

    def newest_files(self) -> list[str]:
        """The names of all files that the checkpoint needs which it has written last."""
        return sorted(self._needs[max(self._needs)])

    def add(self, checkpoint: Checkpoint, run: str) -> None:
        self._waiting.append((checkpoint, run))
        self._writer.submit(self._write_waiting)

    def wait(self) -> None:
        self._writer.submit(lambda: None).result()

    def check(self, tolerated: int) -> None:
        """Raises if more than so many of the latest checkpoints were not written."""
        failures = self._failures
        if len(failures) > tolerated:
            self._failures = []
            which = f"{len(failures)} checkpoints were" if failures[1:] else "checkpoint was"
            raise StorageError(
                f"The last {which} not saved. {failures[-1]} The estimator still has the trained "
                "weights: keep them with `est.save(path)`, and repair or change `model_dir`."
            )

    def forget_failures(self) -> None:
        self._failures = []

    def _write_waiting(self) -> None:
        if not self._waiting:
            return
        checkpoint, run = self._waiting.pop()
        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_after_delay(_LONGEST_S),
            wait=tenacity.wait_exponential(_RETRY_S),
            reraise=True,
        )
        try:
            retrying(self._write, checkpoint, run)
        except Exception as error:
            logger.warning("A checkpoint was not saved. %s", redacted(error))
            self._failures = [*self._failures, str(error)]
            return
        self._failures = []
        try:
            self._prune(run, shares_arrays=bool(checkpoint.state.lasting))
        except StorageError as error:
            logger.warning("An old checkpoint was not deleted. %s", error)

    def _write(self, checkpoint: Checkpoint, run: str) -> None:
        files = self.files()
        name = f"checkpoint-{1 + max((file.number for file in files), default=0):06d}-{run}.npz"
        own = {file.name for file in files if file.run == run}
        arrays = checkpoint.state.arrays or {}
        # A state's arrays never change, so one that has been written is known by its identity.
        earlier = {
            key: entry
            for key, (array, entry) in self._stored.items()
            if key in arrays and arrays[key] is array() and entry.file in own
        }
        # A callback may have put anything into its state.
        with storage.replacing(locations.join(self.directory, name), private=True) as file:
            entries = write(checkpoint, file, earlier)
        self._stored = {
            key: (weakref.ref(arrays[key]), Entry(entry.file or name, entry.number))
            for key, entry in entries.items()
        }
        self._needs = {file: needs for file, needs in self._needs.items() if file in own}
        self._needs[name] = {name, *(entry.file for entry in entries.values() if entry.file)}

    def _prune(self, run: str, *, shares_arrays: bool) -> None:
        """A checkpoint from before a restart may need any file before it."""
        own = [file.name for file in self.files() if file.name.endswith(f"-{run}.npz")]
        unknown = set(own) if shares_arrays else set[str]()
        needed = {file for name in own[-KEPT:] for file in self._needs.get(name, unknown)}
        unused = [name for name in own[:-KEPT] if name not in needed]
        # A driver that was killed leaves a draft behind.
        draft = re.compile(rf"\.checkpoint-\d+-{run}\.npz\.\w+\.tmp")
        for name in [*unused, *filter(draft.fullmatch, storage.names_in(self.directory))]:
            storage.delete_file(locations.join(self.directory, name))
