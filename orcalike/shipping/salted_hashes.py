"""Python's `hash` of a text differs in every process, so features must not be made with it."""

import contextlib
import os
import types
from collections.abc import Iterator
from typing import Any

from orcalike.errors import ModelError
from orcalike.patches.tools import with_entry
from orcalike.shipping.serialization import is_users
from orcalike.shipping.user_objects import has_slots, slots_in
from orcalike.utils.checks import global_names


@contextlib.contextmanager
def refusing_salted_hashes(transform: Any) -> Iterator[None]:
    """While this lasts, such a call in the user's function or in its helpers is an error."""
    is_salted = os.environ.get("PYTHONHASHSEED", "random") == "random"
    slots = slots_in(transform) if is_salted and has_slots(transform) else ()
    with contextlib.ExitStack() as stack:
        for one in (transform, *(slot.value for slot in slots)) if is_salted else ():
            is_own = isinstance(one, types.FunctionType) and is_users(one)
            if is_own and "hash" in global_names(one.__code__) and "hash" not in one.__globals__:
                stack.enter_context(with_entry(one.__globals__, "hash", _unsalted))
        yield


def _unsalted(value: Any) -> int:
    parts = value if isinstance(value, tuple) else (value,)
    if any(isinstance(part, str | bytes) for part in parts):
        raise ModelError(
            "`transform` calls `hash` on a text, which gives another number in every process. Use "
            "`zlib.crc32(text.encode())`, or a Hashing layer in the model."
        )
    return hash(value)
