"""A checkpoint as a file: a NumPy `.npz` archive of arrays and one JSON entry, with no pickle.

ZIP keeps a CRC-32 of every entry, which is the checksum.
"""

import io
import json
import zipfile
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from orcalike.distributed.fit_plan import TrainingPosition
from orcalike.errors import ModelError, reported_as
from orcalike.model.signature import TensorSpecs
from orcalike.model.state import VARIABLES, ModelState
from orcalike.utils.checks import too_new
from orcalike.utils.mapped_files import release_pages

FORMAT_VERSION = 3
_INDEX = "index.json"


class DamagedCheckpoint(ModelError):
    """The bytes are cut short or altered, or are no checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Lineage:
    """Whose checkpoint it is. A run is one estimator's training, over all of its restarts.

    Attributes:
        run: An id that a resumed estimator takes over.
        hyperparameters: The settings of the optimizer, the losses and the layers, and a given seed.
        config: A digest of each entry of `config` and `data_config`, which may hold secrets.
        earlier_fits: The `data`, `epochs` and `history` of each resumable fit before this one.
    """

    run: str
    hyperparameters: dict[str, Any]
    config: dict[str, str]
    earlier_fits: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model's state, with all that a later program needs to go on with its fit."""

    state: ModelState
    position: TrainingPosition
    seed: int
    first_pass: int
    layers: list[str]  # their classes, by which another model is recognised
    callbacks: list[str]  # the classes that the states in `position` belong to
    data: str  # a fingerprint
    lineage: Lineage | None = None  # versions 1 and 2 have none


def to_bytes(checkpoint: Checkpoint) -> bytes:
    write(checkpoint, output := io.BytesIO())
    return output.getvalue()


def from_bytes(content: bytes, name: str) -> Checkpoint:
    return read(io.BytesIO(content), name)


def write(checkpoint: Checkpoint, output: IO[bytes]) -> None:
    """NumPy writes each array in pieces, so the file is never in memory."""
    fields = dict(vars(checkpoint))
    state, position = fields.pop("state"), fields.pop("position")
    fields["lineage"] = checkpoint.lineage and vars(checkpoint.lineage)
    fields["bookmark"] = vars(position)
    fields["learned"] = {
        "inputs": state.inputs.to_json(),
        "vocabularies": state.vocabularies,
        "boundaries": state.boundaries,
        "state": {name: getattr(state, name) for name in VARIABLES},
    }
    arrays: list[np.ndarray] = []
    index = {"format_version": FORMAT_VERSION, "checkpoint": _encoded(fields, arrays)}
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(_INDEX, json.dumps(index))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
            release_pages()


def read(file: IO[bytes], name: str) -> Checkpoint:
    with reported_as(DamagedCheckpoint, f"{name} is damaged", Exception):
        with zipfile.ZipFile(file) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format_version"] > FORMAT_VERSION:
                refusal = too_new(name, index["format_version"], FORMAT_VERSION)
                raise ModelError(f"{refusal} Or use another `model_dir`.")
            fields = _decoded(index["checkpoint"], archive)
        learned = fields.pop("learned")
        state = ModelState(
            inputs=TensorSpecs.from_json(learned["inputs"]),
            vocabularies=learned["vocabularies"] or [],
            boundaries=learned.get("boundaries") or [],  # version 1 has none
            **learned["state"],
        )
        position = TrainingPosition(**fields.pop("bookmark"))
        if index["format_version"] < 3 and position.step_in_pass:
            position = replace(position, order_version=1)
        fields["lineage"] = fields.get("lineage") and Lineage(**fields["lineage"])
        return Checkpoint(state=state, position=position, **fields)


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    """JSON, in which an object is always a tag for what JSON lacks."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": _encoded(value.tolist(), arrays)}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, dict):
        return {"dict": [[_encoded(part, arrays) for part in item] for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encoded(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value


def _decoded(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decoded(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":  # read whole, because only then is the checksum compared
        return np.load(io.BytesIO(archive.read(f"{content}.npy")), allow_pickle=False)
    if tag == "objects":
        return np.array(_decoded(content, archive), dtype=object)
    if tag == "bytes":
        return bytes.fromhex(content)
    return {"dict": dict, "tuple": tuple}[tag](_decoded(content, archive))
