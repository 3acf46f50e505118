"""Values that are arranged in lists, tuples and dicts, as a model's inputs are."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def map_leaves(function: Callable[..., Any], structure: Any, *others: Any) -> Any:
    """Like `tf.nest.map_structure`, but it keeps a dict's order and leaves `None` alone."""
    if structure is None:
        return None
    if isinstance(structure, Mapping):
        return {
            key: map_leaves(function, value, *(other[key] for other in others))
            for key, value in structure.items()
        }
    if isinstance(structure, list | tuple):
        mapped = [map_leaves(function, *group) for group in zip(structure, *others, strict=True)]
        if hasattr(structure, "_fields"):
            return type(structure)(*mapped)
        return tuple(mapped) if isinstance(structure, tuple) else mapped
    return function(structure, *others)


def named_leaves(structure: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves in the order of `map_leaves`, each with its dict key where it has one."""
    if isinstance(structure, Mapping):
        for key, value in structure.items():
            yield from named_leaves(value, str(key))
    elif isinstance(structure, list | tuple):
        for index, value in enumerate(structure):
            yield from named_leaves(value, name and f"{name}_{index}")
    elif structure is not None:
        yield name, structure


def leaves(structure: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(structure)]


def layout_of(structure: Any) -> Any:
    positions = iter(range(len(leaves(structure))))
    return map_leaves(lambda _: next(positions), structure)
