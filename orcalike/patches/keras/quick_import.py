"""Imports Keras without the optional packages that it loads at once, and that no step needs.

Where they are installed, they take two fifths of the import, for which each replacement waits.
"""

import importlib
import sys
from typing import Any

from orcalike.patches.keras.api import keras_apis_in_use

_PUT_OFF = ("matplotlib", "sklearn")
_PLOTTING = "keras.src.visualization."
_PLOTTING_NAMES = {"plt": "matplotlib.pyplot", "patches": "matplotlib.patches"}


class _LazyModule:
    """Stands for a module, and imports it when an attribute is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


def import_keras() -> None:
    """A callback can still plot with `keras.visualization`. Only `keras.wrappers` is lost."""
    hidden: dict[str, Any] = dict.fromkeys(set(_PUT_OFF) - sys.modules.keys())
    sys.modules.update(hidden)
    try:
        for api in keras_apis_in_use():
            api.keras  # noqa: B018
    finally:
        for name in hidden:
            del sys.modules[name]
    for module in [one for name, one in list(sys.modules.items()) if name.startswith(_PLOTTING)]:
        for name, meant in _PLOTTING_NAMES.items():
            vars(module)[name] = vars(module).get(name) or _LazyModule(meant)
