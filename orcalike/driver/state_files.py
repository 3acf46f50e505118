"""Keeps a large state in a scratch file on the driver, and reads it through a memory map.

A new commit must be whole before the old one may go, so in memory the driver would need room for
two. The files have no name, and the kernel removes each with its last array.
"""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

import ray

from orcalike.cluster.context import running_context
from orcalike.cluster.ray_session import fetch
from orcalike.distributed import large_state
from orcalike.distributed.messages import Commit, CommitOutline, CommitPart, Event
from orcalike.errors import DataLost, StorageError
from orcalike.model.state import VARIABLES, ModelState
from orcalike.utils.grouping import grouped_by_size
from orcalike.utils.mapped_files import is_mapped, map_file, release_pages


class _StateFile:
    """Takes pieces in any order, and then gives the value that they belong to."""

    def __init__(self) -> None:
        context = running_context()
        self._folder = context.scratch.path if context else tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)

    def write(self, pieces: Iterable[large_state.Piece]) -> None:
        try:
            for offset, content in pieces:
                while len(content):
                    written = os.pwrite(self._file.fileno(), content.data, offset)
                    offset, content = offset + written, content[written:]
        except OSError as error:
            raise StorageError(
                f"Cannot keep the model's state in {self._folder} ({error.strerror}). It needs "
                "room for three copies. Free some space, or choose a larger disk with "
                "`orcalike.init(scratch_dir=...)`."
            ) from None

    def load(self, pickled: bytes, sizes: list[int]) -> Any:
        offsets = large_state.offsets_of(sizes)
        self._file.truncate(max(offsets[-1], 1))
        whole, places = map_file(self._file), zip(offsets, sizes, strict=False)
        self._close()
        return pickle.loads(pickled, buffers=[whole[at : at + size] for at, size in places])


def on_disk_if_large(state: ModelState) -> ModelState:
    if sum(x.nbytes for x in state.arrays if not is_mapped(x)) < large_state.LARGE_BYTES:
        return state
    (pickled, buffers), file = large_state.taken_apart(state), _StateFile()
    file.write(large_state.pieces_of(buffers))
    return file.load(pickled, list(map(len, buffers)))


def put_variables(state: ModelState) -> list[ray.ObjectRef]:
    """Puts the number of variables of each kind in the object store, and then their arrays."""
    references = [ray.put({name: len(getattr(state, name)) for name in VARIABLES})]
    for arrays in grouped_by_size(state.arrays, large_state.CHUNK_BYTES, lambda x: x.nbytes):
        references.append(ray.put(arrays))
        release_pages()
    return references


class CommitReceiver:
    """Puts the large commits of one command together.

    Attributes:
        has_lost_one: Whether a part has gone with its worker. No later commit then counts.
    """

    def __init__(self) -> None:
        self.has_lost_one = False
        self._file: _StateFile | None = None

    def take(self, event: Event) -> Event | None:
        """Returns a commit once it is whole, and any other event as it is."""
        if self.has_lost_one and isinstance(event, Commit | CommitPart | CommitOutline):
            return None
        if isinstance(event, CommitPart):
            self._file = self._file or _StateFile()
            try:
                while event.chunks:  # popped, so that each is freed once it is in the file
                    self._file.write(fetch(event.chunks.pop(), "a commit"))
            except DataLost:
                self.has_lost_one, self._file = True, None
            return None
        if isinstance(event, CommitOutline):
            assert self._file is not None
            file, self._file = self._file, None
            return file.load(event.pickled, event.sizes)[-1]
        return event
