"""What this machine remembers of a job, which outlasts a local cluster."""

import dataclasses
import json
from pathlib import Path

from orcalike.errors import StorageError
from orcalike.io import locations, storage
from orcalike.utils.checks import check_name, too_new

FORMAT_VERSION = 1


def folder_of(job: str) -> Path:
    return locations.home() / "jobs" / check_name("job", job)


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobRecord:
    """The address and the last known status of a submitted job."""

    id: str
    address: str
    local_pid: int | None = None  # of the process that holds its local cluster
    status: str | None = None  # once it has ended

    @classmethod
    def find(cls, job: str) -> "JobRecord | None":
        if not (path := folder_of(job) / "job.json").exists():
            return None
        try:
            fields = json.loads(path.read_text())
            if (version := fields.pop("format_version")) <= FORMAT_VERSION:
                return cls(**fields)
        except (KeyError, TypeError, ValueError):
            raise StorageError(f"{path} is damaged. Pass the cluster's `--address`.") from None
        raise StorageError(too_new(path, version, FORMAT_VERSION))

    @property
    def log(self) -> Path:
        return folder_of(self.id) / "log.txt"

    def save(self) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        storage.write_bytes(folder_of(self.id) / "job.json", json.dumps(fields).encode())
