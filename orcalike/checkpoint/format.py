"""A checkpoint as bytes: a NumPy `.npz` archive of arrays and one JSON entry, with no pickle.

ZIP keeps a CRC-32 of every entry, which is the checksum.
"""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.distributed.messages import TrainingPosition
from orcalike.errors import ModelError
from orcalike.model.factory import Learned
from orcalike.model.signature import TensorSpecs
from orcalike.model.state import ModelState
from orcalike.utils.checks import too_new

FORMAT_VERSION = 2
_INDEX = "index.json"


class DamagedCheckpoint(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    learned: Learned
    position: TrainingPosition
    seed: int
    first_pass: int
    layers: list[str]  # their classes, by which another model is recognised
    callbacks: list[str]  # the classes that the states in `position` belong to
    data: str  # a fingerprint


def to_bytes(checkpoint: Checkpoint) -> bytes:
    learned = checkpoint.learned
    assert learned.inputs is not None and learned.state is not None
    fields = {
        **{name: value for name, value in vars(checkpoint).items() if name != "position"},
        "bookmark": vars(checkpoint.position),
        "learned": {
            "inputs": learned.inputs.to_json(),
            "vocabularies": learned.vocabularies,
            "boundaries": learned.boundaries,
            "state": vars(learned.state),
        },
    }
    arrays: list[np.ndarray] = []
    index = {"format_version": FORMAT_VERSION, "checkpoint": _encoded(fields, arrays)}
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(_INDEX, json.dumps(index))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
    return output.getvalue()


def from_bytes(content: bytes, name: str) -> Checkpoint:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format_version"] > FORMAT_VERSION:
                refusal = too_new(name, index["format_version"], FORMAT_VERSION)
                raise ModelError(f"{refusal} Or use another `model_dir`.")
            fields = _decoded(index["checkpoint"], archive)
        learned = fields.pop("learned")
        return Checkpoint(
            learned=Learned(
                inputs=TensorSpecs.from_json(learned["inputs"]),
                vocabularies=learned["vocabularies"],
                boundaries=learned.get("boundaries"),  # version 1 has none
                state=ModelState(**learned["state"]),
            ),
            position=TrainingPosition(**fields.pop("bookmark")),
            **fields,
        )
    except ModelError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise DamagedCheckpoint(f"{type(error).__name__}: {error}") from None


_SIGNS_OF_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(KeyError, OverflowError, TypeError, ValueError),
)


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
