"""Each mistake gets its own message on the driver, and leaves the estimator usable."""

import keras
import numpy as np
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
    regressor,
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
        lambda df: df.withColumn("features", F.current_timestamp()),
        {},
        r"'features' in `feature_cols` has type timestamp.*\.cast\('double'\)",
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


@pytest.mark.parametrize(
    ("creator", "message"),
    [
        (lambda config, size: tf.data.Dataset.from_tensor_slices((X, Y)), r"\.batch\(batch_size\)"),
        (lambda config, size: None, "returned a NoneType"),
        (batches_of(X), "without labels"),
        (batches_of(X[:, :3], Y), r"gives float32 rows of shape \(3,\).*takes.*shape \(4,\)"),
        (batches_of(X[:0], Y[:0]), "`data` has no rows"),
        (
            lambda config, size: DATA(config, 4).take(3 + orcalike.worker_context().rank),
            "different number or size on different workers",
        ),
    ],
)
def test_bad_creators(est, creator, message):
    with pytest.raises(orcalike.DataError, match=message):
        est.fit(creator)


def test_a_creator_whose_order_differs_between_workers_is_warned_of(shared):
    def data_creator(config, batch_size):
        order = np.random.default_rng().permutation(24)
        return batches_of(X[order], Y[order])(config, batch_size)

    with pytest.warns(orcalike.OrcalikeWarning, match="different labels on different workers"):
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


@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_an_uncompiled_model(df, call):
    est = estimator(lambda config: keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]))
    with pytest.raises(orcalike.ModelError, match=r"not compiled.*model\.compile\("):
        getattr(est, call)(df)


def test_a_creator_that_returns_nothing_or_raises(df):
    with pytest.raises(orcalike.ModelError, match=r"returned a NoneType.*`return model`"):
        estimator(lambda config: None).fit(df)
    with pytest.raises(orcalike.UserCodeError, match="`model_creator` raised KeyError: 'units'"):
        estimator(lambda config: config["units"]).fit(df)


def test_an_output_without_one_row_per_input_row(df):
    def creator(config):
        x = keras.Input((4,), name="features")
        model = keras.Model(x, keras.ops.reshape(keras.layers.Dense(2)(x), (-1, 1)))
        model.compile("sgd", "mse")
        return model

    est = estimator(creator)
    for call in (lambda: est.fit(df), lambda: est.predict(df), lambda: est.fit(DATA)):
        with pytest.raises(orcalike.ModelError, match=r"\(26, 1\) for a batch of 13 rows.*one row"):
            call()


def test_a_train_step_that_bypasses_the_optimizer():
    class ByHand(keras.Sequential):
        def train_step(self, data):
            self.weights[0].assign_add(tf.reduce_mean(data[0]) * tf.ones((4, 1)))
            return {}

    def creator(config):
        model = ByHand([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile()
        return model

    with pytest.raises(orcalike.ModelError, match="each worker would train alone"):
        estimator(creator).fit(DATA)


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


def test_a_loss_that_turns_nan_keeps_the_last_good_weights():
    explode = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch < 2 else 1e30)
    est, calm = estimator(regressor), estimator(regressor)
    calm_history = calm.fit(DATA, 2, 4, verbose=0)

    message = r"loss became (NaN|infinite) in epoch 3.*good weights, from the end of epoch 2"
    with pytest.raises(orcalike.NonFiniteLossError, match=message) as info:
        est.fit(DATA, 5, 4, callbacks=[explode], verbose=0)
    assert info.value.history["loss"] == pytest.approx(calm_history["loss"])
    assert_same_weights(est, calm, 0)

    with pytest.warns(orcalike.OrcalikeWarning, match="Training stopped"):
        est.fit(DATA, 5, 4, initial_epoch=2, callbacks=[explode, keras.callbacks.TerminateOnNaN()])
    assert est.fit(DATA, verbose=0) == calm.fit(DATA, verbose=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size` must be an integer of at least 1, got 0"),
        ({"epochs": 1.5}, "`epochs` must be an integer"),
        ({"class_weight": [1, 2]}, "`class_weight` must map class numbers"),
        ({"callbacks": [keras.callbacks.EarlyStopping]}, r"Add `\(\)`"),
        ({"validation_data": lambda config: None}, r"called with \(config, batch_size\)"),
        ({"verbose": "loud"}, "`verbose` must be"),
    ],
)
def test_bad_arguments(shared, options, message):
    with pytest.raises(orcalike.ArgumentError, match=message):
        shared.fit(DATA, **options)
