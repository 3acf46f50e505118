"""A short suite on real engines, for each environment that `make test-versions` builds."""

import contextlib
import datetime
import os
import signal
import socket
import subprocess

import keras
import numpy as np
import pandas as pd
import pytest
import raw_model
import sequences
import tenacity
from pages import blocks
from quick_spark import QUICK_JVM, QUICK_SPARK
from reserved_ports import reserved_port
from spark_checks import (
    assert_only_features_cross,
    assert_values_cross_unchanged,
    counted_conversions,
)
from spark_ml_checks import (
    assert_a_restarted_stream_agrees,
    assert_a_search_is_saved_and_loaded,
    assert_sql_agrees,
)
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    frame,
    plain_twin,
    predictions,
    smooth_regressor,
)

import orcalike
from orcalike.cluster.spark.sessions import installed_version
from orcalike.datasets import Catalog, TabularDataset, windows
from orcalike.datasets.lineage import origins_of
from orcalike.patches.spark import is_connect

X, Y = classified_rows(90)
IN_ORDER = {"shuffle": False, "verbose": 0}


@contextlib.contextmanager
def connect_session(folder):
    from pyspark.sql import SparkSession

    port = reserved_port()
    settings = {"connect.grpc.binding.address": "127.0.0.1", "connect.grpc.binding.port": port}
    settings |= {"ui.enabled": "false", "sql.shuffle.partitions": 4}
    command = [f"{os.environ['SPARK_HOME']}/bin/spark-submit", "--driver-java-options", QUICK_JVM]
    command += [f"--conf=spark.{key}={value}" for key, value in settings.items()]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen([*command, "spark-internal"], cwd=folder, stdout=log, stderr=log)
    try:
        patient = tenacity.Retrying(
            stop=tenacity.stop_after_delay(120), wait=tenacity.wait_fixed(1)
        )
        patient(socket.create_connection, ("127.0.0.1", port)).close()
        session = SparkSession.Builder().remote(f"sc://localhost:{port}").getOrCreate()
        yield session
        session.stop()
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture(scope="module", params=["classic", "connect"])
def spark(request, tmp_path_factory):
    if request.param == "connect" and installed_version().major < 4:
        pytest.skip("PySpark 3.5 has no Connect server")
    with orcalike.init(spark_conf=QUICK_SPARK) as context, contextlib.ExitStack() as stack:
        if request.param == "connect":
            stack.enter_context(connect_session(tmp_path_factory.mktemp("server")))
        assert is_connect(context.spark) == (request.param == "connect")
        yield context.spark


def test_the_readmes_example_against_plain_keras(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(blocks("README.md", "python")[0], names)
    est, df = names["est"], names["df"]
    assert names["spark"] is spark
    assert est.evaluate(df)["loss"] < 0.01

    rows = df.toPandas()
    x, y = rows[["a", "b"]].to_numpy(), rows["y"].to_numpy()
    plain = keras.models.load_model("model.keras")
    np.testing.assert_allclose(predictions(est.predict(df)), plain(x)[:, 0], atol=1e-5)

    fresh = estimator(names["model_creator"], config={"lr": 0.01})
    plain = plain_twin(fresh, names["model_creator"], {"lr": 0.01})
    history = fresh.fit(df, 2, 256, feature_cols=["a", "b"], label_cols="y", **IN_ORDER)
    assert_same_logs(history, plain.fit(x, y, 256, 2, **IN_ORDER).history)
    assert_same_weights(fresh, plain)


def test_a_saved_model_goes_on_through_a_killed_worker(spark, tmp_path, capsys):
    est, df = estimator(smooth_regressor), frame(spark, features=X, label=Y)
    plain, mark = plain_twin(est, smooth_regressor), tmp_path / "killed"
    est.fit(df, 1, 20, **IN_ORDER)
    est.save(tmp_path / "model.keras")

    def kill_once(epoch, logs):
        if epoch == 1 and orcalike.worker_context().rank == 1 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    loaded = orcalike.Estimator.load(tmp_path / "model.keras", num_workers=2)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=kill_once)]
    loaded.fit(df, 3, 20, callbacks=callbacks, **IN_ORDER)
    plain.fit(X, Y, 20, 4, **IN_ORDER)
    assert mark.exists()
    assert_same_weights(loaded, plain)


def test_predict_sends_only_its_features_and_changes_no_value(spark):
    assert_only_features_cross(spark)
    assert_values_cross_unchanged(spark)


def test_groups_and_windows_are_predicted_in_spark_as_in_pandas(spark):
    ranker, rows = estimator(sequences.ranker(), 0), sequences.searches()
    ranker.fit(rows, feature_cols=["a", "b"], label_cols="grade", group_col="query", verbose=0)
    scored = ranker.predict(spark.createDataFrame(rows)).orderBy("row")
    np.testing.assert_allclose(predictions(scored), ranker.predict(rows).prediction, atol=1e-6)

    def last_of(table):
        examples = windows(table, 4, 2, time_col="day", series_col="shop").last()
        return forecaster.predict(examples, feature_cols=["sold", "price"])

    forecaster, days = estimator(sequences.forecaster(), 0), sequences.sales()
    ours = predictions(last_of(spark.createDataFrame(days)).orderBy("shop"))
    np.testing.assert_allclose(ours, list(last_of(days).sort_values("shop").prediction), atol=1e-6)


def test_a_pipeline_is_tuned_saved_and_loaded(spark, tmp_path):
    assert_a_search_is_saved_and_loaded(spark, tmp_path)


def test_sql_and_a_stream(spark, tmp_path):
    expected = raw_model.by_plain_keras(est := raw_model.trained())
    assert_sql_agrees(spark, est, expected)
    assert_a_restarted_stream_agrees(spark, [est, est], expected, tmp_path)


def test_a_cached_dataframe_is_converted_once(spark, monkeypatch):
    df, est = frame(spark, features=X, label=Y).cache(), estimator(smooth_regressor)
    conversions = counted_conversions(monkeypatch)
    assert est.evaluate(df, verbose=0) == est.evaluate(df, verbose=0)
    assert len(conversions) == (2 if is_connect(spark) else 1)
    df.unpersist()


def test_adapt_and_the_converter_on_raw_columns(spark):
    def creator(config):
        inputs = {"word": keras.Input((1,), dtype="string"), "size": keras.Input((1,))}
        words = keras.layers.StringLookup(
            4, output_mode="one_hot", pad_to_max_tokens=True, name="words"
        )
        word = words(inputs["word"])
        size = keras.layers.Normalization(name="sizes")(inputs["size"])
        model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate([word, size])))
        model.compile("sgd", "mse")
        return model

    day = datetime.datetime(2026, 1, 2)
    rows = [(word, float(n), day, 1.0) for n, word in enumerate("aaabbc")]
    df = spark.createDataFrame(rows, "word string, size double, at timestamp, label double")
    est = estimator(creator)
    est.adapt(df)
    assert est.get_model().get_layer("words").get_vocabulary() == ["[UNK]", "a", "b", "c"]
    assert np.ravel(est.get_model().get_layer("sizes").mean) == pytest.approx([2.5])
    assert est.predict(df).first()["at"] == day

    converter = orcalike.make_spark_converter(df)
    assert len(converter) == 6
    assert_same_logs(est.evaluate(converter), est.evaluate(df))


def test_a_model_without_an_input_a_datasets_origin_and_sparks_own_errors(spark, tmp_path):
    def creator(config):
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    pd.DataFrame({"features": [1.0, 2.0], "label": [0.0, 1.0]}).to_parquet(tmp_path / "a.parquet")
    catalog = Catalog(tmp_path / "catalog.db")
    catalog.register("pairs", TabularDataset.from_parquet_files(tmp_path / "a.parquet"))
    df = catalog.get("pairs").to_spark().where("label >= 0")
    assert list(map(str, origins_of(df))) == ["pairs:1"]
    est = estimator(creator)
    est.fit(df, verbose=0)
    assert est.get_model().get_weights()[0].shape == (1, 1)

    failing = df.selectExpr("features", "if(label > 0, raise_error('no good'), label) label")
    with pytest.raises(orcalike.DataError, match=r"(?s)Spark failed while computing.*no good"):
        est.fit(failing)

    def deeply(batches, depth=30):
        yield from deeply(batches, depth - 1) if depth else [1 / 0]

    with pytest.raises(orcalike.DataError, match=r"(?s)in deeply.*ZeroDivisionError") as raised:
        est.fit(df.mapInArrow(deeply, df.schema))
    assert "/pyspark/" not in str(raised.value)
    with pytest.raises(orcalike.ShippingError, match="a Spark DataFrame"):
        estimator(lambda config: df.count())


def test_a_converter_with_a_path_is_reused(spark, tmp_path):
    df = spark.range(10).selectExpr("id", "map('a', id) pairs")
    orcalike.make_spark_converter(df, tmp_path)
    written = set(tmp_path.iterdir())
    assert len(orcalike.make_spark_converter(df, tmp_path)) == 10
    assert set(tmp_path.iterdir()) == written
