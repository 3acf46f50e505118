"""A checkpoint as a file: a NumPy `.npz` archive of arrays and one JSON entry, with no pickle.

ZIP keeps a CRC-32 of every entry, which is the checksum. Frozen weights, and the arrays of an
embedding table, are not written again if an earlier checkpoint holds them: the index names that
file and its entry.
"""

import collections
import contextlib
import datetime
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import numpy as np

from orcalike.data.batches.plans.base import ORDER_VERSION
from orcalike.errors import ModelError, reported_as
from orcalike.model.signature import TensorSpecs
from orcalike.shipping.user_objects import FACTORIES, MAPPINGS
from orcalike.state.arrays import Arrays, Key, Placement
from orcalike.state.model_state import ModelState, keyed
from orcalike.state.parcels import in_scratch_file
from orcalike.state.position import TrainingPosition
from orcalike.state.segments import table_of
from orcalike.utils.checks import too_new
from orcalike.utils.mapped_files import release_pages

FORMAT_VERSION = 6
_INDEX = "index.json"
_FACTORIES = {factory.__name__: factory for factory in FACTORIES}
# What each tag's content is turned into.
_MAKERS: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes.fromhex,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": lambda parts: collections.deque(*parts),
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": lambda items: collections.Counter(dict(items)),
    "defaultdict": lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "timedelta": lambda parts: datetime.timedelta(*parts),
}


class DamagedCheckpoint(ModelError):
    """The bytes are cut short or altered, or are no checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Lineage:
    """How a checkpoint's fit was called. What is `None` in version 3 is not compared.

    Attributes:
        hyperparameters: The settings of the optimizer, the losses and the layers.
        earlier_fits: The `data`, `epochs`, `arguments`, `history` and `readings` of each
            resumable fit before.
        arguments: A digest of each argument that changes the result.
        callbacks: For each, digests of its `settings`, its `unsaved` state, and if it `steers`.
        epochs: The epoch with which the fit was to end.
        loaded: A digest of the weights that were loaded before the run's first fit.
        fills: The means and the medians that `fill_nulls` has asked for.
        config: Version 3's digest of each entry of `config` and `data_config`.
    """

    hyperparameters: dict[str, Any]
    earlier_fits: list[dict[str, Any]]
    arguments: dict[str, str] | None = None
    callbacks: list[dict[str, Any]] | None = None
    epochs: int | None = None
    loaded: str | None = None
    fills: dict[str, Any] | None = None
    config: dict[str, str] | None = None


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


class Entry(NamedTuple):
    """Where an array is stored. `file` is a name in the same directory, or `None` for this file."""

    file: str | None
    number: int


Opener = Callable[[str], contextlib.AbstractContextManager[IO[bytes]]]


def to_bytes(checkpoint: Checkpoint) -> bytes:
    output = io.BytesIO()
    write(checkpoint, output)
    return output.getvalue()


def from_bytes(content: bytes, name: str) -> Checkpoint:
    return read(io.BytesIO(content), name)


def write(
    checkpoint: Checkpoint, output: IO[bytes], earlier: Mapping[Key, Entry] | None = None
) -> dict[Key, Entry]:
    """Returns where the lasting arrays are. NumPy writes in pieces, so no file is in memory."""
    fields = dict(vars(checkpoint))
    state = fields.pop("state")
    lasting = {key: x for key, x in state.arrays.items() if table_of(key) in state.lasting}
    position = fields.pop("position")
    fields["lineage"] = checkpoint.lineage and vars(checkpoint.lineage)
    fields["bookmark"] = vars(position)
    fields["learned"] = {
        "inputs": state.inputs.to_json(),
        "vocabularies": state.vocabularies,
        "boundaries": state.boundaries,
        "arrays": {key: x for key, x in state.arrays.items() if key not in lasting},
        "tables": state.tables,
    }
    arrays: list[np.ndarray] = []
    index = {"format_version": FORMAT_VERSION, "checkpoint": _encoded(fields, arrays)}
    entries = dict(earlier or {})
    for key in (key for key in lasting if key not in entries):
        entries[key] = Entry(None, len(arrays))
        arrays.append(lasting[key])
    index["tables"] = list(entries.items())
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(_INDEX, json.dumps(index))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
            release_pages()
    return entries


def read(file: IO[bytes], name: str, open_earlier: Opener | None = None) -> Checkpoint:
    with reported_as(DamagedCheckpoint, f"{name} is damaged", Exception):
        with zipfile.ZipFile(file) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format_version"] > FORMAT_VERSION:
                refusal = too_new(name, index["format_version"], FORMAT_VERSION)
                raise ModelError(f"{refusal} Or use another `model_dir`.")
            fields = _decoded(index["checkpoint"], archive)
            entries = {_key(key): Entry(*entry) for key, entry in index.get("tables", ())}
            lasting = _read_lasting(entries, archive, open_earlier)
        learned = fields.pop("learned")
        state = ModelState(
            inputs=TensorSpecs.from_json(learned["inputs"]),
            vocabularies=learned["vocabularies"] or [],
            boundaries=learned.get("boundaries") or [],  # version 1 has none
            arrays=_arrays_in(learned) | lasting,
            tables=learned.get("tables", frozenset()),  # before version 6 there are none
            is_built=True,
        )
        position = TrainingPosition(**fields.pop("bookmark"))
        if not position.step_in_pass:
            position = replace(position, order_version=ORDER_VERSION)
        elif index["format_version"] < 3:
            position = replace(position, order_version=1)
        fields["data"] = _without_memory(fields["data"])
        lineage = fields.get("lineage")
        if lineage:
            lineage.pop("run", None)  # of version 3; now the file's name tells it
            for fit in lineage["earlier_fits"]:
                fit["data"] = _without_memory(fit["data"])
            fields["lineage"] = Lineage(**lineage)
        return Checkpoint(state=state, position=position, **fields)


def _key(stored: Sequence[Any]) -> Key:
    name, placement, *numbers = stored
    return Key(name, Placement(placement), *numbers)


def _read_lasting(
    entries: dict[Key, Entry], archive: zipfile.ZipFile, open_earlier: Opener | None
) -> Arrays:
    """They go to the scratch disk one by one."""
    keys = sorted(entries, key=lambda key: entries[key].file or "")

    def arrays() -> Iterator[np.ndarray]:
        for name, own in itertools.groupby(keys, lambda key: entries[key].file):
            with contextlib.ExitStack() as stack:
                holder = archive
                if name is not None:
                    if open_earlier is None:
                        raise FileNotFoundError(f"some of its weights are in {name}")
                    holder = zipfile.ZipFile(stack.enter_context(open_earlier(name)))
                yield from (_array(holder, entries[key].number) for key in own)

    return dict(zip(keys, in_scratch_file(arrays()), strict=True)) if keys else {}


def _array(archive: zipfile.ZipFile, number: int) -> np.ndarray:
    """Read whole, because only then is the checksum compared."""
    return np.load(io.BytesIO(archive.read(f"{number}.npy")), allow_pickle=False)


def _without_memory(fingerprint: str) -> str:
    """Row orders 1 and 2 depended on `shuffle_memory`, which a table's fingerprint then named."""
    return re.sub(r"shuffled in \d+ bytes", "shuffled", fingerprint)


def _arrays_in(learned: dict[str, Any]) -> Arrays:
    """Before version 5, a checkpoint has a list for each role."""
    if "arrays" in learned:
        return {_key(key): array for key, array in learned["arrays"].items()}
    roles = learned["state"].items()
    return {key: x for role, values in roles for key, x in keyed(role, values).items()}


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
    if isinstance(value, datetime.date):
        return {type(value).__name__: value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, collections.defaultdict) and value.default_factory in FACTORIES:
        return {"defaultdict": _encoded([value.default_factory.__name__, dict(value)], arrays)}
    if isinstance(value, collections.deque):
        return {"deque": _encoded([list(value), value.maxlen], arrays)}
    if isinstance(value, dict):
        tag = type(value).__name__ if type(value) in MAPPINGS else "dict"
        return {tag: [[_encoded(part, arrays) for part in item] for item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_encoded(item, arrays) for item in value]
        tag = type(value).__name__ if isinstance(value, set | frozenset) else "tuple"
        return items if isinstance(value, list) else {tag: items}
    return value


def _decoded(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decoded(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":
        return _array(archive, content)
    if tag == "objects":
        return np.array(_decoded(content, archive), dtype=object)
    return _MAKERS[tag](_decoded(content, archive))
