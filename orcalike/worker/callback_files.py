"""Brings the files that Keras's callbacks write on a worker to where the user means them to be.

A local path means the driver's disk. Where rank 0 is on another node, or the path is a URI, the
callback writes to a temporary folder, and the driver receives each file that has changed.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray

from orcalike.distributed.messages import Destination, WroteFile
from orcalike.io import storage


def drop_rows_from(epoch: int, csv_log: str, separator: str) -> None:
    """An epoch is logged before it is committed, so one that runs again may have a row."""
    if not os.path.isfile(csv_log):
        return
    rows = Path(csv_log).read_bytes().splitlines(keepends=True)
    while rows and (first := rows[-1].split(separator.encode())[0]).isdigit():
        if int(first) < epoch:
            break
        rows.pop()
    os.truncate(csv_log, sum(map(len, rows)))


class FileRelay:
    """On rank 0."""

    def __init__(
        self,
        callbacks: Sequence[Any],
        destinations: Sequence[Destination],
        send: Callable[[WroteFile], Any],
    ) -> None:
        self._send = send
        self._folders: dict[Path, Destination] = {}
        self._sent: dict[Path, tuple[int, int]] = {}
        for destination in destinations:
            if destination.node == ray.get_runtime_context().get_node_id():
                continue
            folder = Path(tempfile.mkdtemp(prefix="orcalike-callback-"))
            self._folders[folder] = destination
            if destination.content is not None:
                (folder / destination.rest).write_bytes(destination.content)
            path = os.path.join(folder, destination.rest)
            setattr(callbacks[destination.index], destination.attribute, path)

    def flush(self) -> None:
        for folder, destination in self._folders.items():
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                version = (path.stat().st_mtime_ns, path.stat().st_size)
                if self._sent.get(path) != version:
                    self._sent[path] = version
                    location = storage.join(destination.folder, str(path.relative_to(folder)))
                    self._send(WroteFile(location, path.read_bytes()))
                    if destination.attribute == "filepath":  # models are large, and written anew
                        path.unlink()

    def close(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
