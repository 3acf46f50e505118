"""Finds the files that paths, directories and globs mean, on any filesystem."""

import contextlib
import functools
import os
import posixpath
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from orcalike.errors import ArgumentError, StorageError, reported_as
from orcalike.io import storage
from orcalike.utils.redaction import redacted

Paths = storage.Location | Iterable[storage.Location]

# Markers and metadata of Spark, macOS, Windows and Office, which directories of data collect.
_NOT_DATA = re.compile(r"[._].*|~\$.*|thumbs\.db|desktop\.ini|.*_\$folder\$", re.IGNORECASE)
_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class File:
    """One file on any filesystem. `name` is its path below the directory that was given."""

    filesystem: pafs.FileSystem
    path: str
    size: int
    name: str
    scheme: str = ""
    modified: int | None = None  # in nanoseconds

    def __str__(self) -> str:
        return redacted(self.path if "://" in self.path else self.scheme + self.path)

    def open(self) -> pa.NativeFile:
        try:
            return self.filesystem.open_input_file(self.path)
        except OSError as error:
            raise StorageError(
                f"Cannot read {self} ({error}). "
                "A dataset's files must stay in place, and every node must be able to reach them."
            ) from None

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pafs.LocalFileSystem)

    def copy_to(self, location: storage.Location) -> None:
        with self.open() as source, storage.replacing(location) as output:
            shutil.copyfileobj(source, output, 2**20)

    @contextlib.contextmanager
    def open_decompressed(self) -> Iterator[Any]:
        with self.open() as stream:
            start = stream.read(4)
            stream.seek(0)
            codec = next((c for magic, c in _COMPRESSIONS.items() if start.startswith(magic)), None)
            codec = "bz2" if self.path.endswith(".bz2") else codec
            yield stream if codec is None else pa.CompressedInputStream(stream, codec)


def absolute_paths(paths: Paths) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Iterable) or not (given := list(given)):
        raise ArgumentError(f"`paths` must be a file, directory or glob, or a list; got {paths!r}.")
    return [storage.absolute(location, "paths") for location in given]


def find_files(paths: Paths, suffixes: tuple[str, ...] = ()) -> list[File]:
    """In a directory that has files with one of `suffixes`, the others are passed over."""
    found: dict[str, File] = {}
    for location in absolute_paths(paths):
        files = list_files(location, suffixes)
        if not files:
            raise StorageError(f"There is no file at {location}.")
        found.update({str(file): file for file in files})
    return list(found.values())


def list_files(location: str, suffixes: tuple[str, ...] = ()) -> list[File]:
    """In natural order: `part-2` comes before `part-10`."""
    filesystem, path = storage.resolve(location)
    scheme = location.partition("://")[0] + "://" if storage.is_uri(location) else ""
    path = path.rstrip("/") or "/"
    with reported_as(StorageError, f"Cannot list {location}", OSError):
        info = filesystem.get_file_info(path)
        if info.type == pafs.FileType.File:
            return [File(filesystem, path, info.size, info.base_name, scheme, info.mtime_ns)]
        root, pattern = path, None
        if info.type == pafs.FileType.NotFound and (wildcard := _WILDCARD.search(path)):
            root = posixpath.dirname(path[: wildcard.start()])
            pattern = re.compile(glob_translate(posixpath.relpath(path, root)))
        list_under = functools.partial(pafs.FileSelector, allow_not_found=True)
        deep = pattern is None or "**" in path or "/" in posixpath.relpath(path, root)
        infos = filesystem.get_file_info(list_under(root, recursive=deep))
        for info in infos.copy() if pattern and not deep else ():
            if info.type == pafs.FileType.Directory and _matches(info.base_name, pattern):
                infos += filesystem.get_file_info(list_under(info.path, recursive=True))
    files = [
        File(filesystem, i.path, i.size, posixpath.relpath(i.path, root), scheme, i.mtime_ns)
        for i in infos
        if i.type == pafs.FileType.File
    ]
    files = [file for file in files if _is_data(file.name) and _matches(file.name, pattern)]
    if pattern is None:
        files = [file for file in files if _has_suffix(file.name, suffixes)] or files
    return sorted(files, key=lambda file: _natural(file.name))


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
