"""Tells what a callback has gathered during a fit from the settings that it was given."""

import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import xxhash

from orcalike.model.callbacks import is_callback
from orcalike.patches.cloudpickle import Pickler
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.patches.keras.layers import tf_variable_of
from orcalike.shipping.user_objects import Slot, has_slots, is_plain, slots_in
from orcalike.state.callbacks import CallbackState, Pickled, is_setup, restore_state
from orcalike.utils.lazy_tf import Callback, Model, Variable

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class StateWatcher:
    """Finds the values of one callback that differ from those at the start.

    Plain values are compared with those that the callback was given. Other objects are compared
    with those that `on_train_begin` has left, since that hook makes them again after a failure.
    """

    def __init__(self, callback: Callback, model: Model, variables: list[Variable]) -> None:
        self._callback = callback
        self._api = keras_api_of(model)
        self._variables = {id(x) for v in variables for x in (v, tf_variable_of(v))}
        self._changed: set[str] = set()  # which stay so, because a hook may change them back
        self._lasting: dict[str, object] | None = None  # the user's objects, by their paths
        self._at_first = self._digests(is_plain)

    def note_beginning(self) -> None:
        """Call it after `on_train_begin`."""
        self._lasting = {slot.path: slot.value for slot in self._slots() if self._enters(slot)}
        self._at_first |= self._digests(lambda value: not is_plain(value))
        self.state()

    def state(self) -> CallbackState:
        """Holds copies, since the callback goes on changing its own lists."""
        state: CallbackState = {}
        for slot in self._slots():
            content = self._pickled(slot)
            if content is None:
                continue
            is_as_at_first = xxhash.xxh3_64_intdigest(content) == self._at_first.get(slot.path)
            if slot.path in self._changed or not is_as_at_first:
                self._changed.add(slot.path)
                opened = pickle.loads if is_plain(slot.value) else Pickled
                state[slot.path] = opened(content)
        return state

    def restore(self, state: CallbackState) -> None:
        self._changed |= state.keys()
        restore_state(self._callback, {path: self._opened(x) for path, x in state.items()})

    def holds_what_cannot_be_copied(self) -> bool:
        """Such as an open file, or a generator."""
        own = (slot for slot in self._slots() if slot.owner is self._callback)
        held = (slot for slot in own if not (self._enters(slot) or callable(slot.value)))
        return any(self._pickled(slot) is None for slot in held)

    def _slots(self) -> list[Slot]:
        return [slot for slot in slots_in(self._callback, self._enters) if not is_setup(slot.path)]

    def _enters(self, slot: Slot) -> bool:
        if is_setup(slot.path) or not has_slots(slot.value) or self._is_shared(slot.value):
            return False
        return self._lasting is None or self._lasting.get(slot.path) is slot.value

    def _is_shared(self, value: object) -> bool:
        """Whether a copy would be cut off from the model, or from a callback."""
        if id(value) in self._variables or self._api.is_optimizer(value) or is_callback(value):
            return True
        keras = self._api.keras
        return isinstance(value, keras.layers.Layer) and not isinstance(value, keras.metrics.Metric)

    def _digests(self, wanted: Callable[[object], bool]) -> dict[str, int]:
        contents = {slot.path: self._pickled(slot) for slot in self._slots() if wanted(slot.value)}
        return {path: xxhash.xxh3_64_intdigest(x) for path, x in contents.items() if x is not None}

    def _pickled(self, slot: Slot) -> bytes | None:
        """`None` for what is not copied as a whole."""
        if is_plain(slot.value):
            return pickle.dumps(slot.value)
        is_tool = slot.owner is self._callback and is_of_keras(type(slot.owner))  # such as a writer
        if is_tool or isinstance(slot.value, _CODE) or self._enters(slot):
            return None
        output = io.BytesIO()
        try:
            _Pickler(output, self._lasting or {}, self._is_shared).dump(slot.value)
        except Exception:
            return None
        return output.getvalue()

    def _opened(self, value: Any) -> Any:
        """Always a copy, since a snapshot may be used again."""
        content = value.content if isinstance(value, Pickled) else pickle.dumps(value)
        return _Unpickler(io.BytesIO(content), self._lasting or {}).load()


class _Pickler(Pickler):
    """Names the user's classes and objects that every worker has, and refuses what is shared."""

    def __init__(
        self, file: io.BytesIO, lasting: dict[str, object], is_shared: Callable[[object], bool]
    ) -> None:
        super().__init__(file)
        self._paths = {id(value): path for path, value in lasting.items()}
        self._is_shared = is_shared

    def persistent_id(self, value: Any) -> str | None:
        return self._paths.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if self._is_shared(value):
            raise pickle.PicklingError
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Opens what a `_Pickler` on any worker has written."""

    def __init__(self, file: io.BytesIO, lasting: dict[str, object]) -> None:
        super().__init__(file)
        self._lasting = lasting

    def persistent_load(self, path: str) -> object:
        return self._lasting[path]
