"""Each mistake gets its own message on the driver, and leaves the estimator usable."""

import os

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from pyspark.sql import functions as F
from support import (
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    frame,
    plain_twin,
    regressor,
    small_regressor,
)

import orcalike
from orcalike import Estimator

X, Y = classified_rows(24)
DATA = batches_of(X, Y)


@pytest.fixture(scope="module")
def df(spark):
    return frame(spark, id=range(24), features=X, label=Y)


@pytest.fixture(scope="module")
def shared():
    return estimator(regressor)


@pytest.fixture
def est(shared):
    """An estimator that must still train, from unharmed weights, after the test's mistake."""
    before = shared.get_model()
    yield shared
    assert_same_weights(shared, before, 0)
    assert np.isfinite(shared.fit(DATA, verbose=0)["loss"][0])


def at_row_17(value, otherwise):
    return F.when(F.col("id") == 17, value).otherwise(F.col(otherwise))


BAD_TABLES = {
    "missing column": (
        lambda df: df,
        {"feature_cols": "featurs"},
        r"'featurs' in `feature_cols` does not exist\. Did you mean 'features'\?",
    ),
    "no default column": (
        lambda df: df.withColumnRenamed("label", "y"),
        {},
        r"`label_cols=\[\.\.\.\]`.*no column 'label'.*'id', 'features', 'y'",
    ),
    "unusable type": (
        lambda df: df.withColumn("features", F.create_map(F.lit("a"), "id")),
        {},
        r"'features' in `feature_cols` has type map.*withColumn.*\['some_key'\]",
    ),
    "no rows": (lambda df: df.where("id < 0"), {}, "`data` has no rows"),
    "no partitions": (lambda df: df.limit(0), {}, "`data` has no rows"),
    "wrong shape": (
        lambda df: df.withColumn("features", F.slice("features", 1, 3)),
        {},
        r"'features' has rows of shape \(3,\), but the model's input 'features' takes shape \(4,\)",
    ),
    "one short row": (
        lambda df: df.withColumn("features", at_row_17(F.slice("features", 1, 3), "features")),
        {},
        r"'features' has rows of length 3 and of length 4.*takes shape \(4,\)",
    ),
    "null": (
        lambda df: df.withColumn("label", at_row_17(None, "label")),
        {},
        "Column 'label' has a null",
    ),
    "labels that would broadcast": (
        lambda df: df,
        {"label_cols": "features"},
        r"'features' has labels of shape \(4,\) a row.*has shape \(1,\)",
    ),
    "spark fails": (
        lambda df: df.withColumn("label", at_row_17(F.raise_error("bad row"), "label")),
        {},
        r"(?s)Spark failed while computing `data`.*bad row.*\.log",
    ),
}


@pytest.mark.parametrize("mistake", BAD_TABLES)
def test_bad_tables(est, df, mistake):
    change, options, message = BAD_TABLES[mistake]
    with pytest.raises(orcalike.DataError, match=message):
        est.fit(change(df), **options)


def test_bad_validation_data_is_found_before_training(est, df):
    with pytest.raises(orcalike.DataError, match="`validation_data` has no rows"):
        est.fit(df, validation_data=df.where("id < 0"))


def test_a_creator_whose_order_differs_between_workers_is_refused(shared):
    def data_creator(config, batch_size):
        order = np.random.default_rng().permutation(24)
        return batches_of(X[order], Y[order])(config, batch_size)

    with pytest.raises(orcalike.DataError, match="different rows on different workers"):
        shared.evaluate(data_creator)


def test_objects_passed_as_data(est, spark):
    train_ds = tf.data.Dataset.from_tensor_slices((X, Y))
    tensor, model = tf.constant(X), regressor({})
    for name, what in [
        ("train_ds", "a tf.data.Dataset"),
        ("tensor", "a tensor"),
        ("model", "a Keras model"),
        ("spark", "a SparkSession"),
    ]:
        message = rf"(?s)`{name}`, passed as `data`, is {what}.*def \w+_creator\(config"
        with pytest.raises(orcalike.ShippingError, match=message):
            est.fit({"train_ds": train_ds, "tensor": tensor, "model": model, "spark": spark}[name])


def test_objects_captured_by_creators_and_callbacks(est, spark):
    train_ds, base = tf.data.Dataset.range(3), regressor({})
    with pytest.raises(orcalike.ShippingError, match=r"(?s)holds `train_ds`.*def data_creator"):
        est.fit(lambda config, batch_size: train_ds.batch(batch_size))
    with pytest.raises(orcalike.ShippingError, match=r"(?s)holds `base`.*def model_creator"):
        Estimator.from_keras(lambda config: base)
    logger = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: spark.range(1))
    with pytest.raises(orcalike.ShippingError, match=r"`callbacks\[0\]` holds `spark`.*Session"):
        est.fit(DATA, callbacks=[logger])


def test_an_exception_on_one_worker_has_its_traceback_and_is_not_retried(est, tmp_path):
    def explode_on_worker_one(batch, logs):
        if orcalike.worker_context().rank == 1 and batch == 1:
            with open(tmp_path / "attempts", "a") as attempts:
                attempts.write("x")
            raise ValueError("no such customer")

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=explode_on_worker_one)
    with pytest.raises(orcalike.UserCodeError, match="Worker 1 raised ValueError: no such") as info:
        est.fit(DATA, batch_size=4, callbacks=[callback])

    assert info.value.rank == 1
    assert 'in explode_on_worker_one\n    raise ValueError("no such customer")' in str(info.value)
    assert (tmp_path / "attempts").read_text() == "x"


def test_after_a_creator_raises_on_rank_0_alone_the_next_model_trains(
    shared, tmp_path, monkeypatch
):
    def fails_on_rank_0(config):
        if os.getpid() != config["driver"] and orcalike.worker_context().rank == 0:
            raise ValueError("only here")
        return small_regressor(keras.layers.Dense(11))

    def next_creator(config):  # its gradient has another length, and so another collective
        return small_regressor(keras.layers.Dense(13))

    shared.evaluate(DATA, verbose=0)  # so that the workers are up, and trace ahead at once
    monkeypatch.setenv("ORCALIKE_COLLECTIVE_TIMEOUT_S", "30")
    x, y = classified_rows(8)
    pq.write_table(pa.table({"features": list(x), "label": y}), path := tmp_path / "rows.parquet")
    files = orcalike.datasets.TabularDataset.from_parquet_files(path)  # traced while they are read
    with pytest.raises(orcalike.UserCodeError, match="only here"):
        estimator(fails_on_rank_0, config={"driver": os.getpid()}).fit(files, verbose=0)

    est = estimator(next_creator)
    plain = plain_twin(est, next_creator)
    est.fit(files, shuffle=False, verbose=0)
    plain.fit(x, y, shuffle=False, verbose=0)
    assert_same_weights(est, plain)


@pytest.mark.slow
def test_a_failure_inside_the_graph_frees_the_worker_that_waits_in_the_all_reduce():
    est = estimator(classifier)
    labels = np.where(np.arange(24) == 23, 9, Y)  # only worker 1 gets the class that is too high
    with pytest.raises(orcalike.UserCodeError, match=r"(?s)Worker 1 raised.*label value of 9"):
        est.fit(batches_of(X, labels), batch_size=8)
    assert est.fit(DATA, batch_size=8, verbose=0).epoch == [0]
    assert int(est.get_model().optimizer.iterations) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 5000}, r"num_workers=5000.*can hold at most \d+ such workers"),
        ({"cores_per_worker": 5000}, r"cores_per_worker=5000.*at most 0"),
        ({"memory_per_worker": "900t"}, r"memory_per_worker=900\.0 TiB.*at most 0"),
    ],
)
def test_more_workers_than_the_cluster_can_ever_hold(options, message):
    with pytest.raises(orcalike.ClusterError, match=message):
        Estimator.from_keras(regressor, **options)
