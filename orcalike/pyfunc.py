"""MLflow's `python_function` flavour. Stored models name this module, so it keeps its path."""

import contextlib
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from orcalike.cluster.spark.sessions import time_zone_of_this_task
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.flat_values import read_flat_values
from orcalike.data.columns.names import check_all_exist
from orcalike.data.columns.python_values import CONVERSION_ERRORS, to_arrow_array
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.columns.types import is_list
from orcalike.driver.models.portable import PortableModel
from orcalike.errors import DataError, ModelError, reported_as
from orcalike.estimator import Estimator
from orcalike.patches.mlflow import pass_frames_unchanged
from orcalike.tracking import mlflow_model


class ServedModel:
    """Predicts the pandas DataFrames that MLflow hands over."""

    def __init__(self, directory: Path) -> None:
        description = mlflow_model.check_description(
            directory / mlflow_model.DESCRIPTION_FILE, str(directory)
        )
        own, code = description.flavors[mlflow_model.FLAVOR], directory / mlflow_model.CODE_FILE
        self._raw, self._features = RawColumns.from_json(own["raw_columns"]), own["features"]
        self._results = description.signature.outputs.input_names()
        file = (directory / mlflow_model.MODEL_FILE).read_bytes()
        portable = PortableModel(file, code.read_bytes() if code.exists() else None)
        self._estimator = portable.opened_with(Estimator.load)
        self._estimator._store.remembered.raw_columns = self._raw

    def get_raw_model(self) -> Estimator:
        return self._estimator

    def predict(self, frame: pd.DataFrame) -> Any:
        if zone := time_zone_of_this_task():  # `spark_udf` gives timestamps as its clock times
            self._estimator._store.remembered.raw_columns = replace(self._raw, time_zone=zone)
        group = self._estimator._store.remembered.group
        if zone and group is not None:
            raise ModelError(
                f"The model scores all rows of one {group!r} together, and `spark_udf` would part "
                "them. Use `Estimator.load(uri).predict(df)`."
            )
        unused = [uuid.uuid4().hex for _ in self._results]  # a feature may be named like a result
        scored = self._estimator.predict(
            self._table_of(frame), feature_cols=self._features, group_col=group, output_cols=unused
        )
        scored = scored.select(unused).rename_columns(self._results)
        if scored.num_columns == 1 and is_list(scored.field(0).type):
            return _as_array(scored.column(0))  # `spark_udf` fails on a frame with just that column
        return scored.to_pandas().set_axis(frame.index)

    def _table_of(self, frame: pd.DataFrame) -> pa.Table:
        raw, given = self._raw, {str(name): values for name, values in frame.items()}
        structs = [x for x in given if any(name.startswith(f"{x}.") for name in raw.required)]
        # In the order in which the transform has seen them, since it may go through them all.
        names = dict.fromkeys([*(raw.transform.reads if raw.transform else ()), *raw.required])
        # `spark_udf` fills an absent column with NaN.
        absent = {x for x in raw.optional if x in given and given[x].isna().all()}
        chosen = [name for name in (*names, *structs) if name in given and name not in absent]
        table = pa.table({name: _column(name, given[name]) for name in chosen})
        known = Conversion.of(table.schema).paths
        check_all_exist([*given, *known], raw.required, "model_input")
        return table


def _as_array(column: pa.ChunkedArray) -> np.ndarray:
    with contextlib.suppress(DataError):  # if inner arrays differ in length
        flat = read_flat_values("prediction", column)
        if None not in flat.shape:
            values = flat.values.to_numpy(zero_copy_only=False, writable=True)
            return values.reshape(len(column), *flat.shape)
    return column.to_numpy(zero_copy_only=False)


def _column(name: str, values: pd.Series) -> pa.Array:
    with reported_as(DataError, f"Column {name!r} cannot be read", *CONVERSION_ERRORS):
        return to_arrow_array(values)


def _load_pyfunc(path: str) -> ServedModel:
    model = ServedModel(Path(path))
    pass_frames_unchanged()
    return model
