"""Prepares Keras callbacks for the workers, and checks the places that they write to."""

import copy
import dataclasses
import posixpath
from collections.abc import Iterable, Sequence
from typing import Any

import ray

from orcalike.cluster.serialization import SerializedCode, serialize
from orcalike.distributed.messages import Destination
from orcalike.errors import ArgumentError
from orcalike.io import storage
from orcalike.model.callbacks import PATH_ATTRIBUTES, is_callback
from orcalike.utils.checks import is_instance, type_name


def destinations_of(callbacks: Sequence[Any]) -> list[Destination]:
    """On the driver. Checks that each can be written."""
    found = []
    for index, callback in enumerate(callbacks):
        for name, attribute in PATH_ATTRIBUTES.items():
            if any(is_instance(callback, k, f"callbacks.{name}") for k in ("keras", "tf_keras")):
                location = storage.absolute(getattr(callback, attribute))
                folder, rest = _split(location, is_folder=attribute == "log_dir")
                storage.check_writable(folder, f"callbacks[{index}].{attribute}")
                node = None if storage.is_uri(folder) else ray.get_runtime_context().get_node_id()
                found.append(Destination(index, attribute, folder, rest, node))
    return found


def with_earlier_logs(destinations: Sequence[Destination]) -> list[Destination]:
    """Adds the present content of each CSV log, to which a worker may have to append."""
    return [
        dataclasses.replace(one, content=storage.read_bytes(storage.join(one.folder, one.rest)))
        if one.attribute == "filename" and one.rest in storage.names_in(one.folder)
        else one
        for one in destinations
    ]


def _split(location: str, *, is_folder: bool) -> tuple[str, str]:
    """The folder above the first `{placeholder}`, and what follows it."""
    if is_folder:
        return location, ""
    path, mark, query = location.partition("?") if storage.is_uri(location) else (location, "", "")
    folder = posixpath.dirname(path.partition("{")[0])
    return folder + mark + query, path[len(folder) :].lstrip("/")


def as_callback_list(callbacks: Any) -> list[Any]:
    if callbacks is None:
        return []
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for index, callback in enumerate(given):
        if not is_callback(callback):
            hint = " Add `()` to create one." if isinstance(callback, type) else ""
            raise ArgumentError(
                f"`callbacks[{index}]` must be a Keras callback, got a {type_name(callback)}.{hint}"
            )
        if is_callback(callback, "BackupAndRestore"):
            raise ArgumentError(
                "BackupAndRestore works only inside Keras's own `fit`. Remove it: the estimator "
                "recovers from lost workers by itself."
            )
    return given


def serialize_callbacks(callbacks: list[Any]) -> SerializedCode:
    copies = [copy.copy(callback) for callback in callbacks]
    for callback in copies:  # one that plain Keras has used still holds that model
        vars(callback).update(
            {name: None for name in ("_model", "model") if name in vars(callback)}
        )
    return serialize(copies, {f"callbacks[{index}]": item for index, item in enumerate(copies)})


def stops_quietly_on_nan(callbacks: list[Any]) -> bool:
    return any(
        is_callback(callback, "TerminateOnNaN") and not getattr(callback, "raise_error", False)
        for callback in callbacks
    )
