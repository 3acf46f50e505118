"""Train Keras models on Spark DataFrames across a Ray cluster."""

from orcalike.cluster.context import Context, init, shutdown
from orcalike.cluster.worker_context import WorkerContext, worker_context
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
    UserCodeError,
)
from orcalike.estimator import Estimator
from orcalike.training.history import History

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ClusterError",
    "Context",
    "DataError",
    "Estimator",
    "History",
    "ModelError",
    "NonFiniteLossError",
    "OrcalikeError",
    "OrcalikeWarning",
    "ShippingError",
    "StorageError",
    "UserCodeError",
    "WorkerContext",
    "init",
    "shutdown",
    "worker_context",
]
