"""A file of what a LoRA fit has trained, which KerasHub's `load_lora_weights` reads too.

KerasHub's part is the group `lora`: the rank, and both halves of each adapter under its layer's
number in the backbone. A fit also trains biases and a head, so those are in a group of ours.
"""

import io
from typing import Any

import numpy as np
import xxhash

from orcalike.errors import ModelError, reported_as, warn
from orcalike.model.files.fine_tuning import adapted_layers, adapted_weights, has_adapter
from orcalike.model.statistics import kept_variables
from orcalike.model.variables import assign, name_of, read, view
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.checks import too_new
from orcalike.utils.lazy_tf import Model, Variable

SUFFIX = ".lora.h5"
FORMAT_VERSION = 1
_RANK = "lora/vars/rank"
_OURS = "orcalike"


def to_bytes(model: Model) -> bytes:
    import h5py

    rank, halves = _adapters(model)
    others, base = _other_weights(model, halves)
    entries = halves | others
    with h5py.File(content := io.BytesIO(), "w") as file:
        file[_RANK] = rank
        file.create_group(_OURS).attrs.update(format_version=FORMAT_VERSION, base=_digest(base))
        for path, value in zip(entries, read(list(entries.values())), strict=True):
            file[path] = value.astype(np.float32) if value.dtype.kind == "V" else value
    return content.getvalue()


def from_bytes(model: Model, content: bytes, name: str) -> None:
    _, entries = _adapters(model)
    others, base = _other_weights(model, entries)
    stored, notes = _read(content, name)
    if notes:
        entries |= others
    if stored.keys() != entries.keys():
        raise ModelError(
            f"The adapters in {name} do not fit this model, which adapts or trains other layers. "
            "Call `enable_lora` and freeze layers as you did for the model that was saved."
        )
    for path, weight in entries.items():
        if stored[path].shape != tuple(weight.shape):
            raise ModelError(
                f"The weight {name_of(weight)!r} has shape {tuple(weight.shape)}, and in {name} it "
                f"has {stored[path].shape}. Build the model with the same rank and sizes."
            )
    if notes and notes["base"] != _digest(base):
        warn(
            f"The adapters in {name} were trained on other frozen weights than this model has, so "
            "its predictions will differ. Load the same base first, or keep the model with `save`."
        )
    assign(list(entries.values()), [stored[path] for path in entries])


def _read(content: bytes, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    import h5py

    stored = {}

    def take(path: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset):
            stored[path] = np.asarray(entry[()])

    failure = f"{name} is damaged, or is no file of adapters"
    with (
        reported_as(ModelError, failure, KeyError, OSError),
        h5py.File(io.BytesIO(content)) as file,
    ):
        notes = dict(file[_OURS].attrs) if _OURS in file else {}
        if notes and notes["format_version"] > FORMAT_VERSION:
            raise ModelError(too_new(name, notes["format_version"], FORMAT_VERSION))
        file.visititems(take)
        del stored[_RANK]
    return stored, notes


def _adapters(model: Model) -> tuple[int, dict[str, Variable]]:
    """The rank of the first, and the halves of all by their paths in the file."""
    api = keras_api_of(model)
    adapted = adapted_layers(model)
    if not adapted:
        raise ModelError(
            f"The model has no LoRA adapters, which is what a `{SUFFIX}` file holds. Call "
            "`enable_lora(rank)` on its backbone or its layers, in `model_creator` or `recompile`."
        )
    backbones = (x for x in api.layers(model) if hasattr(x, "save_lora_weights"))
    holders = (x for x in backbones if set(map(id, adapted)) <= set(map(id, api.layers(x))))
    root = next(holders, model)
    numbered = enumerate(x for x in api.layers(root) if x is not root and x.weights)
    halves = {
        f"lora/{number}/vars/{weight.name}": weight
        for number, layer in numbered
        for weight in layer.weights
        if has_adapter(layer) and weight.name.startswith("lora_")
    }
    return adapted[0].lora_rank, halves


def _other_weights(
    model: Model, halves: dict[str, Variable]
) -> tuple[dict[str, Variable], list[Variable]]:
    """Those that a fit changes too, by their paths in the file, and the frozen ones."""
    api = keras_api_of(model)
    in_adapted = set(map(id, adapted_weights(model)))
    statistics = (x for x in kept_variables(model) if id(x) not in in_adapted)
    changing = set(map(id, [*model.trainable_weights, *statistics]))
    of_adapters = set(map(id, halves.values()))
    weights = [x for x in api.weights(model) if id(x) not in of_adapters]
    others = {f"{_OURS}/{n}": x for n, x in enumerate(weights) if id(x) in changing}
    return others, [x for x in weights if id(x) not in changing]


def _digest(weights: list[Variable]) -> str:
    digest = xxhash.xxh3_64()
    for weight in weights:
        digest.update(view(weight).tobytes())
    return digest.hexdigest()
