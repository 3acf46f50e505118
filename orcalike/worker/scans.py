"""Reads a variable once for both its checksum and its finiteness, and not again while unchanged.

TensorFlow never changes a buffer that a tensor still holds, but gives the variable a new one. A
scan that holds its tensor can therefore tell from an address whether it is still true.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from orcalike.model.variables import view
from orcalike.utils.lazy_tf import Variable

_PIECE_BYTES = 2**18  # which stays in the processor's cache from the first look to the second
_CHECKSUM_BITS = 52  # since workers compare them as floats


@dataclass(frozen=True)
class Scan:
    """What one reading of a variable has shown."""

    checksum: int
    is_finite: bool


class Scans:
    """The scans of one model's variables, as far as they have not been forgotten."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[np.ndarray, Scan]] = {}

    def forget(self, *, apart_from: Iterable[Variable] = ()) -> None:
        self._known = {id(x): self._known[id(x)] for x in apart_from if id(x) in self._known}

    def of(self, variable: Variable) -> Scan:
        value = view(variable)
        held, known = self._known.get(id(variable), (None, None))
        if known and held is not None and np.may_share_memory(held, value):
            return known
        found = scan(value)
        # Each reading is a copy on a GPU, and after a sparse update. Holding that has no use.
        if np.may_share_memory(value, view(variable)):
            self._known[id(variable)] = value, found
        return found


def scan(value: np.ndarray) -> Scan:
    digest = xxhash.xxh3_64()
    is_finite = True
    if value.dtype == object:
        value = np.frombuffer(repr(value.tolist()).encode(), np.uint8)
    flat = np.ascontiguousarray(value).reshape(-1)
    length = _PIECE_BYTES // value.itemsize
    for start in range(0, len(flat), length):
        piece = flat[start : start + length]
        digest.update(piece.view(np.uint8).data)
        is_finite = is_finite and bool(np.isfinite(piece).all())
    return Scan(digest.intdigest() % 2**_CHECKSUM_BITS, is_finite)


def checksum(variable: Variable) -> int:
    return scan(view(variable)).checksum
