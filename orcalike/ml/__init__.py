"""Keras models as stages of Spark ML's Pipelines. It needs PySpark."""

from orcalike.cluster.spark.sessions import installed_version
from orcalike.errors import ClusterError

if installed_version() is None:
    raise ClusterError("`orcalike.ml` needs PySpark. Run: pip install pyspark")

from orcalike.ml.classification import KerasClassifier, KerasClassifierModel
from orcalike.ml.grids import grid_with_carriers
from orcalike.ml.regression import KerasRegressor, KerasRegressorModel
from orcalike.patches.spark_ml import before_saving_grids

__all__ = ["KerasClassifier", "KerasClassifierModel", "KerasRegressor", "KerasRegressorModel"]

# Spark stores a stage's module, so it must be one that stays.
for _stage in (KerasClassifier, KerasClassifierModel, KerasRegressor, KerasRegressorModel):
    _stage.__module__ = __name__

before_saving_grids(grid_with_carriers)
