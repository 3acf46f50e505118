"""A callback's state: the values that a fit has changed in it, by their paths."""

from dataclasses import dataclass
from typing import Any

from orcalike.model.callbacks import PATH_ATTRIBUTES
from orcalike.patches.keras.layers import FOLDERS_OF_TENSORBOARD, MODEL_OF_CALLBACK
from orcalike.shipping.user_objects import set_slot, slots_in
from orcalike.utils.lazy_tf import Callback

CallbackState = dict[str, Any]

_PATHS = (*PATH_ATTRIBUTES.values(), *FOLDERS_OF_TENSORBOARD)
# Keras flips the sign of `min_delta` when it first sets up a monitor, and would flip it again.
# Paths are left out because a worker may have changed them.
_SETUP = frozenset({*MODEL_OF_CALLBACK, *_PATHS, "params", "min_delta"})


@dataclass(frozen=True)
class Pickled:
    """A value that is not plain. It goes from worker to worker, and into no checkpoint."""

    content: bytes


def is_setup(path: str) -> bool:
    """Whether each process sets this attribute for itself."""
    return path in _SETUP


def restore_state(callback: Callback, state: CallbackState) -> None:
    slots = slots_in(callback, lambda slot: not is_setup(slot.path))
    holders = {"": callback, **{slot.path: slot.value for slot in slots}}
    for path, value in state.items():
        parent, _, name = path.rpartition(".")
        if hasattr(holders.get(parent), "__dict__") and not isinstance(value, Pickled):
            set_slot(holders[parent], name, value)


def restore_states(callbacks: list[Callback], states: list[CallbackState]) -> None:
    for callback, state in zip(callbacks, states, strict=True):
        restore_state(callback, state)
