"""Prepares Keras callbacks for the workers, and checks the places that they write to."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from orcalike.errors import ArgumentError
from orcalike.io import locations, storage
from orcalike.model.callbacks import PATH_ATTRIBUTES, is_callback
from orcalike.patches.keras.layers import MODEL_OF_CALLBACK
from orcalike.protocol.commands import CallbackSetup, Destination
from orcalike.shipping.aliases import shared_objects
from orcalike.shipping.serialization import serialize
from orcalike.tracking.active_run import ActiveRun
from orcalike.utils.checks import type_name
from orcalike.utils.lazy_tf import Callback, Model


class SerializedCallbacks:
    """The callbacks of one call, checked and ready to be sent to the workers."""

    def __init__(
        self,
        callbacks: Callback | Iterable[Callback] | None,
        model: Callable[[], Model],
        config: Any,
    ) -> None:
        self.originals = _as_list(callbacks)
        self.stop_quietly_on_nan = any(
            is_callback(callback, "TerminateOnNaN") and not getattr(callback, "raise_error", False)
            for callback in self.originals
        )
        copies = [copy.copy(callback) for callback in self.originals]
        for one in copies:  # one that plain Keras has used still holds that model
            vars(one).update(dict.fromkeys(vars(one).keys() & MODEL_OF_CALLBACK))
        copy_of = dict(zip(map(id, self.originals), copies, strict=True))
        shared = shared_objects(self.originals, model, config)
        shared = [(name, copy_of.get(id(value), value)) for name, value in shared]
        names = {f"callbacks[{n}]": one for n, one in enumerate(copies)}
        self._code = serialize((copies, shared), names)
        self._run = ActiveRun.for_callbacks(copies, self._code.payload)
        self._destinations = list(_writable_destinations(self.originals))

    def setup(self, notes: dict[str, Any] | None = None) -> CallbackSetup:
        """Each CSV log comes with its present content, because a worker may have to append."""
        destinations = list(map(_with_content, self._destinations))
        run = self._run.joined if self._run else None
        return CallbackSetup(self._code, destinations, run, notes if self.originals else None)


def _with_content(one: Destination) -> Destination:
    if one.attribute != "filename" or one.rest not in storage.names_in(one.directory):
        return one
    content = storage.read_bytes(locations.join(one.directory, one.rest))
    return dataclasses.replace(one, content=content)


def _writable_destinations(callbacks: list[Callback]) -> Iterator[Destination]:
    for index, callback in enumerate(callbacks):
        for name, attribute in PATH_ATTRIBUTES.items():
            if is_callback(callback, name):
                location = locations.absolute(getattr(callback, attribute))
                directory, rest = (location, "") if attribute == "log_dir" else _split(location)
                storage.check_writable(directory, f"callbacks[{index}].{attribute}")
                yield Destination(index, attribute, directory, rest)


def _split(location: str) -> tuple[str, str]:
    """Returns the directory above the first `{placeholder}`, and what follows it."""
    path = locations.without_query(location)[0]
    return locations.split(location, 1 + path.partition("{")[2].count("/"))


def _as_list(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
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
