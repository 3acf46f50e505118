"""Messages that hold some rows of several arrays, and their form in one vector of numbers."""

import math
import pickle
from collections.abc import Sequence

import numpy as np

_WORD = 8  # bytes
_ALIGNMENT = 64  # without which TensorFlow copies what Python returns
_FEWEST_WORDS = 64


class Part:
    """Some rows of an array, or all. They are copied only to where they are needed."""

    def __init__(self, array: np.ndarray, rows: np.ndarray | None = None) -> None:
        self.array = array
        self._rows = rows

    def __len__(self) -> int:
        return len(self.array if self._rows is None else self._rows)

    @property
    def is_text(self) -> bool:
        return self.array.dtype.hasobject

    def copy_to(self, target: np.ndarray) -> None:
        if self._rows is None:
            target[:] = self.array
        else:  # with the default mode, NumPy would write to a buffer first
            np.take(self.array, self._rows, 0, target, mode="clip")

    def values(self) -> np.ndarray:
        return self.array if self._rows is None else self.array.take(self._rows, 0)

    def as_numbers(self) -> "Part":
        return Part(np.frombuffer(pickle.dumps(self.values()), np.uint8)) if self.is_text else self

    def like_numbers(self) -> np.ndarray:
        """No rows, of the type that `as_numbers` gives."""
        return np.empty(0, np.uint8) if self.is_text else self.array[:0]

    def from_numbers(self, numbers: np.ndarray) -> "Part":
        """For another worker's part of this kind."""
        return Part(pickle.loads(numbers.data) if self.is_text else numbers)


Message = list[Part]


def words_for(message: Message) -> int:
    return len(message) + sum(_words_in(len(part), part.array) for part in message)


def packed(messages: Sequence[Message], longest: int) -> np.ndarray:
    """A row for each: the length of each part, and then the parts. It must hold only numbers."""
    # Rounded up by an eighth at most, since each new length has a cost to set up.
    unit = max(1 << max(longest.bit_length() - 4, 0), _FEWEST_WORDS)
    matrix = new_rows(len(messages), np.empty((0, longest + unit - longest % unit), np.int64))
    for message, words in zip(messages, matrix, strict=True):
        start = len(message)
        words[:start] = [len(part) for part in message]
        for part in message:
            part.copy_to(_view(words, start, len(part), part.array))
            start += _words_in(len(part), part.array)
        words[start:] = 0
    return matrix


def unpacked(words: np.ndarray, likes: Message) -> Message:
    start = len(likes)
    parts = []
    for rows, like in zip(words[:start].tolist(), likes, strict=True):
        numbers = _view(words, start, rows, like.like_numbers())
        start += _words_in(rows, numbers)
        parts.append(like.from_numbers(numbers))
    return parts


def joined(parts: Sequence[Part]) -> np.ndarray:
    whole = new_rows(sum(map(len, parts)), parts[0].array)
    start = 0
    for part in parts:
        part.copy_to(whole[start : start + len(part)])
        start += len(part)
    return whole


def new_rows(count: int, like: np.ndarray) -> np.ndarray:
    shape = (count, *like.shape[1:])
    if like.dtype.hasobject:
        return np.empty(shape, object)
    memory = np.empty(count * row_bytes(like) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, like.dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def row_bytes(like: np.ndarray) -> int:
    return like.itemsize * math.prod(like.shape[1:])


def _words_in(rows: int, like: np.ndarray) -> int:
    return -(-rows * row_bytes(like) // _WORD)


def _view(words: np.ndarray, start: int, rows: int, like: np.ndarray) -> np.ndarray:
    return np.ndarray((rows, *like.shape[1:]), like.dtype, words, start * _WORD)
