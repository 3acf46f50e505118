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

from orcalike.patches.keras.keras3 import KERAS_PACKAGES
from orcalike.shipping.user_objects import TIMES, Slot, has_slots, slots_in
from orcalike.utils.checks import is_instance
from orcalike.utils.redaction import is_secret

# The digests so far, by the id of their object, which is held so that no other gets that id.
_Known = dict[int, tuple[object, str]]


def digest(value: object) -> str:
    """A library's object counts by its class alone, since its insides may differ from run to run.

    A text that is named like a secret does not count. It may be renewed, and could be guessed.
    """
    return _digest(value, {})


def digests_by_path(root: object, known: _Known | None = None) -> dict[str, str]:
    """One for each part of an object or a function of the user's."""
    known = {} if known is None else known
    parts = {"": root, **{slot.path: slot.value for slot in slots_in(root, _is_no_model)}}
    return {
        path: _digest(_own_part(value) if has_slots(value) else value, known)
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


def _digest(value: object, known: _Known) -> str:
    if id(value) in known:
        return known[id(value)][1]
    known[id(value)] = value, ""  # for an object that holds itself
    total = xxhash.xxh3_64()
    for part in _parts(value, known):
        total.update(part.encode(errors="replace") if isinstance(part, str) else part)
        total.update(b"\0")
    known[id(value)] = value, total.hexdigest()
    return known[id(value)][1]


def _parts(value: Any, known: _Known) -> Iterator[Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        # Each start of a job has another working directory.
        text = os.fspath(value)
        yield repr(text.removeprefix(os.getcwd()) if text[:1] == os.sep else text)
    elif isinstance(value, (bytes, numbers.Number, enum.Enum, range, *TIMES)):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield repr((value.shape, value.dtype))
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, Mapping):
        yield "mapping"
        items = ((key, item) for key, item in value.items() if not is_secret(key, item))
        yield from sorted(_digest(item, known) for item in items)
    elif isinstance(value, set | frozenset):
        yield from sorted(_digest(item, known) for item in value)
    elif isinstance(value, list | tuple | collections.deque):
        yield "sequence"
        yield from (_digest(item, known) for item in value)
    elif isinstance(value, np.ndarray):
        yield _digest(value.tolist(), known)
    elif is_instance(value, "pandas", "DataFrame"):
        yield _digest(list(value.items()), known)
    elif is_instance(value, "pandas", "Series"):
        yield _digest([value.index.to_numpy(), value.to_numpy()], known)
    elif isinstance(value, types.CodeType):
        yield value.co_code
        yield _digest([value.co_consts, value.co_names], known)
    elif has_slots(value):
        yield _digest(digests_by_path(value, known), known)
    else:
        yield _name_of(value)


def _name_of(value: object) -> str:
    is_named = isinstance(value, types.ModuleType | type) or inspect.isroutine(value)
    return getattr(value if is_named else type(value), "__name__", "")
