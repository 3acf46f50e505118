"""Lets a serving signature take columns whose names TensorFlow would refuse."""

import keyword
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

_OPERATION_NAME = re.compile(r"[A-Za-z0-9.][\w./>-]*(?<!/)", re.ASCII)


def as_keyword(name: str) -> str:
    """What TensorFlow makes of a keyword argument, when it defines a function and in each call."""
    plain = "".join(letter if letter.isalnum() else "_" for letter in name)
    return plain if plain[:1].isalpha() else f"arg_{plain}"


def tensor_names(columns: Iterable[str]) -> dict[str, str]:
    """For each column a name that suits both an operation and a Python argument."""
    names: dict[str, str] = {}
    taken = {*keyword.kwlist, "self"}
    # Those that can keep their names choose first.
    for column in sorted(columns, key=lambda name: name != as_keyword(name)):
        name = column
        if not _OPERATION_NAME.fullmatch(name):
            name = as_keyword(re.sub(r"\W", "_", column, flags=re.ASCII))
        base, number = name, 0
        while as_keyword(name) in taken or name.lower() in taken:  # operations ignore case
            name = f"{base}_{(number := number + 1)}"
        taken |= {as_keyword(name), name.lower()}
        names[column] = name
    return names


def restore_column_names(folder: str, names: Mapping[str, str]) -> None:
    """Servers look inputs up in the SignatureDef, whose keys may be any text."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    columns = {name: column for column, name in names.items() if name != column}
    if not columns:
        return
    graph = Path(folder, "saved_model.pb")
    saved = SavedModel.FromString(graph.read_bytes())
    for signature in saved.meta_graphs[0].signature_def.values():
        for name in columns.keys() & set(signature.inputs):
            signature.inputs[columns[name]].CopyFrom(signature.inputs[name])
            del signature.inputs[name]
    graph.write_bytes(saved.SerializeToString())
    Path(folder, "fingerprint.pb").unlink(missing_ok=True)  # optional, and of the graph as it was
