"""Writes a model's file, and opens it again to see that it holds the same model."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from orcalike.data.columns.lists import Lists
from orcalike.driver.calls.adapt import check_adapted
from orcalike.driver.calls.predict import columns_to_serve
from orcalike.driver.models.store import ModelStore
from orcalike.errors import ModelError, OrcalikeError, ShippingError
from orcalike.inference.output_columns import output_names, output_types
from orcalike.inference.table_limit import check_tables_fit
from orcalike.model.building.settings import with_settings_of
from orcalike.model.files import archive
from orcalike.model.files.custom_objects import definitions_in, with_distinct_names
from orcalike.model.running.answers import Answers
from orcalike.model.running.prediction import check_has_outputs
from orcalike.model.variables import assign, loose_variables
from orcalike.shipping import stored_code
from orcalike.shipping.digests import digest
from orcalike.tracking.mlflow_model import MlflowModel, ServedColumns

T = TypeVar("T")


class ChangedBySaving(ModelError):
    """A file would not give the model back. Its `content` still holds the weights."""

    content = b""


def plain_file(store: ModelStore) -> bytes:
    """For a reader who passes the model's own classes and functions by their names."""
    content, _ = _written(store, with_code=False)
    return content


def file_with_code(store: ModelStore) -> tuple[bytes, bytes | None]:
    """The file, and the arguments `transform` and `custom_objects` of `load` if it needs any.

    Only a model that needs it has its definitions renamed, since `load` asks for those names.
    """
    try:
        return _written(store, with_code=True)
    except ModelError as error:
        with contextlib.suppress(ModelError):
            return _written(store, with_code=True, renames=True)
        raise error


def _written(
    store: ModelStore, *, with_code: bool, renames: bool = False
) -> tuple[bytes, bytes | None]:
    model = store.built_copy()
    state = store.state
    with store.as_rank_0():
        answers = Answers.of(model, state.inputs)
    notes = store.notes(store.remembered)
    notes["random_state"] = [values.tolist() for values in state.values("random")]
    with (
        with_settings_of(model),
        with_distinct_names(model) if renames else contextlib.nullcontext(),
    ):
        content = archive.model_to_bytes(model, notes, state.values("others"))
        definitions = definitions_in(model, archive.config_of(content))
        objects = {name: found[0] for name, found in definitions.items()}
        needed = {"transform": store.rules.transform, "custom_objects": objects}
        needed = {name: value for name, value in needed.items() if value and with_code}
        code = stored_code.dumps(needed) if needed else None
        if code is not None:
            objects = stored_code.loads(code).get("custom_objects", {})
    del model  # so that two are never in memory together
    creator = archive.ArchiveCreator(content, "it", objects, safe_mode=False, compile=with_code)
    fault = _shared_name(definitions) or _fault_in_opening(store, creator, answers)
    if fault:
        error = ChangedBySaving(f"The saved model would not be this one: {fault}")
        error.content = content
        raise error
    return content, code


def _shared_name(definitions: dict[str, list[Any]]) -> str | None:
    for name, found in definitions.items():
        if len(found) > 1 and len(set(map(digest, found))) > 1:
            return (
                f"it has different functions or classes named {name!r}, which Keras would take for "
                "one. Give each a `__name__` of its own, or write a layer with a `get_config`."
            )
    return None


def _fault_in_opening(
    store: ModelStore, creator: archive.ArchiveCreator, answers: Answers | None
) -> str | None:
    advice = (
        "Make each `get_config` return all that its layer was given, and write a lambda that uses "
        "other functions as a function with a name."
    )
    others = store.state.values("others")
    try:
        with store.as_rank_0():
            opened = replace(store.factory, creator=creator, changes=()).create()
            loose = loose_variables(opened)
            if [tuple(x.shape) for x in loose] == [x.shape for x in others[: len(loose)]]:
                assign(loose, others[: len(loose)])  # as `load` does
            difference = answers and answers.difference_to(opened)
    except Exception as error:
        cause = str(error).rpartition("Keras says: ")[2][:1000]
        return f"it fails once it is opened ({type(error).__name__}: {cause}). {advice}"
    return f"it {difference}. {advice}" if difference else None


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
            path = Path(folder, "model.keras")
            path.write_bytes(self.file)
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
    check_tables_fit(store.state)
    signature = store.signature()
    if store.remembered.group is not None:
        signature = Lists().of_rows(signature)
    outputs = signature.outputs
    check_has_outputs(outputs)
    classes = store.classes_in(signature)
    names = output_names(outputs, classes, (), None)
    results = pa.schema(zip(names, output_types(outputs, classes), strict=True))
    inputs = store.signature().inputs.items
    reals = {name for spec in inputs if "float" in spec.dtype for name in features[spec.name]}
    exact = {name for spec in inputs if "float" not in spec.dtype for name in features[spec.name]}
    return ServedColumns(
        features, raw, results, frozenset(store.rules.fills), frozenset(reals - exact)
    )
