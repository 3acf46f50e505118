"""A Keras model as a classifier of Spark ML."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa

from orcalike.data.columns.labels import decoded
from orcalike.errors import ArgumentError, ModelError
from orcalike.estimator import Estimator
from orcalike.inference.class_scores import class_scores
from orcalike.ml.params import ClassifierParams
from orcalike.ml.stages import Convert, KerasStage, KerasStageModel
from orcalike.model.classes import Classes
from orcalike.model.signature import TensorSpec


class KerasClassifierModel(KerasStageModel, ClassifierParams):
    """A fitted `KerasClassifier`. Its `transform` needs no Ray.

    It adds the vectors `rawPrediction` and `probability`, and the number of the class as the double
    `prediction`.

    Attributes:
        estimator: The trained `orcalike.Estimator`, for `get_model`, `register` or `export`.
        history: The `History` of the fit, or `None` for a model that was loaded.
    """

    @property
    def numClasses(self) -> int:
        """The number of classes."""
        return len(self.estimator._store.rules.classes or ())

    def _types(self) -> dict[str, pa.DataType]:
        vector = pa.list_(pa.float64())
        return {"rawPredictionCol": vector, "probabilityCol": vector, "predictionCol": pa.float64()}

    def _converter(self) -> Convert:
        store = self.estimator._store
        (classes,) = store.classes_in(store.signature()).values()
        given = self._values_of(["thresholds"]).get("thresholds")
        if given is None:
            return functools.partial(_columns, classes, None)
        if len(given) != self.numClasses or min(given) < 0 or given.count(0) > 1:
            raise ArgumentError(
                f"`thresholds` must hold a positive number for each of the {self.numClasses} "
                f"classes, of which one may be 0; got {given}."
            )
        return functools.partial(_columns, classes, np.array(given))


class KerasClassifier(KerasStage, ClassifierParams):
    """A `pyspark.ml` estimator that trains a Keras classifier on labels from 0 upwards.

    The model ends in a unit for each class, or in one unit for two classes. It gives probabilities,
    or logits if its loss has `from_logits=True`. Each argument is a Param. Those of
    `Estimator.from_keras` and `Estimator.fit` mean what they do there.

    Args:
        model_creator: A function of `config` that returns a compiled model.
        featuresCol: A column of vectors or arrays, or several columns as in `feature_cols`.
        labelCol: The column with each row's class.
        weightCol: A column with each row's weight.
        validationIndicatorCol: A boolean column that is true in the rows for validation.
        predictionCol: The name of a new column, as are `probabilityCol` and `rawPredictionCol`. An
            empty name leaves that column out.
        thresholds: A number for each class. The prediction is the class whose probability is the
            largest once it is divided by that. Without it, the `threshold` of the fitted model's
            `estimator` decides between two classes.
        on_invalid: As in `predict`.
        **others: From `from_keras` they are `config`, `num_workers`, `cores_per_worker`,
            `memory_per_worker`, `use_gpu`, `seed`, `max_failures`, `fill_nulls`, `padding`,
            `missing_labels`, `experiment`, `batch_norm`, `lazy_embeddings`, `check`,
            `communication`, `compression` and `spare_workers`. From `fit` they are `epochs`,
            `batch_size`, `class_weight`, `validation_split`, `validation_freq`, `steps_per_epoch`,
            `shuffle`, `bucket_by_length`, `callbacks` and `verbose`, which is 0 by default.

    Example:
        >>> classifier = KerasClassifier(model_creator=model_creator, epochs=3, num_workers=2)
        >>> Pipeline(stages=[indexer, assembler, classifier]).fit(train).transform(test)
    """

    def _model_for(self, estimator: Estimator, output: TensorSpec) -> KerasClassifierModel:
        if len(output.shape) > 1 or None in output.shape:
            raise ModelError(
                f"KerasClassifier needs one score for each class, but the model's output has shape "
                f"{output.shape}. End it with a Dense layer, or use `orcalike.Estimator`."
            )
        (units,) = output.shape or (1,)
        # With classes, a label that is none of them is refused, and one-hot labels are made.
        store, classes = estimator._store, list(range(max(units or 0, 2)))
        store.rules = dataclasses.replace(store.rules, classes=classes)
        return KerasClassifierModel(estimator)


def _columns(
    classes: Classes, thresholds: np.ndarray | None, outputs: np.ndarray
) -> dict[str, np.ndarray]:
    raw, probabilities = class_scores(outputs, are_logits=classes.are_logits)
    if thresholds is None:
        best = decoded(outputs, classes)
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            best = np.nan_to_num(probabilities / thresholds).argmax(axis=1)
    return {"rawPredictionCol": raw, "probabilityCol": probabilities, "predictionCol": best}
