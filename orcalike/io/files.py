"""One file that is to be read, on any filesystem."""

import contextlib
import functools
import io
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from orcalike.errors import StorageError
from orcalike.io import filesystems, locations, storage
from orcalike.io.retries import STORE_ERRORS, ResumingReader, patiently
from orcalike.utils.redaction import redacted

T = TypeVar("T")

_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_BUFFER_BYTES = 2**20  # each read of a remote file is a request


@dataclass(frozen=True)
class File:
    """A file. As text it has its secrets hidden, so that text is only for messages.

    Attributes:
        path: Its path within `filesystem`.
        name: Its path below the directory that was given.
        location: Its whole path or URI, with the login and options that reach it.
        modified: A time in nanoseconds.
    """

    filesystem: pafs.FileSystem
    path: str = field(repr=False)
    size: int
    name: str = field(repr=False)
    location: str = field(repr=False)
    modified: int | None = None

    def __str__(self) -> str:
        return redacted(self.address)

    @property
    def address(self) -> str:
        """Its path or URI for the user's code."""
        return locations.without_access(self.location)

    @property
    def identity(self) -> str:
        return self.path if self.is_local else self.location

    @property
    def is_local(self) -> bool:
        return filesystems.is_local(self.filesystem)

    def open(self) -> IO[bytes]:
        opener = functools.partial(self.filesystem.open_input_file, self.path)
        stream: Any = self._run(opener) if self.is_local else ResumingReader(opener, self._run)
        return stream

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def copy_to(self, location: locations.Location) -> None:
        with self.open() as source, storage.replacing(location) as output:
            shutil.copyfileobj(source, output, 8 * _BUFFER_BYTES)

    @contextlib.contextmanager
    def open_decompressed(self) -> Iterator[Any]:
        with self.open() as raw:
            stream = raw if self.is_local else io.BufferedReader(raw, _BUFFER_BYTES)  # type: ignore[type-var]
            codec = self._compression(stream)
            yield stream if codec is None else pa.CompressedInputStream(stream, codec)

    def can_be_read_in_parts(self) -> bool:
        if locations.scheme_of(self.location) in locations.WEB_SCHEMES:  # each might fetch it all
            return False
        with self.open() as stream:
            return self._compression(stream) is None

    def _compression(self, stream: IO[bytes]) -> str | None:
        if locations.without_query(self.location)[0].endswith(".bz2"):
            return "bz2"
        start = stream.read(4)
        stream.seek(0)
        return next(
            (name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None
        )

    def _run(self, operation: Callable[[], T]) -> T:
        try:
            return operation() if self.is_local else patiently(operation)
        except STORE_ERRORS as error:
            raise StorageError(
                f"Cannot read {self} ({error}). "
                "A dataset's files must stay in place, and every node must be able to reach them."
            ) from None
