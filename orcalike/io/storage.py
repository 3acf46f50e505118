"""Reads and writes files, at a local path or a URI."""

import contextlib
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import pyarrow.fs as pafs
import tenacity

from orcalike.errors import ArgumentError, StorageError, reported_as
from orcalike.utils.checks import type_name

Location = str | os.PathLike[str]

HOME_VARIABLE = "ORCALIKE_HOME"

# Every other scheme is left to fsspec.
_ARROW_SCHEMES = ("file", "s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")
_OUTAGE_S = 60
_PASSING = re.compile(
    "NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|UNAVAILABLE"
)
# Tries again while a remote store is unreachable or busy.
_patient = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: bool(_PASSING.search(str(error)))),
    wait=tenacity.wait_exponential(0.5, max=8),
    stop=tenacity.stop_before_delay(_OUTAGE_S),
    reraise=True,
)


def is_uri(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def as_text(location: Location, argument: str = "path") -> str:
    if not isinstance(location, str | os.PathLike):
        raise ArgumentError(f"`{argument}` must be a path or a URI, got a {type_name(location)}.")
    return os.fspath(location)


def absolute(location: Location, argument: str = "path") -> str:
    """The same place, whatever the working directory of the process that uses it."""
    text = as_text(location, argument)
    return text if is_uri(text) else os.path.abspath(os.path.expanduser(text))


def home() -> Path:
    """Returns the default directory of the catalog, runs, jobs and searches."""
    return Path(local_path(os.environ.get(HOME_VARIABLE) or "~/.orcalike", HOME_VARIABLE))


def local_path(location: Location, argument: str) -> str:
    if is_uri(path := absolute(location, argument)):
        raise ArgumentError(f"`{argument}` must be on a local disk, not a URI.")
    return path


def without_query(location: str) -> tuple[str, str]:
    """Returns a path or URI without its query, and the query with its question mark."""
    base = location.partition("?")[0] if is_uri(location) else location
    return base, location[len(base) :]


def join(folder: str, name: str) -> str:
    base, query = without_query(folder)
    return posixpath.join(base, name) + query


def resolve(location: Location) -> tuple[pafs.FileSystem, str]:
    """The filesystem of a path or URI, and the path within it."""
    text = absolute(location)
    if not is_uri(text):
        return pafs.LocalFileSystem(), text
    with reported_as(StorageError, f"Cannot open {text}", ImportError, OSError, ValueError):
        if text.partition("://")[0] in _ARROW_SCHEMES:
            return pafs.FileSystem.from_uri(text)
        filesystem, path = fsspec.url_to_fs(text)
        return pafs.PyFileSystem(pafs.FSSpecHandler(filesystem)), path


def check_writable(folder: str, argument: str) -> None:
    probe = join(folder, f".orcalike-{uuid.uuid4().hex}")
    try:
        write_bytes(probe, b"\0")
    except StorageError as error:
        raise StorageError(
            f"`{argument}` is not a directory that can be written. {error}"
        ) from None
    delete_file(probe)


@_patient
def names_in(folder: str) -> list[str]:
    filesystem, path = resolve(folder)
    with reported_as(StorageError, f"Cannot list {folder}", OSError):
        infos = filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True))
    return [info.base_name for info in infos]


def is_folder(location: str) -> bool:
    filesystem, path = resolve(location)
    return filesystem.get_file_info(path).type == pafs.FileType.Directory


def delete_file(location: str) -> None:
    filesystem, path = resolve(location)
    with contextlib.suppress(FileNotFoundError):
        filesystem.delete_file(path)


def delete_folder(folder: str) -> None:
    filesystem, path = resolve(folder)
    with contextlib.suppress(FileNotFoundError):
        filesystem.delete_dir(path)


@_patient
def read_bytes(location: Location) -> bytes:
    filesystem, path = resolve(location)
    failing = reported_as(StorageError, f"Cannot read {location}", OSError)
    with failing, filesystem.open_input_stream(path, compression=None) as stream:
        return stream.readall()


@_patient
def write_bytes(location: Location, content: bytes) -> None:
    with replacing(location) as stream:
        stream.write(content)


def copy_into(folder: str, source: Path, *, last: tuple[str, ...]) -> None:
    """Copies a local directory's files, those named in `last` at the end, and deletes none."""
    for file in sorted(filter(Path.is_file, source.rglob("*")), key=lambda f: f.name in last):
        write_bytes(join(folder, file.relative_to(source).as_posix()), file.read_bytes())


def replace_folder(folder: str, source: Path, *, last: str) -> None:
    """Copies a local directory. The file `last`, by which readers know it, is written last."""
    filesystem, path = resolve(folder)
    if not isinstance(filesystem, pafs.LocalFileSystem):  # only a disk renames in one move
        return copy_into(folder, source, last=(last,))
    draft, old = _draft_of(path), _draft_of(path)
    failing = reported_as(StorageError, f"Cannot write {folder}", OSError)
    with failing, contextlib.ExitStack() as end:
        end.callback(delete_folder, draft)
        copy_into(draft, source, last=(last,))
        if os.path.exists(path):
            os.rename(path, old)
        os.rename(draft, path)
        return delete_folder(old)


def _draft_of(path: str) -> str:
    folder, name = posixpath.split(path.rstrip("/"))
    return posixpath.join(folder, f".{name[:100]}.{uuid.uuid4().hex[:8]}.tmp")


@contextlib.contextmanager
def replacing(location: Location) -> Iterator[Any]:
    """A stream that replaces the file in one move, so that a failure leaves the old one whole."""
    filesystem, path = resolve(location)
    folder, draft = posixpath.dirname(path), _draft_of(path)
    with reported_as(StorageError, f"Cannot write {location}", OSError):
        try:
            if filesystem.get_file_info(folder).type != pafs.FileType.Directory:
                filesystem.create_dir(folder)
            with filesystem.open_output_stream(draft, compression=None) as stream:
                yield stream
            filesystem.move(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                filesystem.delete_file(draft)
            raise
