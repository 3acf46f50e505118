"""Keras's global settings, which belong to one estimator and must reach no other.

A model has those of the driver at its first creation, and whatever its creator then sets.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from orcalike.model.building.seeding import global_state_lock
from orcalike.patches.keras.api import KERAS_2, KERAS_3, keras_api_of, keras_apis_in_use
from orcalike.utils.lazy_tf import Model

# By the name of a Keras package, and then of the setting.
Settings = Mapping[str, Mapping[str, Any]]

_OF_MODELS: weakref.WeakKeyDictionary[Any, Settings] = weakref.WeakKeyDictionary()
_to_put_back: dict[object, dict[str, dict[str, Any]]] = {}  # for each open block, the oldest first


def current_settings() -> dict[str, dict[str, Any]]:
    for api in keras_apis_in_use():
        api.check_version()
    with global_state_lock:
        return {api.package: api.settings() for api in keras_apis_in_use()}


def keep_settings_for(model: Model) -> None:
    package = keras_api_of(model).package
    _OF_MODELS[model] = {package: current_settings()[package]}


def settings_of(model: Model) -> Settings:
    return _OF_MODELS.get(model, {})


def floatx_of(model: Model) -> str:
    return settings_of(model)[keras_api_of(model).package]["floatx"]


@contextlib.contextmanager
def with_settings_of(model: Model) -> Iterator[None]:
    """For building and tracing, during which no other thread may change the settings."""
    with global_state_lock, using_settings(settings_of(model)):
        yield


@contextlib.contextmanager
def using_settings(settings: Settings) -> Iterator[None]:
    """Blocks of several threads may end in any order."""
    key = object()
    with global_state_lock:
        _to_put_back[key] = current_settings()
        _apply(settings)
    try:
        yield
    finally:
        with global_state_lock:
            keys = list(_to_put_back)
            own = _to_put_back.pop(key)
            for later in keys[keys.index(key) + 1 :][:1]:  # which will put them back instead
                for api in (api for api in (KERAS_3, KERAS_2) if api.package in own):
                    shared = set(own[api.package]) - set(api.settings_of_a_thread)
                    handed_on = {name: own[api.package].pop(name) for name in shared}
                    _to_put_back[later].setdefault(api.package, {}).update(handed_on)
            _apply(own)


def _apply(settings: Settings) -> None:
    for api in keras_apis_in_use():
        for name, value in settings.get(api.package, {}).items():
            api.set_setting(name, value)
