"""Read-only memory maps of files, whose pages a process gives back once it has read them."""

import mmap
import weakref
from typing import IO, Any

import numpy as np

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def map_file(file: IO[bytes]) -> memoryview:
    """The view outlives the file's closing and its removal."""
    _maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return memoryview(mapped)


def is_mapped(array: np.ndarray) -> bool:
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(getattr(base, "obj", None), mmap.mmap)


def release_pages() -> None:
    """They are read from the file again when they are next needed."""
    for mapped in list(_maps):
        mapped.madvise(mmap.MADV_DONTNEED)
