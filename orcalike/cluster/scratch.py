"""The local directory for what does not fit in memory."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path

from orcalike.errors import StorageError
from orcalike.io.locations import local_path
from orcalike.utils.checks import format_bytes

# Ray refuses to spill to a disk that is fuller than this.
FULLEST = 0.99
_RESERVE_BYTES = 16 * 2**20


class Scratch(contextlib.AbstractContextManager["Scratch"]):
    """A directory of our own inside the user's choice, removed on exit with all that is in it.

    Its process holds a lock in it, by which the next one knows what a killed process has left.
    """

    def __init__(self, parent: str | None) -> None:
        self.parent = Path(local_path(parent or tempfile.gettempdir(), "scratch_dir"))
        try:
            self.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(self.parent)
            self.path = Path(tempfile.mkdtemp(prefix="orcalike-", dir=self.parent))
            self._lock = (self.path / "lock").open("w")
        except OSError as error:
            raise StorageError(
                f"Cannot write to the scratch directory {self.parent} ({error.strerror}). Choose "
                "another with `orcalike.init(scratch_dir=...)`."
            ) from None
        with contextlib.suppress(OSError):  # where the filesystem has no locks, nothing is removed
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.path / "lock").rename(self.path / _lock_name())  # only now that it is held

    def new_folder(self, purpose: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=self.path))

    @property
    def free(self) -> int:
        usage = shutil.disk_usage(self.path)
        return max(int(usage.free - usage.total * (1 - FULLEST)) - _RESERVE_BYTES, 0)

    def check_room(self, needed: int, doing: str) -> None:
        if needed > self.free:
            raise self.full(doing, needed)

    def full(self, doing: str, needed: int | None = None) -> StorageError:
        detail = ""
        if needed is not None:
            detail = f": {format_bytes(needed)} more are needed, and {format_bytes(self.free)} free"
        return StorageError(
            f"The disk of the scratch directory {self.parent} has no room for {doing}{detail}. "
            "Free some space, or choose a larger disk with `orcalike.init(scratch_dir=...)`."
        )

    def __exit__(self, *exception: object) -> None:
        self._lock.close()
        shutil.rmtree(self.path, ignore_errors=True)


def _lock_name() -> str:
    """With the host's name, since a shared disk may not show the locks of other hosts."""
    return f"lock-of-{socket.gethostname()}"


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob("orcalike-*"):
        with contextlib.suppress(OSError):  # it is in use, or is something else
            if folder.lstat().st_uid == os.getuid():
                with (folder / _lock_name()).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
