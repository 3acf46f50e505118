"""Finds the classes and functions that Keras must be given to open a model's file."""

import collections
import contextlib
import importlib
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.checks import global_names
from orcalike.utils.lazy_tf import Model

_KNOWN_TO_KERAS = ("keras", "tf_keras", "keras_hub", "keras_rs", "builtins")
_LAMBDA = "<lambda>"


def custom_objects_of(model: Model, config: str) -> dict[str, Any]:
    """By the names that they have in `config`, which is the JSON in the model's file."""
    return {name: found[0] for name, found in definitions_in(model, config).items()}


def definitions_in(model: Model, config: str) -> dict[str, list[Any]]:
    """The same, with all that share a name."""
    return {name: x for name, x in _definitions_of(model).items() if json.dumps(name) in config}


@contextlib.contextmanager
def with_distinct_names(model: Model) -> Iterator[None]:
    """Keras knows a definition by its name alone, and stores a lambda without what it uses."""
    renamed = []
    try:
        for name, found in _definitions_of(model).items():
            for number, one in enumerate(found if len(found) > 1 or name == _LAMBDA else (), 1):
                renamed.append((one, one.__name__))
                one.__name__ = f"{one.__name__.strip('<>')}_{number}"
        yield
    finally:
        for one, name in renamed:
            one.__name__ = name


def globals_of_lambdas(model: Model) -> dict[str, Any]:
    """The numbers that they use, and the names of their modules, as JSON can hold them."""
    found = {}
    for function in _definitions_of(model).get(_LAMBDA, ()):
        for name in function.__globals__.keys() & set(global_names(function.__code__)):
            value = function.__globals__[name]
            if inspect.ismodule(value) or type(value) in (bool, int, float):
                found[name] = getattr(value, "__name__", value)
    return found


def restored_globals(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {n: importlib.import_module(x) if isinstance(x, str) else x for n, x in saved.items()}


def _definitions_of(model: Model) -> dict[str, list[Any]]:
    name_of = keras_api_of(model).keras.saving.get_registered_name
    found = collections.defaultdict(list)
    pending = [model]
    seen = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple | set):
            pending += value
        elif inspect.isfunction(value) or inspect.isclass(value):
            package = (value.__module__ or "").partition(".")[0]
            is_tensorflows_class = package == "tensorflow" and inspect.isclass(value)
            if package not in (*_KNOWN_TO_KERAS, "orcalike") and not is_tensorflows_class:
                found[name_of(value)].append(value)
        elif hasattr(type(value), "get_config"):
            pending += [type(value), *getattr(value, "__dict__", {}).values()]
        elif hasattr(value, "__dict__") and type(value).__module__.startswith(_KNOWN_TO_KERAS[:2]):
            pending += vars(value).values()  # such as the wrappers of what `compile` was given
    return dict(found)
