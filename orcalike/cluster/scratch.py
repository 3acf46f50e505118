"""The local directory for what does not fit in memory."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from orcalike.errors import StorageError
from orcalike.io.locations import local_path
from orcalike.utils.checks import format_bytes

# Ray refuses to spill to a disk that is fuller than this.
FULLEST = 0.99
_RESERVE_BYTES = 16 * 2**20


class Scratch(contextlib.AbstractContextManager["Scratch"]):
    """A directory of our own inside the user's choice, removed on exit with all that is in it."""

    def __init__(self, parent: str | None) -> None:
        self.parent = Path(local_path(parent or tempfile.gettempdir(), "scratch_dir"))
        try:
            self.parent.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix="orcalike-", dir=self.parent))
        except OSError as error:
            raise StorageError(
                f"Cannot write to the scratch directory {self.parent} ({error.strerror}). Choose "
                "another with `orcalike.init(scratch_dir=...)`."
            ) from None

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
        shutil.rmtree(self.path, ignore_errors=True)
