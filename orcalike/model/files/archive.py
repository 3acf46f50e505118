"""The saved model: a standard `.keras` archive with entries of ours, which Keras ignores."""

import contextlib
import functools
import importlib.util
import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from orcalike.embeddings.rows import STORED_PREFIX
from orcalike.errors import ModelError, reported_as
from orcalike.model.building.step_building import build_by_step, has_parts_to_build
from orcalike.model.files import fine_tuning
from orcalike.model.files.custom_objects import globals_of_lambdas, restored_globals
from orcalike.model.files.later_keras import (
    for_installed_keras,
    is_from_later_keras,
    keras_version_of,
)
from orcalike.model.preprocessing.layers import finish_loading, move_fragile_vocabularies_to_config
from orcalike.model.preprocessing.preprocessor import has_preprocessor, tokenizes
from orcalike.model.signature import TensorSpecs
from orcalike.model.variables import (
    assign,
    loose_variables,
    optimizer_variables,
    other_variables,
    read,
    restoring,
)
from orcalike.patches.keras.api import KERAS_2, KERAS_3, KerasApi, keras_api_of
from orcalike.utils.checks import too_new
from orcalike.utils.lazy_tf import Model

FORMAT_VERSION = 4
_NOTES_ENTRY = "orcalike.json"
_VARIABLES_ENTRY = "orcalike.npz"
_ADAPTERS_ENTRY = "orcalike-lora.npz"
_WEIGHTS_ENTRY = "model.weights.h5"
HDF5 = b"\x89HDF"
_LEARNED_IN_CONFIG = "learned_vocabularies_in_config"
_FINE_TUNING = "fine_tuning"
_LAMBDA_GLOBALS = "lambda_globals"
WEIGHTS_SUFFIX = ".weights.h5"


def model_to_bytes(model: Model, notes: Mapping[str, Any], others: list[np.ndarray]) -> bytes:
    """Takes a copy that nobody else uses, and the variables that Keras may not save."""
    notes = {**notes, _LEARNED_IN_CONFIG: move_fragile_vocabularies_to_config(model)}
    with _temporary_file(".keras") as path:
        try:
            model.save(str(path))
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ModelError(
                f"Keras cannot save this model: {error}\n`save_weights` works without a config."
            ) from error
        add_notes(path, model, notes, others)
        return path.read_bytes()


def add_notes(path: Path, model: Model, notes: Mapping[str, Any], others: list[np.ndarray]) -> None:
    """Adds our entries to an archive that Keras has written."""
    notes = {"format_version": FORMAT_VERSION, **notes, _FINE_TUNING: fine_tuning.describe(model)}
    notes[_LAMBDA_GLOBALS] = globals_of_lambdas(model)
    entries = {_VARIABLES_ENTRY: others, _ADAPTERS_ENTRY: read(fine_tuning.adapted_weights(model))}
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(_NOTES_ENTRY, json.dumps(notes))
        for name, arrays in entries.items():
            if arrays:
                content = io.BytesIO()
                np.savez(content, *arrays)
                archive.writestr(name, content.getvalue())


def weights_to_bytes(model: Model) -> bytes:
    with _temporary_file(WEIGHTS_SUFFIX) as path:
        model.save_weights(str(path))
        return path.read_bytes()


def weights_from_bytes(model: Model, content: bytes, name: str) -> None:
    """Leaves the optimizers as they are, which Keras would fill too."""
    # Keras knows the format by the end of the name.
    suffix = next((s for s in (WEIGHTS_SUFFIX, ".keras", ".h5") if name.endswith(s)), "")
    of_optimizers = optimizer_variables(model)
    of_optimizers += other_variables(model)[len(loose_variables(model)) :]
    with (
        _temporary_file(suffix or WEIGHTS_SUFFIX, content) as path,
        restoring(of_optimizers),
        _skipping_optimizer(),
    ):
        try:
            model.load_weights(str(path))
        except (OSError, KeyError, ValueError) as error:
            raise ModelError(f"The weights in {name} do not fit this model: {error}") from error


def read_notes(content: bytes, name: str) -> dict[str, Any]:
    """Our entry; empty for a file that plain Keras saved."""
    if content.startswith(HDF5):
        return {}
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.getinfo("config.json")
            if _NOTES_ENTRY not in archive.namelist():
                return {}
            notes = json.loads(archive.read(_NOTES_ENTRY))
            version = notes["format_version"]
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ModelError(
            f"{name} is not a `.keras` or `.h5` model, or is damaged ({error}). For a file of "
            "weights, use `Estimator.from_keras(...).load_weights(path)`."
        ) from None
    if version > FORMAT_VERSION:
        raise ModelError(too_new(name, version, FORMAT_VERSION))
    return notes


def config_of(content: bytes) -> str:
    return zipfile.Path(io.BytesIO(content), "config.json").read_text("utf-8")


def read_other_variables(content: bytes) -> list[np.ndarray]:
    return _arrays_in(content, _VARIABLES_ENTRY)


def _arrays_in(content: bytes, name: str) -> list[np.ndarray]:
    entry = zipfile.Path(io.BytesIO(content), name)
    return list(np.load(io.BytesIO(entry.read_bytes())).values()) if entry.exists() else []


@dataclass(frozen=True)
class ArchiveCreator:
    """A model creator that opens a saved model, with the Keras that saved it."""

    content: bytes
    name: str
    custom_objects: dict[str, Any]
    safe_mode: bool
    compile: bool = True
    has_optimizer_state: bool = True

    def __call__(self, config: object) -> Any:
        notes = read_notes(self.content, self.name)
        options = {name: getattr(self, name) for name in ("custom_objects", "safe_mode", "compile")}
        options["compile"] |= bool(_saved_rest(notes))  # since its step has to build it
        if self.api() is KERAS_3:
            importlib.import_module("orcalike.layers")  # which registers them with Keras
        try:
            content = self.content if self._is_h5 else for_installed_keras(self.content)
            used = {} if self.safe_mode else restored_globals(notes.get(_LAMBDA_GLOBALS, {}))
            with (
                self.api().giving_lambdas(used),
                _temporary_file(".h5" if self._is_h5 else ".keras", content) as path,
                self.api().before_loading_state(functools.partial(_build_as_saved, notes)),
                self.api().in_safe_mode(self.safe_mode),
                contextlib.nullcontext() if self.has_optimizer_state else _skipping_optimizer(),
            ):
                model = self.api().keras.models.load_model(str(path), **options)
        except ModelError:
            raise
        except (
            ImportError,
            NameError,
            OSError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
        ) as error:
            later = ""
            if not self._is_h5 and is_from_later_keras(self.content):
                later = f" It may need Keras {keras_version_of(self.content)}, which saved it."
            raise ModelError(
                f"Keras cannot open {self.name}.{later} If the model has classes or functions of "
                "your own, pass them as `custom_objects={'Name': Name}`; a Lambda layer needs "
                "`safe_mode=False`. With `compile=False`, the loss and the metrics are not needed. "
                f"Keras says: {_root_cause(error)}"
            ) from error
        finish_loading(model, notes.get(_LEARNED_IN_CONFIG, []))
        adapters = [] if self._is_h5 else _arrays_in(self.content, _ADAPTERS_ENTRY)
        if adapters:
            assign(fine_tuning.adapted_weights(model), adapters)
        was_trained = notes.get("format_version", 3) < 3 and notes["habits"]["passes"]
        if was_trained and has_preprocessor(model) and not tokenizes(model):
            model.preprocessor = None  # it has learned from images that went past it
        return model

    def with_registered_objects(self) -> "ArchiveCreator":
        """Adds the registered classes that the model uses, which other processes do not know."""
        if self._is_h5:
            config = self._h5_attribute("model_config") + self._h5_attribute("training_config", "")
        else:
            config = config_of(self.content)
        registered = self.api().keras.saving.get_custom_objects()
        used = {name: entry for name, entry in registered.items() if json.dumps(name) in config}
        return replace(self, custom_objects={**used, **self.custom_objects})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "for_inference"}

    @functools.cached_property
    def for_inference(self) -> "ArchiveCreator":
        """Leaves out the optimizer's state, which only Keras 3 can load a model without."""
        if self._is_h5 or self.api() is not KERAS_3:
            return self
        content = _without_weights(self.content, lambda path: path.split("/")[0] == "optimizer")
        return replace(self, content=content, has_optimizer_state=False)

    def without_rows(self) -> "ArchiveCreator":
        """Its DynamicEmbeddings are empty."""
        if self._is_h5:
            return self
        return replace(self, content=_without_weights(self.content, lambda x: STORED_PREFIX in x))

    def api(self) -> KerasApi:
        if not self._is_h5:
            return KERAS_2 if keras_version_of(self.content).startswith("2.") else KERAS_3
        # Keras 3 reads most `.h5` files of Keras 2, which need not be installed.
        is_old = self._h5_attribute("keras_version").startswith("2.")
        has_keras_2 = importlib.util.find_spec(KERAS_2.package)
        return KERAS_2 if is_old and has_keras_2 else KERAS_3

    @property
    def _is_h5(self) -> bool:
        return self.content.startswith(HDF5)

    def _h5_attribute(self, name: str, default: str | None = None) -> str:
        import h5py

        failure = (
            f"{self.name} is damaged, or holds only weights. For those, use "
            "`Estimator.from_keras(...).load_weights(path)`"
        )
        with (
            reported_as(ModelError, failure, KeyError, OSError),
            h5py.File(io.BytesIO(self.content)) as file,
        ):
            value = file.attrs[name] if default is None else file.attrs.get(name, default)
        return value.decode() if isinstance(value, bytes) else value


def _without_weights(content: bytes, is_left_out: Callable[[str], bool]) -> bytes:
    """It is asked with the paths in the archive's HDF5 file, which cannot shrink in place."""
    import h5py

    def copy(path: str, entry: Any) -> None:
        if is_left_out(path):
            return
        if isinstance(entry, h5py.Group):
            target.create_group(path).attrs.update(entry.attrs)
        else:
            source.copy(entry, target, path)

    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(rewritten := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            own = old.read(name)
            if name == _WEIGHTS_ENTRY:
                with (
                    h5py.File(io.BytesIO(own)) as source,
                    h5py.File(smaller := io.BytesIO(), "w") as target,
                ):
                    source.visititems(copy)
                own = smaller.getvalue()
            new.writestr(name, own)
    return rewritten.getvalue()


def _saved_rest(notes: Mapping[str, Any]) -> object:
    return (notes.get("inputs") or {}).get("rest")


def _build_as_saved(notes: Mapping[str, Any], model: Model) -> None:
    """Keras cannot load the weights of layers that only a step builds."""
    needs_step = _saved_rest(notes) and keras_api_of(model) is KERAS_3 and has_parts_to_build(model)
    if needs_step:
        build_by_step(model, TensorSpecs.from_json(notes["inputs"]))
        optimizer_variables(model)
    fine_tuning.arrange(model, notes.get(_FINE_TUNING))


@contextlib.contextmanager
def _skipping_optimizer() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        yield


@contextlib.contextmanager
def _temporary_file(suffix: str, content: bytes = b"") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{suffix}")
        path.write_bytes(content)
        yield path


def _root_cause(error: BaseException) -> str:
    # Keras nests errors and prints the whole model's config in each.
    while isinstance(inner := error.__cause__ or error.__context__, TypeError | ValueError):
        error = inner
    return str(error).partition("Full object config")[0][:1000]
