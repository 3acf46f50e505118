"""Exports an estimator's model for TensorFlow Serving."""

import tempfile
import warnings
from pathlib import Path

from orcalike import storage
from orcalike.checks import listing
from orcalike.errors import OrcalikeWarning, StorageError
from orcalike.held_model import HeldModel
from orcalike.inference.serving import Serving
from orcalike.model.classes import classes_by_output
from orcalike.model.prediction import check_has_outputs

_GRAPH = "saved_model.pb"
_ENTRIES = {_GRAPH, "fingerprint.pb", "variables", "assets", "assets.extra", "keras_metadata.pb"}


def export_model(held: HeldModel, path: storage.Location) -> None:
    folder = storage.absolute(path)
    if foreign := sorted(set(storage.names_in(folder)) - _ENTRIES):
        raise StorageError(
            f"{folder} holds {listing(foreign, most=5)}, and an export would replace them. Give it "
            "a folder of its own, such as 'models/clicks/1'."
        )
    model = held.built_copy()
    held.check_adapted()
    signature, habits = held.signature(), held.habits
    check_has_outputs(signature.outputs)
    columns = habits.features or {port.name: [port.name] for port in signature.inputs.items}
    serving = Serving(
        model=model,
        signature=signature,
        columns=columns,
        column_shapes={name: tuple(shape) for name, shape in habits.column_shapes.items()},
        other_columns=[name for names in (habits.labels or {}).values() for name in names],
        padded_lengths=habits.padded_lengths,
        fills=held.rules.fills,
        classes=classes_by_output(held.rules.classes, signature),
    )
    with tempfile.TemporaryDirectory() as draft:
        serving.write(draft)
        storage.replace_folder(folder, Path(draft), last=_GRAPH)
    if name := held.rules.transform_name:
        taken = listing(column for names in columns.values() for column in names)
        warnings.warn(
            f"The transform `{name}` is Python, so it is not in the exported model. Callers must "
            f"apply it themselves, and send {taken} as they are after it.",
            OrcalikeWarning,
            stacklevel=3,
        )
