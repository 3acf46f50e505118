"""Keeps MLflow from checking and converting the rows for our models, which do that themselves.

By any signature, it would refuse whole numbers among floats, integers with a missing value, and
timestamps with a zone. A signature of `Any` would round large integers, and allows no CSV.
Holds for mlflow>=3.18,<4.
"""

import functools
from typing import Any

LOADER = "orcalike.pyfunc"


@functools.cache
def pass_frames_unchanged() -> None:
    import mlflow.pyfunc
    import pandas as pd

    enforce = mlflow.pyfunc._enforce_schema

    def unless_ours(data: Any, schema: Any, flavor: str | None = None) -> Any:
        if flavor == LOADER and isinstance(data, pd.DataFrame):
            return data
        is_records = isinstance(data, list) and all(isinstance(row, dict) for row in data)
        is_columns = isinstance(data, dict) and all(isinstance(x, list) for x in data.values())
        if flavor == LOADER and (is_records or is_columns):
            return pd.DataFrame(data, dtype=object)
        return enforce(data, schema, flavor)

    mlflow.pyfunc._enforce_schema = unless_ours
