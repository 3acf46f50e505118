"""A model's file together with the user's code that it needs, for a process that has neither."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from orcalike.cluster import stored_code
from orcalike.driver.adapt import check_adapted
from orcalike.driver.checked_file import file_with_code, plain_file
from orcalike.driver.model_store import ModelStore
from orcalike.driver.predict import columns_to_serve
from orcalike.errors import OrcalikeError, ShippingError
from orcalike.inference.output_columns import output_names, output_types
from orcalike.model.classes import classes_by_output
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
        return cls(*file_with_code(store))

    def opened_with(self, load: Callable[..., T]) -> T:
        """Calls `Estimator.load`. Whoever opens this trusts its code, also that in the file."""
        options = {"transform": None} | (stored_code.loads(self.code) if self.code else {})
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.keras")).write_bytes(self.file)
            return load(path, safe_mode=False, **options)


def mlflow_model_of(store: ModelStore) -> MlflowModel:
    """A model that cannot be served is still stored, so that `load` opens it."""
    try:
        content, code = file_with_code(store)
    except ShippingError as error:
        return MlflowModel(plain_file(store), why_not_served=str(error))
    try:
        return MlflowModel(content, code, _served_columns(store))
    except OrcalikeError as error:
        return MlflowModel(content, why_not_served=str(error))


def _served_columns(store: ModelStore) -> ServedColumns:
    features, raw = columns_to_serve(store)
    check_adapted(store)
    check_has_outputs(outputs := store.signature().outputs)
    classes = classes_by_output(store.rules.classes, store.signature())
    names = output_names(outputs, classes, (), None)
    results = pa.schema(zip(names, output_types(outputs, classes), strict=True))
    inputs = store.signature().inputs.items
    reals = {name for spec in inputs if "float" in spec.dtype for name in features[spec.name]}
    exact = {name for spec in inputs if "float" not in spec.dtype for name in features[spec.name]}
    return ServedColumns(
        features, raw, results, frozenset(store.rules.fills), frozenset(reals - exact)
    )
