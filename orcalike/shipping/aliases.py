"""Finds what a callback and the model share. A worker gets two copies of it, one for each.

That is harmless while both only read it, so a worker watches whether the callback changes its own.
"""

import dis
import numbers
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from orcalike.errors import ShippingError
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.shipping.captures import reachable
from orcalike.shipping.serialization import is_users
from orcalike.utils.lazy_tf import Callback, Model

Named = list[tuple[str, Any]]

_CONTAINERS = (dict, list, set, np.ndarray, types.SimpleNamespace)


def shared_objects(callbacks: list[Callback], get_model: Callable[[], Model], config: Any) -> Named:
    """Returns those that can be changed. `config` is the user's own; the model has a copy."""
    roots: Named = [(f"callbacks[{number}]", one) for number, one in enumerate(callbacks)]
    of_callbacks = list(reachable(roots, _may_hold_users_objects))
    hooks = _users_functions(of_callbacks)
    if not hooks:
        return []
    model = get_model()
    layers = keras_api_of(model).layers(model)
    parts: Named = [("model", part) for layer in layers for part in (vars(layer), type(layer))]
    of_model = list(reachable(parts, _may_hold_users_objects))
    _refuse_shared_variables(hooks, _users_functions(of_model))
    if config and any(type(x) is dict and x.keys() == config.keys() for _, x in of_model):
        of_model += reachable([("config", config)], _may_hold_users_objects)
    held = {id(value) for _, value in of_model}
    return [(path, x) for path, x in of_callbacks if id(x) in held and _can_change(x)]


class SharedObjects:
    """The callbacks' copies of the shared objects, on a worker."""

    def __init__(self, named: Named) -> None:
        self._named = named
        self.accept()

    def accept(self) -> None:
        self._contents = [_content(value) for _, value in self._named]

    def check_unchanged(self) -> None:
        for (name, value), before in zip(self._named, self._contents, strict=True):
            if _content(value) != before:
                raise _copied_apart(name)


def _copied_apart(name: str) -> ShippingError:
    return ShippingError(
        f"A callback changes `{name}`, which the model also uses. On a worker each has a copy of "
        "its own, so the model would not see the change. Keep the value in a variable of the "
        "model: write `model.beta = keras.Variable(0.0, trainable=False)` in `model_creator`, and "
        "`self.model.beta.assign(...)` in the callback."
    )


def _refuse_shared_variables(hooks: list[Any], of_model: list[Any]) -> None:
    """A `global` or `nonlocal` variable is no object that a worker could watch."""
    read = {place for one in of_model if one not in hooks for place in _variables(one, "LOAD")}
    for place in (place for hook in hooks for place in _variables(hook, "STORE")):
        if place in read:
            raise _copied_apart(place[1])


def _variables(function: Any, access: str) -> Iterator[tuple[object, str]]:
    """The module or the cell, and the name, of each outer variable that it loads or stores."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for instruction in dis.get_instructions(function.__code__):
        if instruction.opname == f"{access}_GLOBAL":
            yield function.__module__, instruction.argval
        elif instruction.opname == f"{access}_DEREF" and instruction.argval in cells:
            yield id(cells[instruction.argval]), instruction.argval


def _users_functions(named: Named) -> list[Any]:
    return [x for _, x in named if isinstance(x, types.FunctionType) and is_users(x)]


def _may_hold_users_objects(value: object) -> bool:
    if isinstance(value, type | types.FunctionType):
        return is_users(value)
    kind = type(value)
    is_plain = kind.__module__ in ("builtins", "collections", "functools", "types")
    return is_plain or is_of_keras(kind) or is_users(kind)


def _can_change(value: object) -> bool:
    is_instance = not isinstance(value, type) and hasattr(value, "__dict__")
    return isinstance(value, _CONTAINERS) or (is_instance and is_users(type(value)))


def _content(value: Any) -> object:
    """Without what is inside its parts, since those are shared too."""
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, set):
        return set(value)
    items = dict(enumerate(value)) if isinstance(value, list) else value
    items = items if isinstance(items, dict) else vars(value)
    plain = str | numbers.Number | np.generic
    return [(key, x if isinstance(x, plain) else id(x)) for key, x in items.items()]
