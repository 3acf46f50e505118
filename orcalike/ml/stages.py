"""What the classifier and the regressor share: each is a thin layer over an `Estimator`."""

import abc
import copy
import dataclasses
import uuid
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyspark.ml
from more_itertools import always_iterable
from pyspark.ml.functions import array_to_vector
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame, functions

from orcalike.cluster.spark.sessions import is_dataframe, quoted
from orcalike.data.columns.flat_values import read_flat_values
from orcalike.data.columns.types import is_list
from orcalike.data.sources.base import NewColumns
from orcalike.data.sources.spark.frame import SparkSource
from orcalike.driver.calls.fills import with_stand_ins
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.models.portable import PortableModel
from orcalike.errors import ArgumentError, ModelError
from orcalike.estimator import Estimator
from orcalike.inference.output_columns import among_nulls, to_arrow
from orcalike.ml.params import OF_FIT, OF_FROM_KERAS, ModelParams, TrainingParams
from orcalike.ml.persistence import StageReader, StageWriter
from orcalike.model.signature import TensorSpec
from orcalike.patches.spark_ml import with_uid
from orcalike.reporting.history import History
from orcalike.utils.checks import counted, listing, type_name

_MODEL_FILE, _CODE_FILE = "model.keras", "code.pkl"

# From the model's output, as a matrix of doubles, to the values of each new column.
Convert = Callable[[np.ndarray], dict[str, np.ndarray]]


class KerasStage(pyspark.ml.Estimator, TrainingParams, MLReadable, MLWritable):
    """The base of the two estimators."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self.setParams(**params)

    def _fit(self, dataset: DataFrame) -> "KerasStageModel":
        _check_is_dataframe(dataset)
        if not self._values_of(["model_creator"]):
            raise ArgumentError(f"Pass a `model_creator` to {type(self).__name__}.")
        creator = self.getOrDefault(self.model_creator)
        # It is never shut down, so that its workers stay warm for the next fit.
        estimator = Estimator.from_keras(creator, **self._values_of(OF_FROM_KERAS))
        model = self._model_for(estimator, self._output_of(estimator, dataset))
        model = self._copyValues(with_uid(model, self.uid))
        model._check_new_columns(dataset)
        columns = self._values_of(["weightCol", "validationIndicatorCol"])
        options = self._values_of(OF_FIT)
        # Copies, or a fit would begin with the best score that another fold has left in them.
        options["callbacks"] = list(map(copy.copy, always_iterable(options.get("callbacks"))))
        model.history = estimator.fit(
            dataset,
            feature_cols=self.getFeaturesCol(),
            label_cols=self.getLabelCol(),
            sample_weight_col=columns.get("weightCol") or None,
            validation_col=columns.get("validationIndicatorCol") or None,
            **options,
        )
        return model

    @abc.abstractmethod
    def _model_for(self, estimator: Estimator, output: TensorSpec) -> "KerasStageModel":
        """Checks the output of the untrained model, and prepares the estimator for it."""

    def _output_of(self, estimator: Estimator, dataset: DataFrame) -> TensorSpec:
        inputs = Inputs(estimator._store, 1, self.getFeaturesCol(), labelled=False)
        with with_stand_ins(estimator._store, dataset):
            inputs.add(dataset, "dataset")
            inputs.bind()
        outputs = estimator._store.signature().outputs.items
        if len(outputs) != 1:
            raise ModelError(
                f"{type(self).__name__} needs a model with one output, and this one has "
                f"{counted(len(outputs), 'output')}. Use `orcalike.Estimator` for it."
            )
        return outputs[0]

    def write(self) -> StageWriter:
        return StageWriter(self, {})

    @classmethod
    def read(cls) -> StageReader:
        return StageReader(cls)

    @classmethod
    def _restored(cls, files: dict[str, bytes]) -> Self:
        return cls()


class KerasStageModel(pyspark.ml.Model, ModelParams, MLReadable, MLWritable):
    """The base of the two models."""

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self.estimator = estimator
        self.history: History | None = None

    def _transform(self, dataset: DataFrame) -> DataFrame:
        _check_is_dataframe(dataset)
        self._check_new_columns(dataset)
        if not (fields := self._new_fields()):
            return dataset
        store, unused = self.estimator._store, [uuid.uuid4().hex for _ in range(2)]
        scored = self.estimator.predict(
            _ConvertingSource(dataset, fields, self._converter()),
            feature_cols=self.getFeaturesCol(),
            output_cols=unused[: 1 + bool(store.rules.classes)],
            **self._values_of(["batch_size", "on_invalid"]),
        )
        for field in fields.values():
            if is_list(field.type):
                column = scored[quoted(field.name)]
                # Spark's function fails on a null.
                vector = functions.when(column.isNotNull(), array_to_vector(column))
                scored = scored.withColumn(field.name, vector)
        return scored

    @abc.abstractmethod
    def _types(self) -> dict[str, pa.DataType]:
        """Of the new columns, by the Params that name them. A list becomes a vector."""

    @abc.abstractmethod
    def _converter(self) -> Convert:
        """It runs on the executors, and returns values by the same names."""

    def _new_fields(self) -> dict[str, pa.Field]:
        """As in Spark, an empty name leaves a column out."""
        names = self._values_of(types := self._types())
        return {key: pa.field(names[key], kind) for key, kind in types.items() if names.get(key)}

    def _check_new_columns(self, dataset: DataFrame) -> None:
        taken = {name.casefold() for name in dataset.columns}
        for param, field in self._new_fields().items():
            if field.name.casefold() in taken:
                raise ArgumentError(
                    f"There is already a column {listing([field.name])}. Drop it, or choose "
                    f"another name with `{param}`."
                )
            taken.add(field.name.casefold())

    def write(self) -> StageWriter:
        portable = PortableModel.of(self.estimator._store)
        code = {_CODE_FILE: portable.code} if portable.code else {}
        return StageWriter(self, {_MODEL_FILE: portable.file, **code})

    @classmethod
    def read(cls) -> StageReader:
        return StageReader(cls)

    @classmethod
    def _restored(cls, files: dict[str, bytes]) -> Self:
        portable = PortableModel(files[_MODEL_FILE], files.get(_CODE_FILE))
        return cls(portable.opened_with(Estimator.load))


class _ConvertingSource(SparkSource):
    """A DataFrame that gets Spark ML's columns in the place of `predict`'s own."""

    def __init__(self, df: DataFrame, fields: dict[str, pa.Field], convert: Convert) -> None:
        super().__init__(df, "dataset")
        self._fields, self._convert = fields, convert

    def with_columns(self, new: NewColumns) -> DataFrame:
        fields, convert = self._fields, self._convert

        def compute(table: pa.Table) -> list[pa.Array]:
            output = new.compute(table)[0]
            if not len(scored := output.drop_null()):
                return [pa.nulls(len(output), field.type) for field in fields.values()]
            flat = read_flat_values("output", pa.chunked_array([scored])).values
            values = convert(flat.to_numpy().astype(np.float64).reshape(len(scored), -1))
            is_null = output.is_null().to_numpy(zero_copy_only=False)
            return [
                among_nulls(to_arrow(values[key], field.type), is_null)
                for key, field in fields.items()
            ]

        converted = dataclasses.replace(new, fields=tuple(fields.values()), compute=compute)
        return super().with_columns(converted)


def _check_is_dataframe(dataset: object) -> None:
    if not is_dataframe(dataset):
        raise ArgumentError(
            f"A Spark ML stage takes a Spark DataFrame, got a {type_name(dataset)}. Use "
            "`orcalike.Estimator` for other data."
        )
