"""Local paths for remote files, which are fetched on demand into a bounded cache."""

import contextlib
import os
import posixpath
import shutil
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import cachetools

from orcalike.errors import ArgumentError
from orcalike.io import locations
from orcalike.io.files import File
from orcalike.utils.checks import format_bytes


class LocalPaths(Sequence[str], contextlib.AbstractContextManager["LocalPaths"]):
    """A sequence of local paths, whose remote files are fetched into a cache on demand.

    The cache is deleted by `close`, at the end of a `with` block, or with this object.
    """

    def __init__(self, files: list[File], max_bytes: int, parent: str | None) -> None:
        for file in files:
            if not file.is_local and file.size > max_bytes:
                raise ArgumentError(
                    f"{file} has {format_bytes(file.size)}, and `cache_size` is "
                    f"{format_bytes(max_bytes)}. Raise it."
                )
        self._files, self._max_bytes, self._parent = files, max_bytes, parent
        self._held: cachetools.LRUCache[int, int] = cachetools.LRUCache(max_bytes, int)  # sizes
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LocalPaths(self._files[index], self._max_bytes, self._parent)
        number = range(len(self))[index]
        if self._files[number].is_local:
            return self._files[number].path
        with self._lock:
            return self._fetch(number)

    def close(self) -> None:
        with self._lock:
            if self._folder is not None:
                self._folder.cleanup()
            self._held.clear()
            self._folder = None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalPaths, (self._files, self._max_bytes, self._parent)

    def _fetch(self, number: int) -> str:
        file = self._files[number]
        if self._folder is None:
            if self._parent is not None:
                os.makedirs(self._parent, exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(prefix="orcalike-", dir=self._parent)
        # Code often reads a label from the name of a file or of its directory.
        parts = posixpath.normpath(locations.without_query(file.path)[0]).split("/")
        tail = [part for part in parts[-2:] if part != ".."]
        path = os.path.join(self._folder.name, str(number), *tail)
        if self._held.get(number) is None:
            while self._held.currsize + file.size > self._max_bytes:
                shutil.rmtree(os.path.join(self._folder.name, str(self._held.popitem()[0])))
            file.copy_to(path)
            self._held[number] = file.size
        return path
