"""Train Keras models on Spark DataFrames across a Ray cluster."""

from orcalike import datasets
from orcalike.cluster.context import Context, init, shutdown
from orcalike.cluster.worker_context import WorkerContext, worker_context
from orcalike.datasets.converter import SparkConverter, make_spark_converter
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
    "SparkConverter",
    "StorageError",
    "UserCodeError",
    "WorkerContext",
    "datasets",
    "init",
    "make_spark_converter",
    "shutdown",
    "worker_context",
]
