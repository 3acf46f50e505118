"""A Keras model as a regressor of Spark ML."""

import pyarrow as pa

from orcalike.errors import ModelError
from orcalike.estimator import Estimator
from orcalike.inference.output_columns import is_one_value
from orcalike.ml.stages import Convert, KerasStage, KerasStageModel
from orcalike.model.signature import TensorSpec


class KerasRegressorModel(KerasStageModel):
    """A fitted `KerasRegressor`. `transform` adds `prediction` as a double, and needs no Ray.

    Attributes:
        estimator: The trained `orcalike.Estimator`, for `get_model`, `register` or `export`.
        history: The `History` of the fit, or `None` for a model that was loaded.
    """

    def _types(self) -> dict[str, pa.DataType]:
        return {"predictionCol": pa.float64()}

    def _converter(self) -> Convert:
        return lambda outputs: {"predictionCol": outputs[:, 0]}


class KerasRegressor(KerasStage):
    """A `pyspark.ml` estimator that trains a Keras model with one value as its output.

    It has the Params of `KerasClassifier`, except `probabilityCol`, `rawPredictionCol` and
    `thresholds`.

    Example:
        >>> regressor = KerasRegressor(model_creator=model_creator, epochs=3, labelCol="price")
        >>> Pipeline(stages=[assembler, regressor]).fit(train).transform(test)
    """

    def _model_for(self, estimator: Estimator, output: TensorSpec) -> KerasRegressorModel:
        if not is_one_value(output.shape):
            raise ModelError(
                f"KerasRegressor needs one value for each row, but the model's output has shape "
                f"{output.shape}. End it with `Dense(1)`, or use `orcalike.Estimator`."
            )
        return KerasRegressorModel(estimator)
