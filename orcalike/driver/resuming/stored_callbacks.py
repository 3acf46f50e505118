"""What a checkpoint holds of a fit's callbacks, and what the callbacks of a later program get."""

import inspect
from typing import Any

from orcalike.errors import ModelError, warn
from orcalike.model.callbacks import only_reports
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.shipping.digests import digests_by_path
from orcalike.state.callbacks import CallbackState, Pickled
from orcalike.state.checkpoint import Checkpoint
from orcalike.utils.lazy_tf import Callback
from orcalike.utils.redaction import holds_secret

_MEANING_OF_SCORES = ("monitor", "mode")
_PLAIN = "Keep it in numbers, texts or NumPy arrays, or in lists, dicts, sets or deques of those."


class StoredCallbacks:
    """The callbacks of one fit, as the user has given them."""

    def __init__(self, callbacks: list[Callback]) -> None:
        self._callbacks = callbacks
        self.classes = [type(callback).__name__ for callback in callbacks]
        self._settings = [digests_by_path(callback) for callback in callbacks]
        self._has_warned = False

    def storable(self, states: list[CallbackState]) -> list[CallbackState]:
        """A secret that a hook has fetched is left for that hook to fetch again."""
        return [
            {
                path: value
                for path, value in state.items()
                if not isinstance(value, Pickled) and not holds_secret(path, value)
            }
            for state in states
        ]

    def described(self, states: list[CallbackState]) -> list[dict[str, Any]]:
        """For each callback, a digest of each setting, and the paths of state that is left out."""
        descriptions = []
        for callback, settings, state in zip(self._callbacks, self._settings, states, strict=True):
            unsaved = [path for path, value in state.items() if isinstance(value, Pickled)]
            if unsaved and not self._has_warned:
                self._has_warned = True
                warn(
                    f"{_cannot_hold(type(callback).__name__, unsaved[0])}, so `resume=True` will "
                    f"refuse to go on with this fit. {_PLAIN}"
                )
            unchanged = {path: x for path, x in settings.items() if path not in state}
            descriptions.append(
                {"settings": unchanged, "unsaved": unsaved, "steers": not only_reports(callback)}
            )
        return descriptions

    def differ_from(self, checkpoint: Checkpoint) -> bool:
        """Callbacks that only write files do not count."""
        if checkpoint.lineage is None or checkpoint.lineage.callbacks is None:
            return False
        stored = zip(checkpoint.callbacks, checkpoint.lineage.callbacks, strict=True)
        then = [(name, one["settings"]) for name, one in stored if one["steers"]]
        given = zip(self._callbacks, self._settings, strict=True)
        now = [(type(one).__name__, settings) for one, settings in given if not only_reports(one)]
        if [name for name, _ in then] != [name for name, _ in now]:
            return True
        return any(_changed(old[1], new[1]) for old, new in zip(then, now, strict=True))

    def states_from(self, checkpoint: Checkpoint, *, must_be_whole: bool) -> list[CallbackState]:
        """Callbacks are matched by class, so that one may be added or dropped between runs."""
        stored = checkpoint.position.callbacks or []
        descriptions = (checkpoint.lineage and checkpoint.lineage.callbacks) or [{}] * len(stored)
        earlier = list(zip(checkpoint.callbacks, stored, descriptions, strict=True))
        states: list[CallbackState] = []
        for callback, name, now in zip(self._callbacks, self.classes, self._settings, strict=True):
            number = next((n for n, one in enumerate(earlier) if one[0] == name), None)
            if number is None:
                states.append({})
                continue
            _, state, description = earlier.pop(number)
            if must_be_whole and description.get("unsaved"):
                raise ModelError(
                    f"{_cannot_hold(name, description['unsaved'][0])}. To go on with that value as "
                    f'it is at the start, pass `resume="force"`. {_PLAIN}'
                )
            if _changed(description.get("settings", {}), now) & set(_MEANING_OF_SCORES):
                state = {}
            states.append(_without_arguments(callback, state))
        return states


def _cannot_hold(class_name: str, path: str) -> str:
    return f"The callback {class_name} changes `{path}`, which a checkpoint cannot hold"


def _changed(then: dict[str, str], now: dict[str, str]) -> set[str]:
    return {path for path in then.keys() & now.keys() if then[path] != now[path]}


def _without_arguments(callback: Callback, state: CallbackState) -> CallbackState:
    """Before version 4, a checkpoint held a callback's settings among its state."""
    if not is_of_keras(type(callback)):
        return state
    arguments = inspect.signature(type(callback).__init__).parameters
    return {path: value for path, value in state.items() if path not in arguments}
