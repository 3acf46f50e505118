"""Tries again while a remote store is unreachable or busy."""

import io
import re
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa
import tenacity

from orcalike.utils.checks import is_instance

T = TypeVar("T")

# What the clients of remote stores raise.
STORE_ERRORS = (OSError, pa.ArrowNotImplementedError)

_OUTAGE_S = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Arrow has one class for all failures, so only their words tell them apart.
_PASSING = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|AWS Error \w+ \(HTTP status (429|50[0234])\)"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
    r"|Azure Error: \[\w*\] (408|429|50[0234]) |Fail to get a new connection"
    r"|Error while (sending request|reading from network socket)|Connection (was )?closed"
)


def patiently(operation: Callable[[], T]) -> T:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_passing),
        wait=tenacity.wait_exponential(0.5, max=8),
        stop=tenacity.stop_before_delay(_OUTAGE_S),
        reraise=True,
    )
    try:
        return retrying(operation)
    except Exception as error:
        if _is_aiohttps(error, "ClientError"):
            raise OSError(str(error)) from None
        raise


def _is_passing(error: Any) -> bool:
    if _is_aiohttps(error, "ClientResponseError"):
        return error.status in _PASSING_STATUSES
    if _is_aiohttps(error, "ClientConnectorDNSError", "ClientSSLError"):
        return False
    return (
        _is_aiohttps(error, "ClientConnectionError", "ClientPayloadError")
        or isinstance(error, ConnectionError | TimeoutError)
        or _PASSING.search(str(error)) is not None
    )


def _is_aiohttps(error: BaseException, *classes: str) -> bool:
    return any(is_instance(error, "aiohttp", name) for name in classes)


class ResumingReader(io.RawIOBase):
    """A remote file that goes on from where it was after an outage.

    Args:
        opener: Opens the file.
        run: Runs an operation, again if need be, and reports its failure.
    """

    def __init__(
        self, opener: Callable[[], pa.NativeFile], run: Callable[[Callable[[], Any]], Any]
    ) -> None:
        self._opener, self._run, self._position = opener, run, 0
        self._stream: pa.NativeFile | None = None
        self._size: int | None = None
        run(self._opened)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max((self._size or 0) - self._position, 0)
        wanted = left if size < 0 else min(size, left)
        content = self._run(lambda: self._read(wanted)) if wanted else b""
        self._position += wanted
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()
        super().close()

    def _opened(self) -> pa.NativeFile:
        if self._stream is None:
            stream = self._opener()
            if self._size not in (None, size := stream.size()):
                raise OSError("it has changed while it was being read")
            self._stream, self._size = stream, size
        return self._stream

    def _read(self, size: int) -> bytes:
        stream, self._stream = self._opened(), None  # one that has failed is not used again
        if stream.tell() != self._position:
            stream.seek(self._position)
        if len(content := stream.read(size)) < size:
            raise ConnectionError("the store sent only a part of it")
        self._stream = stream
        return content
