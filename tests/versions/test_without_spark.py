"""For the slim package in an environment that has neither PySpark nor Java."""

import importlib.util

import numpy as np
import pytest
from support import (
    assert_same_weights,
    classified_rows,
    estimator,
    plain_twin,
    smooth_regressor,
    table,
)

import orcalike
from orcalike.cli.main import main
from orcalike.cluster.spark.java import find_java_home


def test_a_pandas_frame_trains_on_two_workers():
    assert not any(map(importlib.util.find_spec, ("pyspark", "py4j", "raydp")))
    with pytest.raises(orcalike.ClusterError, match="found no Java"):
        find_java_home()
    x, y = classified_rows(90)
    with orcalike.init() as context:
        est, rows = estimator(smooth_regressor), table(features=x, label=y)
        plain = plain_twin(est, smooth_regressor)
        est.fit(rows, 2, 20, shuffle=False, verbose=0)
        plain.fit(x, y, 20, 2, shuffle=False, verbose=0)
        assert_same_weights(est, plain)
        np.testing.assert_allclose(est.predict(rows)["prediction"], plain(x)[:, 0], atol=1e-5)
        with pytest.raises(orcalike.ClusterError, match="pip install raydp"):
            context.spark  # noqa: B018


def test_doctor_misses_nothing(capsys):
    main(["doctor"])
    shown = capsys.readouterr().out
    for check in ("Java", "Versions", "Spark", "Cluster"):
        assert f"ok       {check}" in shown
