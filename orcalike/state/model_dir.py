"""The checkpoints in a `model_dir`. Each is named after its run, which deletes only its own."""

import collections
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import tenacity

from orcalike.errors import StorageError, warn
from orcalike.io import locations, storage
from orcalike.state.checkpoint import Checkpoint, DamagedCheckpoint, read, write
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
                    return Found(read(content, redacted(location)), file.run, redacted(location))
            except DamagedCheckpoint as error:
                warn(f"Skipped a checkpoint: {error}")
        if files:
            raise StorageError(
                f"Every checkpoint of the latest run in {self.directory} is damaged. To start "
                "afresh, leave out `resume=True`."
            )
        return None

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
            self._prune(run)
        except StorageError as error:
            logger.warning("An old checkpoint was not deleted. %s", error)

    def _write(self, checkpoint: Checkpoint, run: str) -> None:
        number = 1 + max((file.number for file in self.files()), default=0)
        location = locations.join(self.directory, f"checkpoint-{number:06d}-{run}.npz")
        # A callback may have put anything into its state.
        with storage.replacing(location, private=True) as file:
            write(checkpoint, file)

    def _prune(self, run: str) -> None:
        own = [file.name for file in self.files() if file.name.endswith(f"-{run}.npz")]
        # A driver that was killed leaves a draft behind.
        draft = re.compile(rf"\.checkpoint-\d+-{run}\.npz\.\w+\.tmp")
        for name in [*own[:-KEPT], *filter(draft.fullmatch, storage.names_in(self.directory))]:
            storage.delete_file(locations.join(self.directory, name))
