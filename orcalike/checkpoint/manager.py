"""The newest few checkpoints in a `model_dir`."""

import collections
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from orcalike.checkpoint.format import Checkpoint, DamagedCheckpoint, read, write
from orcalike.errors import StorageError, warn
from orcalike.io import locations, storage
from orcalike.utils.redaction import redacted

KEPT = 3
_NAME = re.compile(r"checkpoint-(\d+)\.npz")
_DRAFT = re.compile(r"\.checkpoint-\d+\.npz\.\w+\.tmp")


class CheckpointManager:
    """Writes on a thread. Where storage is slower than training, only the newest is written."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._writer = ThreadPoolExecutor(1, "orcalike-checkpoints")
        self._waiting: collections.deque[Checkpoint] = collections.deque(maxlen=1)
        self._failure: StorageError | None = None
        self._written: int | None = None
        self._is_shared = self._has_said_so = False

    def numbers(self) -> list[int]:
        matches = map(_NAME.fullmatch, storage.names_in(self.directory))
        return sorted(int(match[1]) for match in matches if match)

    def newest(self) -> tuple[Checkpoint, str] | None:
        return next(self.newest_first(), None)

    def newest_first(self) -> Iterator[tuple[Checkpoint, str]]:
        """Those that are whole, with their names."""
        numbers, damaged = self.numbers(), 0
        for number in reversed(numbers):
            name = redacted(self._location(number))
            try:
                with storage.local_copy(self._location(number)) as file:
                    found = read(file, name)
                yield found, name
            except DamagedCheckpoint as error:
                damaged += 1
                warn(f"Skipped a checkpoint: {error}")
        if numbers and damaged == len(numbers):
            raise StorageError(
                f"Every checkpoint in {redacted(self.directory)} is damaged. To start "
                "afresh, leave out `resume=True`."
            )

    def add(self, checkpoint: Checkpoint) -> None:
        self._warn_of_failure()
        self._waiting.append(checkpoint)
        self._writer.submit(self._write_waiting)

    def wait(self) -> None:
        self._writer.submit(lambda: None).result()
        self._warn_of_failure()

    def _warn_of_failure(self) -> None:
        """Training goes on, because the driver still has the state."""
        failure, self._failure = self._failure, None
        if failure is not None:
            warn(f"A checkpoint was not saved. {failure}")
        if self._is_shared and not self._has_said_so:
            self._has_said_so = True
            warn(
                f"Another run also writes to {redacted(self.directory)}, so each replaces the "
                "other's checkpoints. Give each run a `model_dir` of its own."
            )

    def _write_waiting(self) -> None:
        if not self._waiting:
            return
        try:
            checkpoint, earlier = self._waiting.pop(), self.numbers()
            newest = max(earlier, default=0)
            self._is_shared |= self._written is not None and newest > self._written
            with storage.replacing(self._location(newest + 1)) as file:
                write(checkpoint, file)
            self._written = newest + 1
            for number in earlier[: 1 - KEPT]:
                storage.delete_file(self._location(number))
            # A driver that was killed leaves a draft behind.
            for draft in filter(_DRAFT.fullmatch, storage.names_in(self.directory)):
                storage.delete_file(locations.join(self.directory, draft))
        except Exception as error:
            self._failure = StorageError(str(error))

    def _location(self, number: int) -> str:
        return locations.join(self.directory, f"checkpoint-{number:06d}.npz")
