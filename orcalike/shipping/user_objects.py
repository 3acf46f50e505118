"""Looks into the user's own functions, classes and objects, by paths such as `tracker.count`."""

import collections
import contextlib
import datetime
import functools
import numbers
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from orcalike.shipping.serialization import is_users
from orcalike.utils.checks import global_names

# Besides lists, tuples and dicts. A checkpoint can hold all of these.
_COLLECTIONS = (set, frozenset, collections.deque)
MAPPINGS = (dict, collections.Counter, collections.OrderedDict)
FACTORIES = (int, float, list, dict, set)  # of a defaultdict
TIMES = (datetime.datetime, datetime.date, datetime.timedelta)


class Slot(NamedTuple):
    """An attribute, or an outer variable of a function. `owner` is what has it."""

    path: str
    owner: Any
    value: Any


def is_plain(value: Any) -> bool:
    """Whether it is data, with no code in it."""
    has_plain_default = (
        type(value) is collections.defaultdict and value.default_factory in FACTORIES
    )
    if has_plain_default or type(value) in MAPPINGS:
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple, *_COLLECTIONS):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray):
        return value.dtype != object
    is_number = isinstance(value, int | float | np.integer | np.floating | np.bool_)
    return value is None or is_number or isinstance(value, str | bytes) or type(value) in TIMES


def has_slots(value: object) -> bool:
    if isinstance(value, types.MethodType | functools.partial | types.SimpleNamespace):
        return True
    if isinstance(value, type | types.FunctionType):
        return is_users(value)
    is_container = isinstance(value, dict | list | tuple | set | numbers.Number | np.ndarray)
    return not is_container and hasattr(value, "__dict__") and is_users(type(value))


def slots_in(root: object, enters: Callable[[Slot], bool] = lambda _: True) -> Iterator[Slot]:
    """Those of `root`, nearest first, and those of the user's objects in them that it `enters`."""
    queue = collections.deque([("", root)])
    seen = {id(root)}
    while queue:
        prefix, owner = queue.popleft()
        for name, value in _variables_of(owner).items():
            slot = Slot(prefix + name, owner, value)
            yield slot
            if id(value) not in seen and has_slots(value) and enters(slot):
                seen.add(id(value))
                queue.append((f"{slot.path}.", value))


def set_slot(owner: Any, name: str, value: Any) -> None:
    """A container is filled in place, because the user may hold it too."""
    current: Any = _variables_of(owner).get(name)
    if current is value:
        return
    if type(current) is type(value) and isinstance(current, list):
        current[:] = value
    elif type(current) is type(value) and isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, collections.deque) and isinstance(value, collections.deque):
        current.clear()
        current.extend(value)
    elif isinstance(owner, types.FunctionType) and name in owner.__code__.co_freevars:
        _cells_of(owner)[name].cell_contents = value
    elif isinstance(owner, types.FunctionType):
        owner.__globals__[name] = value
    elif isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value


def _variables_of(owner: Any) -> dict[str, Any]:
    if isinstance(owner, types.MethodType):
        return {"__self__": owner.__self__, "__func__": owner.__func__}
    if isinstance(owner, functools.partial):
        positional = {f"args[{number}]": value for number, value in enumerate(owner.args)}
        return {"func": owner.func, **positional, **owner.keywords}
    if isinstance(owner, types.FunctionType):
        return _outer_variables(owner)
    if isinstance(owner, type):
        bases = [base for base in reversed(owner.__mro__) if is_users(base)]
        members = {name: value for base in bases for name, value in vars(base).items()}
        return {name: value for name, value in members.items() if not _is_pythons(name, value)}
    return {**vars(owner), "__class__": type(owner)}


def _is_pythons(name: str, value: object) -> bool:
    return name.startswith(("__", "_abc_")) and not isinstance(value, types.FunctionType)


def _outer_variables(function: types.FunctionType) -> dict[str, Any]:
    names = global_names(function.__code__)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in _cells_of(function).items():
        with contextlib.suppress(ValueError):  # a cell that is not filled yet
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if not name.startswith("__")}


def _cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
