"""Takes a value apart into a small pickle and the bytes of its arrays, and puts it together again.

It is put together in a scratch file, and read through a memory map. A new commit must be whole
before the old one may go, so in memory the driver would need room for two. The file has no name,
and the kernel removes it with its last array.
"""

import io
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from orcalike.cluster.settings import running_context
from orcalike.errors import StorageError
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.mapped_files import map_file

T = TypeVar("T")
CHUNK_BYTES = 32 * 2**20  # Ray stores chunks of a quarter of this several times as slowly
_ALIGNMENT = 64

Chunk = tuple[tuple[int, np.ndarray], ...]  # offsets, each with the bytes that belong there


@dataclass(frozen=True)
class Outline:
    """A value that is pickled without the content of its arrays, and the sizes of those."""

    pickled: bytes
    sizes: list[int]

    @property
    def offsets(self) -> list[int]:
        """Where each array starts, and then where the last one ends."""
        return [0, *itertools.accumulate(-(-n // _ALIGNMENT) * _ALIGNMENT for n in self.sizes)]


def taken_apart(value: Any) -> tuple[Outline, list[Chunk]]:
    """The chunks are views of the arrays."""
    output = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(output, protocol=5, buffer_callback=buffers.append).dump(value)
    contents = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    outline = Outline(output.getvalue(), list(map(len, contents)))
    pieces = (
        (offset + start, content[start : start + CHUNK_BYTES])
        for offset, content in zip(outline.offsets, contents, strict=False)
        for start in range(0, len(content), CHUNK_BYTES)
    )
    return outline, list(grouped_by_size(pieces, CHUNK_BYTES, lambda piece: len(piece[1])))


def in_scratch_file(values: Iterable[T]) -> list[T]:
    """Only one of them need be in memory at a time."""
    file = ScratchFile()
    places = []
    for value in values:
        outline, chunks = taken_apart(value)
        start = file.reserved(outline)
        file.fill(start, chunks)
        places.append((start, outline))
    return file.opened(places)


class ScratchFile:
    """Takes the chunks of some values in any order, and then gives the values."""

    def __init__(self) -> None:
        context = running_context()
        self._folder = context.scratch.path if context else tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)
        self._length = 0

    def reserved(self, outline: Outline) -> int:
        """Returns where that value starts."""
        start = self._length
        self._length += outline.offsets[-1]
        return start

    def fill(self, start: int, chunks: Iterable[Chunk]) -> None:
        for offset, content in itertools.chain.from_iterable(chunks):
            try:
                while len(content):
                    written = os.pwrite(self._file.fileno(), content.data, start + offset)
                    offset += written
                    content = content[written:]
            except OSError as error:
                raise StorageError(
                    f"Cannot keep the model's state in {self._folder} ({error.strerror}). It needs "
                    "room for three copies. Free some space, or choose a larger disk with "
                    "`orcalike.init(scratch_dir=...)`."
                ) from None

    def opened(self, places: Iterable[tuple[int, Outline]]) -> list[Any]:
        self._file.truncate(max(self._length, 1))
        whole = map_file(self._file)
        self._close()
        return [_put_together(outline, whole[start:]) for start, outline in places]


def _put_together(outline: Outline, content: memoryview) -> Any:
    places = zip(outline.offsets, outline.sizes, strict=False)
    return pickle.loads(outline.pickled, buffers=[content[at : at + n] for at, n in places])


class _Pickler(pickle.Pickler):
    """NumPy would put a type that it does not know, such as bfloat16, inside the pickle."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind == "V" and value.ndim:
            return np.ndarray.view, (value.view(np.uint8), value.dtype)
        return NotImplemented
