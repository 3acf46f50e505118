"""Orca's estimator: its results, its formats, and the wrong results that it leaves behind."""

import pickle

import numpy as np
import pandas as pd
import pytest
import ray
import tensorflow as tf
import tf_keras
from support import assert_same_weights, classified_rows, frame

from orcalike.cluster.budget import WORKER_SLOT
from orcalike.compat.data import XShards
from orcalike.compat.data.tf.data import Dataset
from orcalike.compat.data.utils import spark_df_to_pd_sparkxshards
from orcalike.compat.learn.tf2 import Estimator

pytestmark = pytest.mark.slow

X = classified_rows(23)[0]
Y = X.sum(axis=1)
COLUMNS = {"feature_cols": ["x"], "label_cols": ["y"], "verbose": 0}


@pytest.fixture(autouse=True)
def legacy_keras(monkeypatch, spark):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")


@pytest.fixture
def df(spark):
    return frame(spark, x=X, y=Y)


def uncompiled(config):
    ones = tf_keras.initializers.Constant(0.3)
    return tf_keras.Sequential(
        [tf_keras.layers.Dense(1, input_shape=(4,), kernel_initializer=ones)]
    )


def compile_args(config):
    optimizer = tf_keras.optimizers.SGD(0.05, momentum=0.9)
    return {"optimizer": optimizer, "loss": "mse", "metrics": config.get("metrics")}


def linear(config):
    model = uncompiled(config)
    model.compile(**compile_args(config))
    return model


def orca(creator=linear, **options):
    return Estimator.from_keras(model_creator=creator, workers_per_node=2, **options)


def data_creator(config, batch_size):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(batch_size or 23)


def sharding_creator(config, batch_size):
    assert config["batch_size"] == batch_size
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    return rows.shard(config["size"], config["rank"]).batch(batch_size)


INPUTS = {
    "creator": lambda df: data_creator,
    "creator that shards itself": lambda df: sharding_creator,
    "DataFrame": lambda df: df,
    "pandas shards": spark_df_to_pd_sparkxshards,
    "dict shards": lambda df: XShards.partition({"x": X, "y": Y}, 3),
    "Dataset": lambda df: Dataset.from_tensor_slices(
        XShards.partition({"half": X / 2, "sum": Y}, 1)
    ).map(lambda row: (row["half"] * 2, row["sum"])),
    "Ray Dataset": lambda df: ray.data.from_pandas(pd.DataFrame({"x": list(X), "y": Y})),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_an_odd_batch_is_not_rounded_and_matches_plain_keras(kind, df):
    data, config = INPUTS[kind](df), {"metrics": ["mae"]}
    est, plain = orca(config=config), linear(config)
    stats = est.fit(data, epochs=2, batch_size=23, validation_data=data, **COLUMNS)
    expected = plain.fit(X, Y, 23, 2, 0, validation_data=(X, Y)).history
    assert (config, est.num_workers) == ({"metrics": ["mae"]}, 2)
    assert [stats.pop(name) for name in ("verbose", "epochs", "steps")] == [0, 2, 1]
    assert stats == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}
    assert_same_weights(est.get_model(), plain)


@pytest.mark.parametrize("backend", ["ray", "horovod", "spark"])
def test_every_row_is_scored_once_whatever_the_step_count(backend, df, tmp_path):
    est = orca(uncompiled, compile_args_creator=compile_args, backend=backend, model_dir=tmp_path)
    key = "validation_loss" if backend == "spark" else "results"
    expected = {key: pytest.approx(linear({}).evaluate(X, Y, verbose=0), rel=1e-5)}
    for steps in (4, 100):
        assert est.evaluate(df, 5, steps, **COLUMNS) == expected
    assert est.evaluate(data_creator, None, verbose=0) == expected
    stats = est.fit(df, batch_size=5, steps_per_epoch=25, **COLUMNS)
    assert (stats[0] if backend == "spark" else stats)["steps"] == 25
    assert int(est.get_model().optimizer.iterations) == 25
    if backend == "spark":
        assert_same_weights(est.get_model(set_weights=False), linear({}))
        assert "out" in est.predict(df, 8, 0, None, None, None, ["x"], ["out"]).columns


def test_the_types_of_a_dataframes_predictions(spark):
    def outputs(arrange):
        def creator(config):
            a, b = tf_keras.Input((), name="b"), tf_keras.Input((), name="a")
            pair = tf.stack([a, b], axis=1)
            return tf_keras.Model([a, b], arrange(a - b, pair[:, :1], pair, pair[:, None]))

        return orca(creator)

    df = spark.createDataFrame([(5, 2.0, "old")], "a int, b float, prediction string")
    each = outputs(lambda *all_: list(all_))
    result = each.predict(df, feature_cols=["a", "b"], output_cols=list("wxyz"))
    kinds = ["int", "float", "string", "double", "vector", "vector", "array<array<double>>"]
    assert [kind for _, kind in result.dtypes] == kinds
    row = result.first()
    assert (row.w, list(row.x), list(row.y), row.z) == (3, [5], [5, 2], [[5, 2]])
    with pytest.raises(RuntimeError, match="Pass `output_cols`"):
        each.predict(df, feature_cols=["a", "b"])

    listed = outputs(lambda w, x, y, z: [x, y]).predict(df, feature_cols=["a", "b"])
    assert listed.dtypes[2:] == [("prediction", "array<vector>")]
    keyed = outputs(lambda w, x, y, z: {"p": x, "q": y}).predict(df, feature_cols=["b", "a"])
    assert list(keyed.first().prediction["q"]) == [2, 5]


def test_predictions_beside_shards(df):
    est, expected = orca(uncompiled), uncompiled({})(X)
    for data in (INPUTS["dict shards"](df), INPUTS["Dataset"](df)):
        shards = est.predict(data, batch_size=None).collect()
        assert set(shards[0]) == {"x", "y", "prediction"}
        found = np.concatenate([shard["prediction"] for shard in shards])
        np.testing.assert_allclose(found, expected, atol=1e-6)
    rows = pd.concat(est.predict(spark_df_to_pd_sparkxshards(df), feature_cols=["x"]).collect())
    assert (list(rows), type(rows["prediction"].iloc[0])) == (["x", "y", "prediction"], list)
    np.testing.assert_allclose(rows["prediction"].tolist(), expected, atol=1e-6)


def test_strings_are_whole_and_short_arrays_and_nulls_are_refused(spark):
    class Lengths(tf_keras.Model):
        def call(self, inputs):
            assert isinstance(inputs, tuple)
            assert [x.shape.rank for x in inputs] == [1, 1]
            return tf.cast(tf.strings.length(inputs[0]), tf.int64) * inputs[1]

    texts = spark.createDataFrame([("ab", 1), ("abcdef", 10)], "s string, n int").coalesce(1)
    lengths = orca(lambda config: Lengths()).predict(texts, feature_cols=["s", "n"])
    assert [row.prediction for row in lengths.collect()] == [2, 60]

    for rows, message in [
        ([([1.0] * 4, 1.0), ([9.0], 1.0)], "rows of length 1 and of length 4"),
        ([([1.0] * 4, None)], "'y' has a null"),
    ]:
        bad = spark.createDataFrame(rows, "x array<float>, y float").coalesce(1)
        with pytest.raises(RuntimeError, match=message):
            orca().fit(bad, **COLUMNS)


def test_a_map_column_and_a_custom_train_step_on_a_dict(spark):
    class ByName(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = uncompiled({})

        def call(self, row):
            return self.dense(row["inputs"])

        def train_step(self, row):
            return super().train_step((row, row["target"]))

    est, plain = orca(lambda config: ByName(), compile_args_creator=compile_args), linear({})
    shards = XShards.partition({"inputs": X, "target": Y}, 1)
    named = Dataset.from_tensor_slices(shards)
    assert named.get_xshards() is shards
    est.fit(named, batch_size=23, verbose=0)
    plain.fit(X, Y, 23, verbose=0)
    assert_same_weights(est.get_model(), plain)

    maps = spark.createDataFrame([({"inputs": [1.0] * 4},)], "m map<string, array<float>>")
    result = orca(lambda config: ByName()).predict(maps, feature_cols=["m"])
    assert (result.columns, result.first().prediction[0]) == (
        ["m", "prediction"],
        pytest.approx(1.2),
    )


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "folder", "checkpoint"])
def test_training_goes_on_from_each_format_with_its_optimizer(name):
    est, plain, path = orca(), linear({}), f"memory://orca/{name}"
    est.fit(data_creator, batch_size=23, verbose=0)
    if name == "checkpoint":
        (later := orca()).load_checkpoint(est.save_checkpoint(path))
    else:
        est.save(path)
        (later := orca(None)).load(path)
    later.fit(data_creator, batch_size=23, verbose=0)
    plain.fit(X, Y, 23, 2, verbose=0)
    assert_same_weights(later.get_model(), plain)


def test_weights_reach_a_model_that_is_not_built_yet(df, tmp_path):
    class Subclassed(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = tf_keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    def unbuilt():
        return orca(lambda config: Subclassed(), compile_args_creator=compile_args)

    est = unbuilt()
    est.fit(df, **COLUMNS)
    score = pytest.approx(est.evaluate(df, **COLUMNS))
    assert Estimator.latest_checkpoint(str(tmp_path)) is None
    for name in ("weights.h5", "first", "second"):
        est.save_weights(str(tmp_path / name))
    est.save(str(tmp_path / "whole"))
    latest = Estimator.latest_checkpoint(str(tmp_path))
    assert latest == tf.train.latest_checkpoint(tmp_path) == str(tmp_path / "second")
    assert_same_weights(tf_keras.models.load_model(tmp_path / "whole"), est.get_model())

    for path, data in ((latest, df), (tmp_path / "weights.h5", data_creator)):
        (later := unbuilt()).load_weights(path)
        assert later.evaluate(data, **COLUMNS) == score
    old = {"weights": est.get_model().get_weights(), "optimizer_weights": []}
    (tmp_path / "orca.pkl").write_bytes(pickle.dumps(old))
    with pytest.warns(UserWarning, match="starts afresh"):
        (later := unbuilt()).load_checkpoint(tmp_path / "orca.pkl", sample_input=X)
    assert_same_weights(later.get_model(sample_input=X), est.get_model())
    old["optimizer_weights"] = [v.numpy() for v in est.get_model().optimizer.variables()]
    (tmp_path / "orca.pkl").write_bytes(pickle.dumps(old))
    later.load_checkpoint(tmp_path / "orca.pkl")
    assert int(later.get_model().optimizer.iterations) == 1


def test_a_failed_save_raises_and_so_do_other_mistakes(df, tmp_path):
    (tmp_path / "file").write_text("kept")
    est = orca()
    for call, message in [
        (lambda: est.save(tmp_path / "file" / "model.h5"), "Cannot write"),
        (lambda: est.save_weights(tmp_path / "file" / "prefix"), "Cannot write"),
        (lambda: est.save(tmp_path / "file", overwrite=False), "exists"),
        (lambda: est.load(tmp_path / "absent"), "no model"),
        (lambda: est.load(tmp_path / "file"), "cannot load"),
        (lambda: est.fit(df, batch_size=None, **COLUMNS), "only where `data` is a function"),
        (lambda: est.fit(df), "feature_cols"),
        (lambda: orca(config={"batch_size": 4}), "must not have a `batch_size`"),
        (lambda: orca(backend="mpi"), "`backend` must be"),
        (lambda: orca(None).get_model(), "call `load` first"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    assert (tmp_path / "file").read_text() == "kept"
    assert_same_weights(est.get_model(), linear({}))


@pytest.mark.soak
def test_ten_estimators_that_are_never_shut_down_hold_no_more_than_one():
    def held():
        alive = [a for a in ray._private.state.actors().values() if a["State"] == "ALIVE"]
        return len(alive), -ray.available_resources()[WORKER_SLOT]

    shards, kept, after_each = XShards.partition({"x": X, "y": Y}, 2), [], []
    for _ in range(10):
        kept.append(orca())
        assert len(kept[-1].fit(shards, verbose=0)["loss"]) == 1
        after_each.append(held())
    assert all(np.less_equal(after_each[-1], after_each[0]))
    kept[0].shutdown()
    assert "results" in kept[1].evaluate(shards, verbose=0)


def test_a_column_wider_than_its_input_is_only_warned_of_if_the_layers_take_it(spark):
    def creator(config):
        ids, layers = tf_keras.Input((1,)), tf_keras.layers
        model = tf_keras.Model(
            ids, layers.Dense(1)(layers.GlobalMaxPool1D()(layers.Embedding(9, 2)(ids)))
        )
        model.compile("sgd", "mse")
        return model

    ids = np.arange(92).reshape(23, 4) % 9
    est, plain = orca(creator), creator({})
    plain.set_weights(est.get_model().get_weights())
    with pytest.warns(UserWarning, match=r"built for float32 rows of shape \(1,\)"):
        est.fit(frame(spark, x=ids, y=Y), batch_size=23, steps_per_epoch=1, **COLUMNS)
    plain.fit(ids, Y, 23, verbose=0)
    assert_same_weights(est.get_model(), plain)
    with pytest.raises(ValueError, match="Column 'x' has rows of shape"):
        orca().fit(frame(spark, x=np.c_[X, X], y=Y), batch_size=23, steps_per_epoch=1, **COLUMNS)
