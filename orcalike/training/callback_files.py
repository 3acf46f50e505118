"""Brings the files that Keras's callbacks write on a worker to where the user means them to be.

A local path means the driver's disk. Where rank 0 is on another node, or the path is a URI, the
callback writes to a temporary folder, and the driver receives each file that has changed.
"""

import dataclasses
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray

from orcalike import storage
from orcalike.cluster.captures import is_instance
from orcalike.training.messages import Destination, WroteFile

PATH_ATTRIBUTES = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}


def destinations_of(callbacks: Sequence[Any]) -> list[Destination]:
    """On the driver. Checks that each can be written."""
    found = []
    for index, callback in enumerate(callbacks):
        for name, attribute in PATH_ATTRIBUTES.items():
            if any(is_instance(callback, k, f"callbacks.{name}") for k in ("keras", "tf_keras")):
                location = storage.absolute(getattr(callback, attribute))
                folder, rest = _split(location, is_folder=attribute == "log_dir")
                storage.check_writable(folder, f"callbacks[{index}].{attribute}")
                node = None if storage.is_uri(folder) else ray.get_runtime_context().get_node_id()
                found.append(Destination(index, attribute, folder, rest, node))
    return found


def with_earlier_logs(destinations: Sequence[Destination]) -> list[Destination]:
    """Adds the present content of each CSV log, to which a worker may have to append."""
    return [
        dataclasses.replace(one, content=storage.read_bytes(storage.join(one.folder, one.rest)))
        if one.attribute == "filename" and one.rest in storage.names_in(one.folder)
        else one
        for one in destinations
    ]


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


def _split(location: str, *, is_folder: bool) -> tuple[str, str]:
    """The folder above the first `{placeholder}`, and what follows it."""
    if is_folder:
        return location, ""
    path, mark, query = location.partition("?") if storage.is_uri(location) else (location, "", "")
    folder = posixpath.dirname(path.partition("{")[0])
    return folder + mark + query, path[len(folder) :].lstrip("/")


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
