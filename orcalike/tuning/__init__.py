"""Hyperparameter search on Ray Tune."""

from orcalike.tuning.auto_estimator import AutoEstimator

__all__ = ["AutoEstimator"]
