"""The saved model: a standard `.keras` archive with one more entry, which Keras ignores."""

import contextlib
import io
import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orcalike.errors import ModelError
from orcalike.model.keras_api import KERAS_2, KERAS_3, KerasApi
from orcalike.model.later_keras import for_installed_keras, is_from_later_keras, keras_version_of
from orcalike.model.lazy_tf import Model
from orcalike.model.preprocessing import finish_loading, move_fragile_vocabularies_to_config
from orcalike.utils.checks import too_new

FORMAT_VERSION = 2
_NOTES_ENTRY = "orcalike.json"
_LEARNED_IN_CONFIG = "learned_vocabularies_in_config"
WEIGHTS_SUFFIX = ".weights.h5"


def model_to_bytes(model: Model, notes: Mapping[str, Any]) -> bytes:
    """Takes a copy that nobody else uses."""
    notes = {**notes, _LEARNED_IN_CONFIG: move_fragile_vocabularies_to_config(model)}
    with _temporary_file(".keras") as path:
        try:
            model.save(str(path))
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ModelError(
                f"Keras cannot save this model: {error}\n`save_weights` works without a config."
            ) from error
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(_NOTES_ENTRY, json.dumps({"format_version": FORMAT_VERSION, **notes}))
        return path.read_bytes()


def weights_to_bytes(model: Model) -> bytes:
    with _temporary_file(WEIGHTS_SUFFIX) as path:
        model.save_weights(str(path))
        return path.read_bytes()


def weights_from_bytes(model: Model, content: bytes, name: str) -> None:
    suffix = next((s for s in (WEIGHTS_SUFFIX, ".keras", ".h5") if name.endswith(s)), "")
    with _temporary_file(suffix or WEIGHTS_SUFFIX, content) as path:
        try:
            model.load_weights(str(path))
        except (OSError, KeyError, ValueError) as error:
            raise ModelError(f"The weights in {name} do not fit this model: {error}") from error


def read_notes(content: bytes, name: str) -> dict[str, Any]:
    """Our entry; empty for a file that plain Keras saved."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.getinfo("config.json")
            if _NOTES_ENTRY not in archive.namelist():
                return {}
            notes = json.loads(archive.read(_NOTES_ENTRY))
            version = notes["format_version"]
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ModelError(
            f"{name} is not a `.keras` model, or is damaged ({error}). For a file of weights, "
            "use `Estimator.from_keras(...).load_weights(path)`."
        ) from None
    if version > FORMAT_VERSION:
        raise ModelError(too_new(name, version, FORMAT_VERSION))
    return notes


@dataclass(frozen=True)
class ArchiveCreator:
    """A model creator that opens a saved model, with the Keras that saved it."""

    content: bytes
    name: str
    custom_objects: dict[str, Any]
    safe_mode: bool

    def __call__(self, config: object) -> Any:
        try:
            with _temporary_file(".keras", for_installed_keras(self.content)) as path:
                model = self.api().keras.models.load_model(
                    str(path), custom_objects=self.custom_objects, safe_mode=self.safe_mode
                )
        except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
            later = f" It may need Keras {keras_version_of(self.content)}, which saved it."
            raise ModelError(
                f"Keras cannot open {self.name}.{later * is_from_later_keras(self.content)} If the "
                "model has classes or functions of your own, pass them as "
                "`custom_objects={'Name': Name}`; a Lambda layer needs `safe_mode=False`. "
                f"Keras says: {_root_cause(error)}"
            ) from error
        finish_loading(model, read_notes(self.content, self.name).get(_LEARNED_IN_CONFIG, []))
        return model

    def with_registered_objects(self) -> "ArchiveCreator":
        """Adds the registered classes that the model uses, which other processes do not know."""
        config = zipfile.Path(io.BytesIO(self.content), "config.json").read_text("utf-8")
        registered = self.api().keras.saving.get_custom_objects()
        used = {name: entry for name, entry in registered.items() if json.dumps(name) in config}
        return replace(self, custom_objects={**used, **self.custom_objects})

    def api(self) -> KerasApi:
        return KERAS_2 if keras_version_of(self.content).startswith("2.") else KERAS_3


@contextlib.contextmanager
def _temporary_file(suffix: str, content: bytes = b"") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"model{suffix}")).write_bytes(content)
        yield path


def _root_cause(error: BaseException) -> str:
    # Keras nests errors and prints the whole model's config in each.
    while isinstance(inner := error.__cause__ or error.__context__, TypeError | ValueError):
        error = inner
    return str(error).partition("Full object config")[0][:1000]
