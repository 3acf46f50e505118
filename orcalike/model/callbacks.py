"""What the driver and the workers both know about Keras's callbacks."""

from orcalike.patches.keras.keras3 import KERAS_PACKAGES
from orcalike.utils.checks import is_instance
from orcalike.utils.lazy_tf import Callback

PATH_ATTRIBUTES = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}
_REPORTING = (*PATH_ATTRIBUTES, "RemoteMonitor", "ProgbarLogger")


def is_callback(value: object, name: str = "Callback") -> bool:
    return any(is_instance(value, package, f"callbacks.{name}") for package in KERAS_PACKAGES)


def is_mlflows(callback: object) -> bool:
    return any(kind.__module__.startswith("mlflow.") for kind in type(callback).__mro__)


def only_reports(callback: Callback) -> bool:
    """Whether it writes files or records, and has no effect on the training."""
    return is_mlflows(callback) or any(is_callback(callback, name) for name in _REPORTING)
