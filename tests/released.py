"""What the release with version 1 of these formats left in `ORCALIKE_HOME`.

It trained `support.regressor` on `TABLE` for two epochs, recorded and registered that model, ran a
job, converted five rows, and searched two learning rates.
"""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

_FEATURES = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
TABLE = pd.DataFrame({"features": list(_FEATURES), "label": _FEATURES.sum(axis=1)})

_WRITTEN_IN = "/tmp/fixture"
_ABSOLUTE_PATHS = [("runs", "artifact_uri"), ("model_versions", "storage_location")]


@pytest.fixture
def released_home(tmp_path, monkeypatch):
    home = tmp_path / "released"
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "home-v1.zip", home)
    with contextlib.closing(sqlite3.connect(home / "mlflow.db")) as database, database:
        for table, column in _ABSOLUTE_PATHS:
            moving = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(moving, [_WRITTEN_IN, str(home)])
    monkeypatch.setenv("ORCALIKE_HOME", str(home))
    return home
