"""Finds the classes and functions that Keras must be given to open a model's file."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from orcalike.model.keras_api import keras_api_of
from orcalike.model.lazy_tf import Model

_KNOWN_TO_KERAS = ("keras", "tf_keras", "keras_hub", "keras_rs", "tensorflow", "builtins")


def custom_objects_of(model: Model, config: str) -> dict[str, Any]:
    """By the names that they have in `config`, which is the JSON in the model's file."""
    name_of, found = keras_api_of(model).keras.saving.get_registered_name, {}
    pending, seen = [model], {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple | set):
            pending += value
        elif inspect.isfunction(value) or inspect.isclass(value):
            is_own = (value.__module__ or "").partition(".")[0] not in _KNOWN_TO_KERAS
            if is_own and json.dumps(name := name_of(value)) in config:
                found[name] = value
        elif hasattr(type(value), "get_config"):
            pending += [type(value), *getattr(value, "__dict__", {}).values()]
        elif hasattr(value, "__dict__") and type(value).__module__.startswith(_KNOWN_TO_KERAS[:2]):
            pending += vars(value).values()  # such as the wrappers of what `compile` was given
    return found
