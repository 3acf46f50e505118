"""Train Keras models on Spark DataFrames across a Ray cluster."""

from orcalike import cluster, datasets, tracking  # noqa: F401  (`cluster` before Ray)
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
    TrackingError,
    UserCodeError,
)
from orcalike.estimator import Estimator
from orcalike.reporting.history import History
from orcalike.tuning import AutoEstimator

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
    "ShippingError",
    "SparkConverter",
    "StorageError",
    "TrackingError",
    "UserCodeError",
    "WorkerContext",
    "datasets",
    "init",
    "make_spark_converter",
    "shutdown",
    "tracking",
    "worker_context",
]
