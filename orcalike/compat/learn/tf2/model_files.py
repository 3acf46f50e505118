"""Keras 2's own formats on any filesystem: HDF5, SavedModel and TensorFlow's checkpoints."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orcalike.errors import ModelError, StorageError, reported_as
from orcalike.io import locations, storage
from orcalike.io.listing import list_files
from orcalike.patches.keras.api import keras_apis_in_use

_INDEX = ".index"


def write(path: locations.Location, overwrite: bool, save: Callable[[str], None]) -> None:
    """`save` writes to a local path of the same name, and all that it made is copied."""
    folder, name = _split(path)
    if not overwrite and {name, name + _INDEX} & set(storage.names_in(folder)):
        raise StorageError(f"{path} exists. Choose another path, or pass `overwrite=True`.")
    with tempfile.TemporaryDirectory() as draft:
        with reported_as(ModelError, f"Keras cannot save {path}", Exception):
            save(os.path.join(draft, name))
        if (state := Path(draft, "checkpoint")).is_file() and name != state.name:
            state.write_text(state.read_text().replace(draft + os.sep, ""))
        storage.copy_into(folder, Path(draft), last=("saved_model.pb", name + _INDEX, "checkpoint"))


@dataclass(frozen=True)
class Fetched:
    """A file, directory or checkpoint prefix in memory, where any worker can have it."""

    name: str
    contents: Mapping[str, bytes]

    @classmethod
    def of(cls, path: locations.Location) -> Self:
        folder, name = _split(path)
        contents: dict[str, bytes] = {}
        for entry in storage.names_in(folder):
            if entry in (name, name + _INDEX) or entry.startswith(f"{name}.data-"):
                location = locations.join(folder, entry)
                prefix = f"{entry}/" if storage.is_folder(location) else ""
                contents |= {prefix + file.name: file.read() for file in list_files(location)}
        if not contents:
            raise StorageError(f"There is no model or checkpoint at {path}.")
        return cls(name, contents)

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.contents.items():
                storage.write_bytes(os.path.join(folder, name), content)
            with reported_as(ModelError, f"Keras cannot load {self.name}", Exception):
                yield os.path.join(folder, self.name)


def load_model(
    fetched: Fetched, options: Mapping[str, Any], safe_mode: bool, config: object
) -> Any:
    with fetched.on_disk() as path:
        api = keras_apis_in_use()[0]
        with api.in_safe_mode(safe_mode):
            model = api.keras.models.load_model(path, safe_mode=safe_mode, **options)
        if os.path.isdir(path) and api.is_compiled(model):
            # A SavedModel holds the optimizer's state, but Keras compiles a new one over it.
            api.build_optimizer(model.optimizer, model.trainable_variables)
            model.load_weights(os.path.join(path, "variables", "variables")).expect_partial()
        return model


def latest_checkpoint(folder: locations.Location) -> str | None:
    root = locations.absolute(folder, "checkpoint_dir")
    indexes = [file for file in list_files(root) if file.name.endswith(_INDEX)]
    indexes = [file for file in indexes if not file.name.endswith("variables/variables.index")]
    # Of equally old ones, the last in natural order.
    newest = max(reversed(indexes), key=lambda file: file.modified or 0, default=None)
    return None if newest is None else locations.join(root, newest.name.removesuffix(_INDEX))


def _split(path: locations.Location) -> tuple[str, str]:
    return locations.split(locations.absolute(path, "filepath"))
