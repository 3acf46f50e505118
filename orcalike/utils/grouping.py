"""Groups consecutive items by their size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from more_itertools import constrained_batches

T = TypeVar("T")


def grouped_by_size(
    items: Iterable[T], limit: int, size: Callable[[T], int]
) -> Iterator[tuple[T, ...]]:
    """An item that is larger than the limit gets a group of its own."""
    return constrained_batches(items, limit, get_len=size, strict=False)


def widening(columns: int) -> int:
    """How much larger a wide table's blocks should be, since each column has a cost in each."""
    return min(1 + columns // 1000, 16)
