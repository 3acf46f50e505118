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
