"""The user's functions and classes as bytes that a later program can open."""

import io
import pickletools
import platform
from typing import Any

from orcalike.errors import ModelError, reported_as
from orcalike.shipping.serialization import SerializedCode, serialize

_PYTHON = ".".join(platform.python_version_tuple()[:2])


def dumps(values: dict[str, Any]) -> bytes:
    """A line with Python's version, and then a pickle."""
    return f"{_PYTHON}\n".encode() + serialize(values, values).payload


def loads(content: bytes, *, registers: bool = False) -> dict[str, Any]:
    """If it `registers`, Keras learns those of its registered objects that it does not know."""
    version, _, payload = content.partition(b"\n")
    if version.decode() != _PYTHON:  # whose bytecode would crash this one
        raise ModelError(
            f"The model comes with code of your own from Python {version.decode()}, and this is "
            f"Python {_PYTHON}. Open it with that version."
        )
    with reported_as(ModelError, "The model's own code needs a module. Install it", ImportError):
        return SerializedCode[dict[str, Any]].of_payload(payload).load(registers=registers)


def words_in(content: bytes) -> set[str]:
    """Its strings, among which are the names of the modules that it imports."""
    steps = pickletools.genops(io.BytesIO(content.partition(b"\n")[2]))
    return {argument for _, argument, _ in steps if isinstance(argument, str)}
