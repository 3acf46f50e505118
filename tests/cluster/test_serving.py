"""Every way of scoring raw columns gives what plain Keras gives."""

import keras
import mlflow
import numpy as np
import pytest
import raw_model
import requests
import sequences
from mlflow_servers import mlflow_server
from pyspark.errors import PythonException
from raw_model import ARGUMENTS, NEW, assert_scored
from spark_ml_checks import (
    X,
    assert_a_restarted_stream_agrees,
    assert_sql_agrees,
    in_order,
    new_rows,
    numbers,
)
from support import classifier, estimator

from orcalike import ArgumentError, Estimator, ModelError, make_spark_converter


@pytest.fixture(scope="module")
def est():
    return raw_model.trained()


@pytest.fixture(scope="module")
def expected(est):
    return raw_model.by_plain_keras(est)


def test_predict_and_the_sql_function(spark, est, expected):
    assert_sql_agrees(spark, est, expected)


def test_a_stream_that_is_stopped_and_restarted(spark, est, expected, registry, tmp_path):
    loaded = mlflow.pyfunc.load_model(est.register("streamed").uri).get_raw_model()
    assert_a_restarted_stream_agrees(spark, [est, loaded], expected, tmp_path)


def test_pyfunc_and_mlflows_spark_function(spark, est, expected, registry):
    uri = est.register("in-spark").uri
    assert_scored(mlflow.pyfunc.load_model(uri).predict(NEW), expected)
    result = mlflow.pyfunc.spark_udf(spark, uri)(*ARGUMENTS).alias("s")
    assert_scored(in_order(new_rows(spark).select("id", result).select("id", "s.*")), expected)

    of_arrays = estimator(classifier)
    function = mlflow.pyfunc.spark_udf(spark, of_arrays.register("of-arrays").uri)
    rows = numbers(spark).selectExpr("id", "array(a, b, c, d) features").coalesce(1)
    scored = in_order(rows.select("id", function().alias("y")))
    np.testing.assert_allclose(list(scored["y"]), of_arrays.get_model()(X), atol=1e-5)


@pytest.mark.slow
def test_mlflows_spark_function_refuses_to_part_groups(spark, registry):
    ranker, rows = estimator(sequences.ranker(), 0), sequences.searches()
    ranker.fit(rows, feature_cols=["a", "b"], label_cols="grade", group_col="query", verbose=0)
    function = mlflow.pyfunc.spark_udf(spark, ranker.register("ranker").uri)
    df = spark.createDataFrame(rows[["a", "b", "query"]]).coalesce(1)
    with pytest.raises(PythonException, match="all rows of one 'query' together"):
        df.select(function()).collect()


@pytest.mark.slow
def test_mlflow_models_serve(est, expected, registry, tmp_path):
    serve = "models", "serve", "-m", est.register("served").uri, "--env-manager=local"
    rows = NEW[ARGUMENTS].astype({"visits": "Int64"})
    records = rows.to_json(orient="records")
    with mlflow_server(tmp_path, *serve, MLFLOW_TRACKING_URI=registry) as address:

        def post(body):
            json = {"Content-Type": "application/json"}
            return requests.post(f"{address}/invocations", body, headers=json, timeout=60)

        split = rows.to_json(orient="split")
        for form, data in [
            ("dataframe_records", records),
            ("inputs", records),
            ("dataframe_split", split),
        ]:
            answer = post(f'{{"{form}": {data}}}')
            assert answer.ok, answer.text
            assert_scored(answer.json()["predictions"], expected)
        empty = post('{"dataframe_records": [{"site": null, "visits": null, "amount": null}]}')
        assert_scored(empty.json()["predictions"], expected[4:5])
        misspelt = post('{"dataframe_records": [{"sight": "a", "visits": 1, "amount": 1.0}]}')
        assert (misspelt.status_code, "site" in misspelt.text) == (400, True)


def test_arguments_follow_the_fit_and_mistakes_are_named(spark, tmp_path):
    def creator(config):
        a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
        model = keras.Model([a, b], keras.layers.Dense(1)(a - 2 * b))
        model.compile("sgd", "mse")
        return model

    df, est = numbers(spark).coalesce(1), estimator(creator)
    est.fit(df, feature_cols=["b", "a"], verbose=0)
    est.fit(df, verbose=0)
    est.save(tmp_path / "model.keras")
    function = Estimator.load(tmp_path / "model.keras").as_udf(on_invalid="null")
    assert function.__doc__ == "Takes 'b', 'a'."
    with_null = df.selectExpr("id", "b", "if(id = 0, null, a) a")
    scored = in_order(with_null.select("id", function("b", "a").alias("y")))["y"]
    expected = est.get_model()([X[1:, :1], X[1:, 1:2]])[:, 0]
    np.testing.assert_allclose(scored, [np.nan, *expected], atol=1e-5)
    with pytest.raises(Exception, match=r"got 1 argument\. It takes 'b', 'a'"):
        df.select(function("b")).collect()
    with pytest.raises(Exception, match="'a' has type string, but it had type float"):
        df.select(function("b", df["a"].cast("string"))).collect()


def test_a_random_model_is_not_run_twice_for_one_column():
    def creator(config):
        class Dropout(keras.layers.Dropout):
            def call(self, x):
                return super().call(x, training=config["always"])

        return keras.Sequential([keras.Input((4,)), Dropout(0.5)])

    made = [estimator(creator, config={"always": always}).as_udf() for always in (False, True)]
    assert [function.deterministic for function in made] == [True, False]


def test_what_a_stream_cannot_do(spark):
    stream = spark.readStream.format("rate").load().selectExpr("value features", "value label")
    for call in (estimator(classifier).fit, estimator(classifier).evaluate):
        with pytest.raises(ArgumentError, match="only `predict` takes"):
            call(stream)
    with pytest.raises(ArgumentError, match="only `predict` takes"):
        make_spark_converter(stream)
    unbuilt = estimator(lambda _: keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(ArgumentError, match="inputs are known"):
        unbuilt.predict(stream)
    with pytest.raises(ModelError, match="epochs=0"):
        estimator(classifier, transform=lambda batch: batch).predict(stream)


def test_a_function_of_a_part(spark):
    def creator(config):
        a, b = keras.Input((1,), name="first"), keras.Input((1,), name="second")
        tower = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)], name="tower")
        return keras.Model([a, b], a * tower(b))

    df, est = numbers(spark).coalesce(1), estimator(creator)
    est.recompile(lambda model, _: model.compile("sgd", "mse"))
    est.fit(df, feature_cols=["c", "a"], verbose=0)
    function = est.as_udf(using=lambda model: model.get_layer("tower"))
    assert function.__doc__ == "Takes 'a'."
    scored = in_order(df.select("id", function("a").alias("y")))["y"]
    np.testing.assert_allclose(
        scored, est.get_model().get_layer("tower")(X[:, :1])[:, 0], atol=1e-6
    )
