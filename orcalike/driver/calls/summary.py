"""Describes a model together with the columns that it reads."""

from collections.abc import Mapping
from typing import Any

from orcalike.driver.models.store import ModelStore
from orcalike.model.classes import Classes
from orcalike.model.signature import TensorSpec
from orcalike.utils.checks import listing


def summarize(store: ModelStore, options: Mapping[str, Any]) -> None:
    if not store.state.is_built:
        store.built_copy()  # which says that it has no weights yet
    store.model.summary(**options)
    if store.state.inputs is not None:
        for line in _lines(store):
            (options.get("print_fn") or print)(line)


def _lines(store: ModelStore) -> list[str]:
    signature = store.signature()
    remembered = store.remembered
    rules = store.rules
    classes = store.classes_in(signature)
    lines = [f"Input {_tensor(x, remembered.features)}" for x in signature.inputs.items]
    for spec in signature.outputs.items:
        lines.append(f"Output {_tensor(spec, remembered.labels)}")
        if spec.name in classes:
            lines.append(f"  {_classes(classes[spec.name])}")
    settings = {
        "Weights": remembered.weight,
        "Groups": remembered.group,
        "Rows in a window": remembered.window,
        "Fills": rules.fills,
        "Transform": rules.transform_name,
    }
    return lines + [f"{name}: {value}" for name, value in settings.items() if value]


def _tensor(spec: TensorSpec, columns: Mapping[str, list[str]] | None) -> str:
    own = (columns or {}).get(spec.name)
    source = (
        f"the column{'s' * (len(own) > 1)} {listing(own, limit=100)}" if own else "no column yet"
    )
    return f"{spec.name!r}, {spec.dtype} of shape {spec.shape}: {source}"


def _classes(classes: Classes) -> str:
    text = f"{'Any' if classes.is_multi_label else 'One'} of the classes {listing(classes.names)}"
    if classes.thresholds is None:
        return text
    thresholds = ", ".join(f"{value:.4g}" for value in classes.thresholds[:30])
    return f"{text}, with the threshold{'s' * classes.is_multi_label} {thresholds}"
