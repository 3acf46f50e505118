"""Runs and registered models, in MLflow. It needs the `tracking` extra.

The store is `MLFLOW_TRACKING_URI`, or else a SQLite file in `ORCALIKE_HOME`.
"""

from orcalike.tracking.registry import ModelVersion, get_model, models
from orcalike.tracking.run_records import Run, get_run, runs
from orcalike.tracking.store import tracking_uri

__all__ = ["ModelVersion", "Run", "get_model", "get_run", "models", "runs", "tracking_uri"]
