"""The newest few checkpoints in a `model_dir`."""

import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

from orcalike.checkpoint.format import Checkpoint, DamagedCheckpoint, from_bytes, to_bytes
from orcalike.errors import OrcalikeWarning, StorageError
from orcalike.io import storage
from orcalike.utils.redaction import redacted

KEPT = 3
_NAME = re.compile(r"checkpoint-(\d+)\.npz")
_DRAFT = re.compile(r"\.checkpoint-\d+\.npz\.\w+\.tmp")


class CheckpointManager:
    """Writes on a thread. Where storage is slower than training, only the newest is written."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._writer = ThreadPoolExecutor(1, "orcalike-checkpoints")
        self._waiting: Checkpoint | None = None
        self._lock = threading.Lock()
        self._failure: StorageError | None = None

    def numbers(self) -> list[int]:
        matches = map(_NAME.fullmatch, storage.names_in(self.folder))
        return sorted(int(match[1]) for match in matches if match)

    def newest(self) -> tuple[Checkpoint, str] | None:
        """The newest that is whole, and its name."""
        numbers = self.numbers()
        for number in reversed(numbers):
            name = redacted(self._location(number))
            try:
                return from_bytes(storage.read_bytes(self._location(number)), name), name
            except DamagedCheckpoint as error:
                message = f"Skipped {name}, which is damaged ({error})."
                warnings.warn(message, OrcalikeWarning, stacklevel=1)
        if numbers:
            raise StorageError(
                f"Every checkpoint in {redacted(self.folder)} is damaged. To start "
                "afresh, leave out `resume=True`."
            )
        return None

    def add(self, checkpoint: Checkpoint) -> None:
        self._warn_of_failure()
        with self._lock:
            self._waiting = checkpoint
        self._writer.submit(self._write_waiting)

    def wait(self) -> None:
        self._writer.submit(lambda: None).result()
        self._warn_of_failure()

    def _warn_of_failure(self) -> None:
        """Training goes on, because the driver still has the state."""
        failure, self._failure = self._failure, None
        if failure is not None:
            warnings.warn(f"A checkpoint was not saved. {failure}", OrcalikeWarning, stacklevel=1)

    def _write_waiting(self) -> None:
        with self._lock:
            checkpoint, self._waiting = self._waiting, None
        if checkpoint is None:
            return
        try:
            earlier = self.numbers()
            storage.write_bytes(self._location(max(earlier, default=0) + 1), to_bytes(checkpoint))
            for number in earlier[: 1 - KEPT]:
                storage.delete_file(self._location(number))
            for draft in filter(_DRAFT.fullmatch, storage.names_in(self.folder)):
                storage.delete_file(storage.join(self.folder, draft))  # of a driver that was killed
        except Exception as error:
            self._failure = StorageError(str(error))

    def _location(self, number: int) -> str:
        return storage.join(self.folder, f"checkpoint-{number:06d}.npz")
