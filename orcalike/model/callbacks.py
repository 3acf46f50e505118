"""What the driver and the workers both know about Keras's callbacks."""

from typing import Any

from orcalike.model.keras_api import KERAS_PACKAGES
from orcalike.model.lazy_tf import Callback
from orcalike.utils.checks import is_instance

PATH_ATTRIBUTES = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}


def is_callback(value: object, name: str = "Callback") -> bool:
    return any(is_instance(value, package, f"callbacks.{name}") for package in KERAS_PACKAGES)


def restore_attributes(callbacks: list[Callback], states: list[dict[str, Any]]) -> None:
    for callback, attributes in zip(callbacks, states, strict=True):
        for name, value in attributes.items():
            current = vars(callback).get(name)
            # In place, because the user may hold the list that the callback appends to.
            if isinstance(current, list) and isinstance(value, list):
                current[:] = value
            else:
                vars(callback)[name] = value
