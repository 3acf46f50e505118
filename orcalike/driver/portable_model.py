"""A model's file together with the user's code that it needs, for a process that has neither."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from orcalike.cluster import stored_code
from orcalike.driver.adapt import check_adapted
from orcalike.driver.model_store import ModelStore
from orcalike.driver.predict import columns_to_serve
from orcalike.driver.saving import model_file
from orcalike.errors import OrcalikeError
from orcalike.inference.output_columns import output_names, output_types
from orcalike.model.classes import classes_by_output
from orcalike.model.custom_objects import custom_objects_of
from orcalike.model.file import config_of
from orcalike.model.prediction import check_has_outputs
from orcalike.tracking.mlflow_model import MlflowModel, ServedColumns

T = TypeVar("T")


@dataclass(frozen=True)
class PortableModel:
    """`code` holds the arguments `transform` and `custom_objects` of `load`, if it needs any."""

    file: bytes
    code: bytes | None

    @classmethod
    def of(cls, store: ModelStore) -> "PortableModel":
        content = model_file(store)
        return cls(content, _code_of(store, content))

    def opened_with(self, load: Callable[..., T]) -> T:
        """Calls `Estimator.load`. Whoever opens this trusts its code, also that in the file."""
        options = {"transform": None} | (stored_code.loads(self.code) if self.code else {})
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.keras")).write_bytes(self.file)
            return load(path, safe_mode=False, **options)


def mlflow_model_of(store: ModelStore) -> MlflowModel:
    """A model that cannot be served is still stored, so that `load` opens it."""
    content = model_file(store)
    try:
        columns = _served_columns(store)
        return MlflowModel(content, _code_of(store, content), columns)
    except OrcalikeError as error:
        return MlflowModel(content, why_not_served=str(error))


def _code_of(store: ModelStore, content: bytes) -> bytes | None:
    objects = custom_objects_of(store.any_copy(), config_of(content))
    needed = {"transform": store.rules.transform, "custom_objects": objects}
    needed = {name: value for name, value in needed.items() if value}
    return stored_code.dumps(needed) if needed else None


def _served_columns(store: ModelStore) -> ServedColumns:
    features, raw = columns_to_serve(store)
    check_adapted(store)
    check_has_outputs(outputs := store.signature().outputs)
    classes = classes_by_output(store.rules.classes, store.signature())
    names = output_names(outputs, classes, (), None)
    results = pa.schema(zip(names, output_types(outputs, classes), strict=True))
    return ServedColumns(features, raw, results, frozenset(store.rules.fills))
