"""Opens what a later Keras has saved.

Keras writes every argument of a layer into its files, and an earlier Keras refuses those that it
does not know. An argument that still has its default changes nothing, so it can be left out.
"""

import importlib
import inspect
import io
import json
import zipfile
from typing import Any

from packaging.version import Version

from orcalike.patches.keras.api import KERAS_3

_CONFIG = "config.json"
# The arguments that Keras added between 3.13 and 3.16, and their defaults.
_DEFAULTS = {
    "ignore_class": None,
    "input_axes": None,
    "label_smoothing": 0.0,
    "oov_method": "floormod",
    "output_axes": None,
    "renorm": False,
    "renorm_clipping": None,
    "renorm_momentum": 0.99,
    "salt": None,
    "sliding_window": None,
    "use_gate": False,
}
_EARLIER_NAMES = {("keras.layers", "GroupedQueryAttention"): "GroupQueryAttention"}


def keras_version_of(archive: bytes) -> str:
    metadata = zipfile.Path(io.BytesIO(archive), "metadata.json")
    return json.loads(metadata.read_bytes())["keras_version"]


def is_from_later_keras(archive: bytes) -> bool:
    saved = Version(keras_version_of(archive))
    return saved.major > 2 and saved > Version(KERAS_3.keras.__version__)


def for_installed_keras(archive: bytes) -> bytes:
    if not is_from_later_keras(archive):
        return archive
    with zipfile.ZipFile(io.BytesIO(archive)) as old:
        config = json.loads(old.read(_CONFIG))
        plainer = without_later_defaults(config)
        if plainer == config:
            return archive
        with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as new:
            for name in old.namelist():
                new.writestr(name, json.dumps(plainer) if name == _CONFIG else old.read(name))
    return rewritten.getvalue()


def without_later_defaults(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(without_later_defaults, node))
    if not isinstance(node, dict):
        return node
    node = {key: without_later_defaults(value) for key, value in node.items()}
    earlier = _EARLIER_NAMES.get((str(node.get("module")), str(node.get("class_name"))))
    if earlier:
        node["class_name"] = earlier
    config = node.get("config")
    if isinstance(config, dict) and (known := _arguments_of(node)):
        for name, default in _DEFAULTS.items():
            if name in config and name not in known and config[name] == default:
                del config[name]
    return node


def _arguments_of(node: dict[str, Any]) -> set[str]:
    """Empty unless the node is an object of one of Keras's own classes."""
    if str(node.get("module")).partition(".")[0] != "keras":
        return set()
    try:
        bases = getattr(importlib.import_module(node["module"]), node["class_name"]).__mro__
    except (AttributeError, ImportError, KeyError):
        return set()  # Keras's own error names the class
    return {name for base in bases for name in inspect.signature(base.__init__).parameters}
