"""Reads and writes whole files, at a local path or a URI."""

import contextlib
import os
import posixpath
import re
import uuid

import pyarrow as pa
import pyarrow.fs as pafs

from orcalike.checks import type_name
from orcalike.errors import ArgumentError, StorageError

Location = str | os.PathLike[str]


def is_uri(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def as_text(location: Location, argument: str = "path") -> str:
    if not isinstance(location, str | os.PathLike):
        raise ArgumentError(f"`{argument}` must be a path or a URI, got a {type_name(location)}.")
    return os.fspath(location)


def absolute(location: Location, argument: str = "path") -> str:
    """The same place, whatever the working folder of the process that uses it."""
    text = as_text(location, argument)
    return text if is_uri(text) else os.path.abspath(os.path.expanduser(text))


def redacted(text: object) -> str:
    """The text without the passwords and signed queries of any URI in it."""
    hidden = re.sub(r"(://[^/:@\s]*):[^@\s]*@", r"\1:***@", str(text))
    return re.sub(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*", r"\1?***", hidden)


def resolve(location: Location) -> tuple[pafs.FileSystem, str]:
    """The filesystem of a path or URI, and the path within it."""
    text = as_text(location)
    if not is_uri(text):
        return pafs.LocalFileSystem(), absolute(text)
    try:
        return pafs.FileSystem.from_uri(text)
    except (pa.ArrowException, OSError) as error:
        raise StorageError(redacted(f"Cannot open {text} ({error}).")) from None


def read_bytes(location: Location) -> bytes:
    filesystem, path = resolve(location)
    try:
        with filesystem.open_input_stream(path, compression=None) as stream:
            return stream.readall()
    except OSError as error:
        raise StorageError(redacted(f"Cannot read {location} ({error}).")) from None


def write_bytes(location: Location, content: bytes) -> None:
    """Replaces the file in one move, so that a failed write leaves the old one whole."""
    filesystem, path = resolve(location)
    folder, name = posixpath.split(path)
    draft = posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        filesystem.create_dir(folder)
        with filesystem.open_output_stream(draft, compression=None) as stream:
            stream.write(content)
        filesystem.move(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            filesystem.delete_file(draft)
        raise StorageError(redacted(f"Cannot write {location} ({error}).")) from None
