"""Finds the files that paths, directories and globs mean, on any filesystem."""

import os
import posixpath
import re
from collections.abc import Iterable
from typing import Any

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from orcalike.errors import ArgumentError, StorageError
from orcalike.io import locations, storage, transaction_logs
from orcalike.io.commit_markers import committed
from orcalike.io.files import File
from orcalike.io.filesystems import resolve

Paths = locations.Location | Iterable[locations.Location]

# Markers and metadata of Spark, macOS, Windows and Office, which directories of data collect.
_NOT_DATA = re.compile(r"[._].*|~\$.*|thumbs\.db|desktop\.ini|.*_\$folder\$", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?\[]")


def absolute_paths(paths: Paths) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Iterable) or not (given := list(given)):
        raise ArgumentError(f"`paths` must be a file, directory or glob, or a list; got {paths!r}.")
    return [locations.absolute(location, "paths") for location in given]


def find_files(paths: Paths, suffixes: tuple[str, ...] = ()) -> list[File]:
    """The files of a dataset, each once. A table with a transaction log is refused."""
    found: dict[str, File] = {}
    for location in absolute_paths(paths):
        files = list_files(location, suffixes, refuse_logs=True)
        if not files:
            raise StorageError(f"There is no file at {location}.")
        found.update({file.identity: file for file in files})
    return list(found.values())


def list_files(
    location: str, suffixes: tuple[str, ...] = (), *, refuse_logs: bool = False
) -> list[File]:
    """In natural order: `part-2` comes before `part-10`.

    In a directory that has files with one of `suffixes`, the others are passed over.
    """
    filesystem, path = resolve(location)
    path = path.rstrip("/") or "/"
    failure = f"Cannot list {location}"
    info = storage.attempt(failure, lambda: filesystem.get_file_info(path))
    if info.type == pafs.FileType.File:
        name = posixpath.basename(locations.without_query(path)[0])
        return [File(filesystem, path, info.size, name, location, info.mtime_ns)]
    root, glob = path, ""
    if info.type == pafs.FileType.NotFound:
        root, glob = storage.attempt(failure, lambda: _root_and_glob(filesystem, path))
    folder = locations.split(location, glob.count("/") + 1)[0] if glob else location
    pattern = re.compile(glob_translate(glob)) if glob else None
    infos = storage.attempt(failure, lambda: _entries(filesystem, root, glob))
    found = {posixpath.relpath(x.path, root): x for x in infos if x.type == pafs.FileType.File}
    files = {
        name: File(filesystem, x.path, x.size, name, locations.join(folder, name), x.mtime_ns)
        for name, x in found.items()
    }
    names = [name for name in files if _is_data(name) and _matches(name, pattern)]
    if pattern is None:
        names = [name for name in names if _has_suffix(name, suffixes)] or names
    if refuse_logs:
        transaction_logs.refuse(folder, files, names)
    return [files[name] for name in sorted(committed(names, files), key=_natural)]


def _root_and_glob(filesystem: pafs.FileSystem, path: str) -> tuple[str, str]:
    """A directory that exists, such as `data [old]`, is not taken for a pattern."""
    parts = path.split("/")
    for depth, part in enumerate(parts):
        if _WILDCARD.search(part):
            info = filesystem.get_file_info("/".join(parts[: depth + 1]))
            if info.type != pafs.FileType.Directory:
                return "/".join(parts[:depth]) or "/", "/".join(parts[depth:])
    return path, ""


def _entries(filesystem: pafs.FileSystem, root: str, glob: str) -> list[pafs.FileInfo]:
    if not glob or "**" in glob or "/" in glob:
        return storage.entries(filesystem, root, recursive=True)
    infos, pattern = storage.entries(filesystem, root, recursive=False), glob_translate(glob)
    for info in infos.copy():
        if info.type == pafs.FileType.Directory and re.match(pattern, info.base_name):
            infos += storage.entries(filesystem, info.path, recursive=True)
    return infos


def _matches(name: str, pattern: re.Pattern[str] | None) -> bool:
    """Whether the glob names the file or a directory above it."""
    parts = name.split("/")
    return pattern is None or any(
        pattern.match("/".join(parts[:depth])) for depth in range(1, len(parts) + 1)
    )


def _is_data(name: str) -> bool:
    # A partition's directory, such as `_id=3`, may begin like a marker.
    return not any(_NOT_DATA.fullmatch(part) and "=" not in part for part in name.split("/"))


def _has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return re.sub(r"\.(gz|bz2|zst)$", "", name.lower()).endswith(suffixes)


def _natural(name: str) -> list[Any]:
    return [int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", name))]
