"""Exports an estimator's model for TensorFlow Serving."""

import tempfile
from dataclasses import replace
from pathlib import Path

from orcalike.data.columns.lengths import fixed_lengths, outputs_along
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.driver.calls.adapt import check_adapted
from orcalike.driver.inputs import padding
from orcalike.driver.inputs.examples import listed_inputs
from orcalike.driver.models.store import ModelStore
from orcalike.errors import ModelError, StorageError, warn
from orcalike.inference.serving import Serving
from orcalike.inference.signature_names import as_keyword
from orcalike.inference.table_limit import check_tables_fit
from orcalike.io import locations, storage
from orcalike.model.building.devices import avoid_gpu_kernels
from orcalike.model.running.prediction import check_has_outputs
from orcalike.utils.checks import listing
from orcalike.utils.nests import leaves

_GRAPH = "saved_model.pb"
_ENTRIES = {_GRAPH, "fingerprint.pb", "variables", "assets", "assets.extra", "keras_metadata.pb"}


def export_model(store: ModelStore, path: locations.Location) -> None:
    directory = locations.absolute(path)
    foreign = sorted(set(storage.names_in(directory)) - _ENTRIES)
    if foreign:
        raise StorageError(
            f"{directory} holds {listing(foreign, limit=5)}, and an export would replace them. "
            "Give it a directory of its own, such as 'models/clicks/1'."
        )
    _check_takes_no_raw_name(store)
    check_tables_fit(store.state)
    model = store.built_copy()
    avoid_gpu_kernels(model)
    check_adapted(store)
    signature = store.signature()
    remembered = store.remembered
    check_has_outputs(signature.outputs)
    columns = remembered.features or {spec.name: [spec.name] for spec in signature.inputs.items}
    listed = listed_inputs(store)
    binding = _binding_of(store, columns, listed)
    outputs = outputs_along(signature.outputs, fixed_lengths(binding))
    serving = Serving(
        model=model,
        signature=replace(signature, outputs=outputs),
        columns=columns,
        column_shapes={name: tuple(shape) for name, shape in remembered.column_shapes.items()},
        other_columns=leaves(remembered.labels),
        padded={one.spec.name: one for one in binding.mappings if one.varies},
        listed=listed,
        fills=store.rules.fills,
        classes=store.classes_in(signature),
    )
    with tempfile.TemporaryDirectory() as draft:
        serving.write(draft)
        storage.replace_folder(directory, Path(draft), last=_GRAPH)
    renamed = {
        column: as_keyword(name)
        for column, name in serving.tensor_names.items()
        if as_keyword(name) != as_keyword(column)
    }
    if renamed:
        warn(
            f"Python's `signatures` cannot take arguments named {listing(renamed)}, so it calls "
            f"them {listing(renamed.values())}. TensorFlow Serving and the `serve` method take the "
            "columns' own names."
        )
    name = store.rules.transform_name
    if name:
        taken = listing(leaves(columns))
        warn(
            f"The transform `{name}` is Python, so it is not in the exported model. Callers must "
            f"apply it themselves, and send {taken} as they are after it."
        )


def _binding_of(store: ModelStore, columns: dict[str, list[str]], listed: list[str]) -> Binding:
    """How the fit has padded each input."""
    remembered = store.remembered
    signature = store.signature()
    mappings = (
        ColumnMapping(
            role="input",
            spec=spec,
            columns=tuple(columns[spec.name]),
            dtype=spec.column_dtype,
            shape=tuple(size or 0 for size in spec.shape),
            row_spec=spec if spec.name in listed else None,
        )
        for spec in signature.inputs.items
    )
    binding = Binding(tuple(mappings), (signature.inputs.layout,))
    binding = padding.with_paddings(binding, store, remembered.group)
    return padding.padded(binding, store, remembered.padded_lengths, trains=False)[0]


def _check_takes_no_raw_name(store: ModelStore) -> None:
    """A caller who sent the raw column would get a wrong answer, and no error."""
    raw = store.remembered.raw_columns
    if store.rules.transform is None or raw is None or raw.transform is None:
        return
    replaced = [name for name in raw.transform.made.names if name in raw.transform.reads]
    if replaced:
        raise ModelError(
            f"The transform changes {listing(replaced)}, and an export cannot hold it. Serve the "
            "model with MLflow, or give the transform's results new names. If callers apply it "
            "themselves, `save` the model and export `Estimator.load(path, transform=None)`."
        )
