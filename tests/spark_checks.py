"""Checks of what crosses between Spark and Python, which every version of Spark must pass."""

import contextlib
import io

import keras
import numpy as np
from support import estimator, regressor

from orcalike.data.sources.spark.frame import SparkSource


def assert_only_features_cross(spark):
    spare = ["array() empty", "interval 3 months months", "struct(id, id) twice", "null nothing"]
    df = spark.range(0, 2500, 1, 2).selectExpr("id", "array(sin(id), 1, 2, 3) features", *spare)
    df = df.selectExpr("*", "string(raise_error('Spark has computed this column')) unused")
    est = estimator(regressor)
    result = est.predict(df)
    assert result.schema.fields[:-1] == df.schema.fields

    as_text = ["id", *(f"string({name})" for name in ("empty", "months", "twice", "nothing"))]
    assert result.selectExpr(*as_text).collect() == df.selectExpr(*as_text).collect()
    rows = result.selectExpr("features", "prediction", *as_text).collect()
    expected = est.get_model()(np.array([row.features for row in rows]))[:, 0]
    np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-5)

    with contextlib.redirect_stdout(io.StringIO()) as plan:
        result.select("id", "prediction").where("prediction > 0").explain()
    assert plan.getvalue().count("EvalPython") == 1


def assert_values_cross_unchanged(spark):
    def creator(config):
        number, ratio = keras.Input((2,), dtype="int64", name="n"), keras.Input((2,), name="x")
        return keras.Model([number, ratio], {"odd": number % 2, "one": ratio / ratio})

    rows = [([2**60 + 1, None], [0.0, 2.0])]
    df = spark.createDataFrame(rows, "n array<long>, x array<float>")
    (row,) = estimator(creator, fill_nulls={"n": 0}).predict(df).collect()
    np.testing.assert_equal((row.odd, row.one), ([1, 0], [np.nan, 1]))


def counted_conversions(monkeypatch):
    conversions, convert = [], SparkSource.partitions

    def counting(source, columns, context):
        conversions.append(columns)
        return convert(source, columns, context)

    monkeypatch.setattr(SparkSource, "partitions", counting)
    return conversions
