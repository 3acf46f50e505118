"""Train Keras models on Spark DataFrames across a Ray cluster."""

import contextlib
import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from orcalike import cluster  # noqa: F401  (before Ray)
from orcalike.errors import (
    ArgumentError,
    ClusterError,
    DataError,
    ModelError,
    NonFiniteLossError,
    OrcalikeError,
    OrcalikeWarning,
    ShippingError,
    StorageError,
    TrackingError,
    UserCodeError,
)

if TYPE_CHECKING:
    from orcalike import datasets, layers, tracking
    from orcalike.cluster.context import Context, init, shutdown
    from orcalike.cluster.worker_context import WorkerContext, worker_context
    from orcalike.data.columns.padding import Padding
    from orcalike.datasets.converter import SparkConverter, make_spark_converter
    from orcalike.estimator import Estimator
    from orcalike.protocol.events import TimeSplit
    from orcalike.reporting.history import History
    from orcalike.tuning import AutoEstimator

# On conda's Python it must come before pyarrow, which would load the system's older libstdc++.
# On Spark's executors that has already happened, but they have no use for it.
with contextlib.suppress(ImportError):
    import sqlite3  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "AutoEstimator",
    "ClusterError",
    "Context",
    "DataError",
    "Estimator",
    "History",
    "ModelError",
    "NonFiniteLossError",
    "OrcalikeError",
    "OrcalikeWarning",
    "Padding",
    "ShippingError",
    "SparkConverter",
    "StorageError",
    "TimeSplit",
    "TrackingError",
    "UserCodeError",
    "WorkerContext",
    "datasets",
    "init",
    "layers",
    "make_spark_converter",
    "shutdown",
    "tracking",
    "worker_context",
]

# Imported at first use, since every Spark and Ray process imports this file and needs few of them.
_HOMES = {
    "AutoEstimator": "tuning",
    "Context": "cluster.context",
    "Estimator": "estimator",
    "History": "reporting.history",
    "Padding": "data.columns.padding",
    "SparkConverter": "datasets.converter",
    "TimeSplit": "protocol.events",
    "WorkerContext": "cluster.worker_context",
    "init": "cluster.context",
    "make_spark_converter": "datasets.converter",
    "shutdown": "cluster.context",
    "worker_context": "cluster.worker_context",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"orcalike.{_HOMES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"orcalike.{name}"):
            return importlib.import_module(f"orcalike.{name}")
        raise AttributeError(f"module 'orcalike' has no attribute {name!r}")
