"""A prediction sits beside its own row."""

import random
from collections.abc import Iterator

import keras
import numpy as np
import pandas as pd
import pytest
import ray.data
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F
from spark_checks import assert_only_features_cross, assert_values_cross_unchanged
from support import classified_rows, estimator, frame, predictions, regressor, small_regressor

import orcalike
from orcalike.data.sources.ray import dataset
from orcalike.data.sources.spark import frame as spark_source

X, Y = classified_rows(30)


def test_beside_its_row_with_a_random_order_and_a_random_column(spark):
    noise = F.udf(lambda: random.SystemRandom().random(), "double").asNondeterministic()
    df = spark.range(0, 200, 1, 3).orderBy(noise())
    df = df.withColumn("features", F.array(noise(), F.rand(), F.col("id") / 200, F.lit(1.0)))
    est = estimator(regressor)

    rows = est.predict(df).collect()

    assert sorted(row.id for row in rows) == list(range(200))
    expected = est.get_model()(np.array([row.features for row in rows]))[:, 0]
    np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-5)


def test_a_lazy_prediction_keeps_the_weights_of_its_moment(spark):
    df = frame(spark, features=X, label=Y)
    est = estimator(regressor)
    before, lazy = est.get_model(), est.predict(df)
    est.fit(df, epochs=2, verbose=0)

    assert lazy.schema["prediction"].dataType.simpleString() == "float"
    np.testing.assert_allclose(predictions(lazy), before(X)[:, 0], atol=1e-6)
    assert np.abs(predictions(est.predict(df)) - predictions(lazy)).max() > 0.01


def test_columns_are_joined_in_the_order_given_and_vectors_work(spark):
    sparse = X * (np.arange(120).reshape(30, 4) % 5 == 0)
    df = frame(spark, **{name: sparse[:, i] for i, name in enumerate("abcd")}, label=Y)
    df = VectorAssembler(inputCols=list("dcba"), outputCol="vector").transform(df)
    by_columns, by_vector = estimator(regressor), estimator(regressor)
    losses = [
        by_columns.fit(df, feature_cols=list("dcba"), verbose=0)["loss"],
        by_vector.fit(df, feature_cols="vector", verbose=0)["loss"],
    ]

    assert losses[0] == pytest.approx(losses[1])
    expected = by_columns.get_model()(sparse[:, ::-1])[:, 0]
    result = by_vector.predict(df, output_cols="score")
    np.testing.assert_allclose(predictions(result, "score"), expected, atol=1e-5)
    assert result.drop("score").collect() == df.collect()


def test_outputs_of_any_rank_and_a_table_without_rows(spark):
    def creator(config):
        x = keras.Input((4,), name="features")
        return keras.Model(x, {"grid": keras.layers.Reshape((2, 2))(x), "first": x[:, 0]})

    df = frame(spark, features=X)
    est = estimator(creator)  # not compiled, which predicting does not need
    result = est.predict(df)

    np.testing.assert_array_equal(predictions(result, "grid"), X.reshape(30, 2, 2))
    np.testing.assert_array_equal(predictions(result, "first"), X[:, 0])
    assert est.predict(df.limit(0)).count() == 0
    with pytest.raises(orcalike.ArgumentError, match="already has a column 'features'"):
        est.predict(df, output_cols=["features", "other"])


def test_dropout_that_stays_on_is_independent_in_every_partition_and_call(spark):
    def creator(config):
        class MonteCarlo(keras.layers.Dropout):
            def call(self, x, training=False):
                return super().call(x, training=True)

        return keras.Sequential([keras.Input((40,)), MonteCarlo(0.5)])

    est = estimator(creator)
    df = spark.range(0, 2, 1, 2).selectExpr("array_repeat(1.0f, 40) features")
    assert len({tuple(row) for _ in range(3) for row in predictions(est.predict(df))}) == 6


def test_only_the_features_cross_and_other_columns_of_any_type_stay(spark):
    assert_only_features_cross(spark)


def test_large_integers_beside_nulls_and_a_predicted_nan_cross_unchanged(spark):
    assert_values_cross_unchanged(spark)


def test_the_users_own_pandas_functions_before_and_after_get_pandas(spark):
    @F.pandas_udf("double")
    def doubled(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        return (batch.mul(2).astype("float64") for batch in batches)

    def creator(config):
        return keras.Sequential([keras.Input((1,), name="features"), keras.layers.Rescaling(3)])

    df = spark.range(0, 5, 1, 1).select(doubled(F.col("id")).alias("features"))
    result = estimator(creator).predict(df).select(doubled("prediction").alias("prediction"))
    for _ in range(2):  # the second time in processes that have predicted
        assert predictions(result).tolist() == [0, 12, 24, 36, 48]


@pytest.mark.parametrize("engine, is_loaded", [("spark", False), ("spark", True), ("ray", False)])
def test_only_weights_are_sent_apart_from_tasks(engine, is_loaded, spark, monkeypatch, tmp_path):
    def creator(config):
        return small_regressor(*(keras.layers.Dense(700) for _ in range(2)), optimizer="adam")

    def note_size(share):
        def noting(*arguments):
            sizes["shared"] = len(ray.cloudpickle.dumps(arguments[-1]))
            return share(*arguments)

        return noting

    (est := estimator(creator)).fit((X, Y), verbose=0)
    model, sizes = est.get_model(), {}
    if is_loaded:  # then the file's weights go too
        est.save(tmp_path / "model.keras")
        est = orcalike.Estimator.load(tmp_path / "model.keras")
    if engine == "spark":
        monkeypatch.setattr(spark_source, "broadcast", note_size(spark_source.broadcast))
        lazy = est.predict(frame(spark, features=X).repartition(3))
        rows = [(row.features, row.prediction) for row in lazy.collect()]
    else:
        monkeypatch.setattr(dataset, "in_object_store", note_size(dataset.in_object_store))
        lazy = est.predict(ray.data.from_pandas(pd.DataFrame({"features": list(X)})))
        rows = [(row["features"], row["prediction"]) for row in lazy.take_all()]
    features, found = map(np.array, zip(*rows, strict=True))
    np.testing.assert_allclose(found, model(features)[:, 0], atol=1e-4)
    assert sizes["shared"] == pytest.approx(4 * model.count_params() * (1 + is_loaded), rel=0.05)
