"""MLflow's `python_function` flavour. Stored models name this module, so it keeps its path."""

import contextlib
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from orcalike.data.columns.flat_values import read_flat_values
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.columns.types import CONVERSION_ERRORS, is_list, to_arrow_array
from orcalike.driver.portable_model import PortableModel
from orcalike.errors import DataError, reported_as
from orcalike.estimator import Estimator
from orcalike.tracking import mlflow_model

_EXACT_IN_A_FLOAT = 2**53


class ServedModel:
    """Predicts the pandas DataFrames that MLflow has checked against the signature."""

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

    def get_raw_model(self) -> Estimator:
        return self._estimator

    def predict(self, frame: pd.DataFrame) -> Any:
        known, optional, transform = self._raw.schema, self._raw.optional, self._raw.transform
        # In the order in which the transform has seen them, since it may go through them all.
        order = dict.fromkeys([*(transform.reads if transform else ()), *frame])
        given = [n for n in order if n not in optional or (n in frame and frame[n].notna().any())]
        table = pa.table({name: _column(frame[name], known.field(name)) for name in given})
        unused = [uuid.uuid4().hex for _ in self._results]  # a feature may be named like a result
        scored = self._estimator.predict(
            self._raw.conformed(table), feature_cols=self._features, output_cols=unused
        )
        scored = scored.select(unused).rename_columns(self._results)
        if scored.num_columns == 1 and is_list(scored.field(0).type):
            return _as_array(scored.column(0))  # `spark_udf` fails on a frame with just that column
        return scored.to_pandas().set_axis(frame.index)


def _as_array(column: pa.ChunkedArray) -> np.ndarray:
    with contextlib.suppress(DataError):  # if inner arrays differ in length
        flat = read_flat_values("prediction", column)
        if None not in flat.shape:
            values = flat.values.to_numpy(zero_copy_only=False, writable=True)
            return values.reshape(len(column), *flat.shape)
    return column.to_numpy(zero_copy_only=False)


def _column(values: pd.Series, known: pa.Field) -> pa.Array:
    with reported_as(DataError, f"Column {known.name!r} cannot be read", *CONVERSION_ERRORS):
        if values.isna().all():  # whatever type pandas has given it
            return pa.nulls(len(values))
        array = to_arrow_array(values)
    is_rounded = pa.types.is_integer(known.type) and pa.types.is_floating(array.type)
    if is_rounded and pc.max(pc.abs(array)).as_py() >= _EXACT_IN_A_FLOAT:
        raise DataError(
            f"Column {known.name!r} has a missing value, so pandas has rounded its large integers. "
            "Fill it before the call."
        )
    return array


def _load_pyfunc(path: str) -> ServedModel:
    return ServedModel(Path(path))
