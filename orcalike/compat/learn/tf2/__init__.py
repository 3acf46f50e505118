"""`bigdl.orca.learn.tf2`."""

from orcalike.compat.learn.tf2.estimator import Estimator

__all__ = ["Estimator"]
