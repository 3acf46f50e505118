"""Digests of the user's values and code, which are the same in every run of a program."""

import collections
import enum
import inspect
import numbers
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from orcalike.cluster.user_objects import TIMES, Slot, has_slots, slots_in
from orcalike.model.keras_api import KERAS_PACKAGES
from orcalike.utils.checks import is_instance
from orcalike.utils.redaction import is_secret


def digest(value: object) -> str:
    """A library's object counts by its class alone, since its insides may differ from run to run.

    A text that is named like a secret does not count. It may be renewed, and could be guessed.
    """
    return _digest(value, frozenset())


def digests_by_path(root: object, entered: frozenset[int] = frozenset()) -> dict[str, str]:
    """One for each part of an object or a function of the user's."""
    parts = {"": root, **{slot.path: slot.value for slot in slots_in(root, _is_no_model)}}
    return {
        path: _digest(_own_part(value) if has_slots(value) else value, entered)
        for path, value in parts.items()
        if not is_secret(path, value)
    }


def _is_no_model(slot: Slot) -> bool:
    return not any(is_instance(slot.value, package, "layers.Layer") for package in KERAS_PACKAGES)


def _own_part(value: Any) -> object:
    """Without its slots."""
    if isinstance(value, types.FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__
    return _name_of(value)


def _digest(value: object, entered: frozenset[int]) -> str:
    total = xxhash.xxh3_64()
    for part in _parts(value, entered):
        total.update(part.encode(errors="replace") if isinstance(part, str) else part)
        total.update(b"\0")
    return total.hexdigest()


def _parts(value: Any, entered: frozenset[int]) -> Iterator[Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        # Each start of a job has another working directory.
        yield repr(os.fspath(value)).replace(os.getcwd() + os.sep, "").replace(os.getcwd(), "")
    elif isinstance(value, (bytes, numbers.Number, enum.Enum, range, *TIMES)):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield repr((value.shape, value.dtype))
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif id(value) not in entered:
        yield from _parts_of_object(value, entered | {id(value)})


def _parts_of_object(value: Any, entered: frozenset[int]) -> Iterator[Any]:
    if isinstance(value, Mapping):
        items = ((key, item) for key, item in value.items() if not is_secret(key, item))
        yield from sorted(_digest(item, entered) for item in items)
    elif isinstance(value, set | frozenset):
        yield from sorted(_digest(item, entered) for item in value)
    elif isinstance(value, list | tuple | collections.deque):
        yield from (_digest(item, entered) for item in value)
    elif isinstance(value, np.ndarray):
        yield _digest(value.tolist(), entered)
    elif is_instance(value, "pandas", "DataFrame"):
        yield _digest(list(value.items()), entered)
    elif is_instance(value, "pandas", "Series"):
        yield _digest([value.index.to_numpy(), value.to_numpy()], entered)
    elif isinstance(value, types.CodeType):
        yield value.co_code
        yield _digest([value.co_consts, value.co_names], entered)
    elif has_slots(value):
        yield _digest(digests_by_path(value, entered), entered)
    else:
        yield _name_of(value)


def _name_of(value: object) -> str:
    is_named = isinstance(value, types.ModuleType | type) or inspect.isroutine(value)
    return getattr(value if is_named else type(value), "__name__", "")
