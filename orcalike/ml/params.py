"""The Params of the stages. Spark's own keep their spelling, and the others that of `Estimator`."""

from collections.abc import Iterable
from typing import Any, Self

from pyspark.ml.param import shared

from orcalike.errors import ArgumentError
from orcalike.patches.spark_ml import new_param
from orcalike.utils.checks import suggestion

# The arguments of the estimator's calls that are Params. One that is not set keeps its default.
OF_FROM_KERAS = (
    *("config", "num_workers", "cores_per_worker", "memory_per_worker", "use_gpu", "seed"),
    *("max_failures", "fill_nulls", "experiment", "check", "communication", "compression"),
    *("spare_workers", "batch_norm", "padding", "lazy_embeddings", "missing_labels"),
)
OF_FIT = (
    *("epochs", "batch_size", "class_weight", "validation_split", "validation_freq"),
    *("steps_per_epoch", "shuffle", "bucket_by_length", "callbacks", "verbose"),
)


class ModelParams(shared.HasFeaturesCol, shared.HasLabelCol, shared.HasPredictionCol):
    """What an estimator and its model both have."""

    featuresCol = new_param("featuresCol", "a column, or several as in `feature_cols` of `fit`")
    batch_size = new_param("batch_size", "the number of rows in one update, over all workers")
    on_invalid = new_param("on_invalid", "'raise', or 'null' for a row that cannot be scored")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(batch_size=32, on_invalid="raise")

    def setParams(self, **params: Any) -> Self:
        """Sets Params by their names.

        Args:
            **params: The values.

        Returns:
            This stage.

        Raises:
            ArgumentError: There is no Param of that name.
        """
        names = [param.name for param in self.params]
        for name in params.keys() - names:
            raise ArgumentError(
                f"{type(self).__name__} has no Param {name!r}.{suggestion(name, names)} "
                "`explainParams()` lists them."
            )
        return self._set(**params)

    def setFeaturesCol(self, value: Any) -> Self:
        return self._set(featuresCol=value)

    def setLabelCol(self, value: str) -> Self:
        return self._set(labelCol=value)

    def setPredictionCol(self, value: str) -> Self:
        return self._set(predictionCol=value)

    def _values_of(self, names: Iterable[str]) -> dict[str, Any]:
        values = {name: self.getOrDefault(name) for name in names if self.isDefined(name)}
        return {name: value for name, value in values.items() if value is not None}


class ClassifierParams(shared.HasProbabilityCol, shared.HasRawPredictionCol, shared.HasThresholds):
    """What a classifier and its model have in addition."""

    def setProbabilityCol(self, value: str) -> Self:
        return self._set(probabilityCol=value)

    def setRawPredictionCol(self, value: str) -> Self:
        return self._set(rawPredictionCol=value)

    def setThresholds(self, value: list[float]) -> Self:
        return self._set(thresholds=value)


class TrainingParams(ModelParams, shared.HasWeightCol, shared.HasValidationIndicatorCol):
    """What only an estimator has."""

    model_creator = new_param(
        "model_creator", "a function of `config` that returns a compiled model"
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(epochs=1, verbose=0)  # a search would print every epoch of every fit

    def setWeightCol(self, value: str) -> Self:
        return self._set(weightCol=value)

    def setValidationIndicatorCol(self, value: str) -> Self:
        return self._set(validationIndicatorCol=value)


for _call, _names in (("from_keras", OF_FROM_KERAS), ("fit", OF_FIT)):
    for _name in _names:
        if not hasattr(TrainingParams, _name):
            setattr(TrainingParams, _name, new_param(_name, f"as in `Estimator.{_call}`"))
