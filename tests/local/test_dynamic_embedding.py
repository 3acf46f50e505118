"""What a DynamicEmbedding promises, in plain Keras and by each route out of an estimator."""

import gc
import shutil
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from recommenders import (
    USERS,
    VOCABULARIES,
    WIDTH,
    Recommender,
    as_table,
    assert_same_tables,
    assert_same_vectors,
    clicks,
    first_vectors,
    raw,
    vectors_of,
)
from support import assert_same_logs, estimator, table

from orcalike import ArgumentError, Estimator, ModelError
from orcalike.layers import DynamicEmbedding

pytestmark = pytest.mark.low_priority

DATA = clicks(40)
OPTIONS = {"batch_size": 8, "shuffle": False, "verbose": 0}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def as_tensors(data):
    return tf.data.Dataset.from_tensor_slices(raw(data)).batch(8)


def test_plain_keras_trains_saves_loads_and_exports_it(tmp_path):
    """The last fit meets new ids, and goes on with the optimizer's state of the others."""
    model, plain = Recommender()(), Recommender(is_dynamic=False)()
    for data in (clicks(8, seed=1), DATA):
        history = model.fit(as_tensors(data), epochs=2, shuffle=False, verbose=0).history
        assert_same_logs(history, plain.fit(*data, epochs=2, **OPTIONS).history)
        model.save(tmp_path / "model.keras")
        model = keras.models.load_model(tmp_path / "model.keras")
    expected = plain.predict(DATA[0], verbose=0)
    np.testing.assert_allclose(model.predict(as_tensors(DATA), verbose=0), expected, atol=1e-5)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(raw(DATA)[0]), expected, atol=1e-5)

    for one, data in ((model, [as_tensors(DATA)]), (plain, DATA)):  # which forgets that state
        one.compile(keras.optimizers.Adagrad(0.05), "mse")
        loss = one.fit(*data, **OPTIONS).history["loss"]
        history, earlier = {"loss": loss}, history
    assert_same_logs(history, earlier)


@settings(max_examples=20)
@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), st.randoms(use_true_random=False))
def test_a_first_vector_depends_only_on_the_seed_and_the_id(ids, chance):
    others = [*ids, *range(5)]
    chance.shuffle(others)
    by_id = dict(zip(others, first_vectors("users", np.array(others)).tolist(), strict=True))
    assert first_vectors("users", np.array(ids)).tolist() == [by_id[one] for one in ids]
    assert len(set(map(tuple, by_id.values()))) == len(by_id)
    assert first_vectors("items", np.array(ids))[0].tolist() != by_id[ids[0]]


@pytest.mark.parametrize(
    "initializer",
    [
        keras.initializers.RandomUniform(-1, 3, seed=0),
        keras.initializers.RandomNormal(1, 2, seed=0),
        keras.initializers.TruncatedNormal(1, 2, seed=0),
        keras.initializers.Constant(0.5),
    ],
    ids=lambda x: type(x).__name__,
)
@pytest.mark.parametrize("ids", [np.arange(5000) * 2**32, np.arange(5000).astype(str)])
def test_first_vectors_have_the_initializers_distribution(initializer, ids):
    ours = DynamicEmbedding(8, embeddings_initializer=initializer)(ids, training=True).numpy()
    theirs = initializer(ours.shape).numpy()
    quantiles = np.linspace(0.02, 0.98, 13)
    np.testing.assert_allclose(*(np.quantile(x, quantiles) for x in (ours, theirs)), atol=0.1)
    if ours.std():
        neighbours = np.c_[ours[1:], ours[:-1]]
        assert np.abs(np.corrcoef(neighbours.T) - np.eye(16)).max() < 0.06


def test_rare_unknown_and_masked_ids_get_zeros_and_no_row():
    layer = DynamicEmbedding(2, min_count=3, embeddings_initializer="ones", mask_value="")

    def has_vector(*ids, **options):
        return layer(tf.constant(ids), **options).numpy()[:, 0].tolist()

    assert has_vector("a", "b", "a", "", "", "", training=True) == [0] * 6
    assert has_vector("a", "a", "b", "b") == [0] * 4  # which counts nothing
    assert has_vector("a", "b", "c", "c", "c", training=True) == [1, 0, 1, 1, 1]
    layer.trainable = False
    assert has_vector("a", "b", "", training=True) == [1, 0, 0]
    assert layer.compute_mask(tf.constant(["a", ""])).numpy().tolist() == [True, False]
    rows = layer(tf.ragged.constant([["a"], [], ["b", "c"]]))
    assert rows.to_list() == [[[1, 1]], [], [[0, 0], [1, 1]]]
    assert len(layer.dynamic_table.rows) == 2


def test_every_route_gives_the_same_answers_and_a_loaded_model_trains_on(tmp_path):
    def assert_predicts(actual):
        np.testing.assert_allclose(np.ravel(actual), expected, atol=1e-5)

    first, columns = clicks(8, seed=1), {name: name for name in DATA[0]}
    est, plain = estimator(Recommender(), 0), Recommender(is_dynamic=False)()
    est.fit(as_table(first), feature_cols=columns, **OPTIONS)
    plain.fit(*first, **OPTIONS)
    est.save(tmp_path / "model.keras")
    loaded = Estimator.load(tmp_path / "model.keras", num_workers=0)
    assert b"orcalike rows" not in loaded._store.factory.creator.content
    loaded.fit(as_table(DATA), **OPTIONS)
    plain.fit(*DATA, **OPTIONS)
    both = {name: np.concatenate([first[0][name], x]) for name, x in DATA[0].items()}, None
    assert_same_tables(loaded, plain, both)

    rows = as_table(DATA)
    rows.loc[0, "user"] = 12345  # an unknown id, whose vector is zeros
    users = plain.get_layer("users").embeddings
    unused = min(set(range(len(USERS))) - set(both[0]["user"]))
    users.value[unused].assign(np.zeros(WIDTH))
    x = DATA[0] | {"user": np.r_[unused, DATA[0]["user"][1:]]}
    expected = plain.predict(x, verbose=0)[:, 0]
    assert_predicts(loaded.predict(rows)["prediction"])
    loaded.export(tmp_path / "1")
    tensors = {name: tf.constant(rows[name].tolist()) for name in columns}
    served = tf.saved_model.load(tmp_path / "1")
    assert_predicts(served.serve(tensors)["prediction"])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # as TensorFlow Serving does
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "1"))
        signature = graph.signature_def["serving_default"]
        feeds = {signature.inputs[name].name: rows[name].tolist() for name in columns}
        assert_predicts(session.run(signature.outputs["prediction"].name, feeds))
    loaded.save_weights(tmp_path / "model.weights.h5")
    est.load_weights(tmp_path / "model.weights.h5")
    assert_predicts(est.predict(rows)["prediction"])
    tower = est.predict(rows, feature_cols="user", using=lambda model: model.get_layer("users"))
    np.testing.assert_allclose(np.stack(tower["prediction"]), users.numpy()[x["user"]], atol=1e-5)

    def with_new_optimizer(model, config=None):
        model.compile(keras.optimizers.Adagrad(0.05), "mse", metrics=["mae"])

    with_new_optimizer(plain)
    plain.fit(*DATA, **OPTIONS)
    loaded.recompile(with_new_optimizer)
    for one in (est, loaded):  # neither has the slots of the optimizer before
        one.fit(as_table(DATA), **OPTIONS)
        assert_same_tables(one, plain, both)


@keras.saving.register_keras_serializable("tests")
class Towers(keras.Model):
    """As in KerasRS's examples, only the loss calls one tower, and passes it no `training`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.users = DynamicEmbedding(2, name="users")
        self.top = keras.layers.Dense(2)
        self.items = DynamicEmbedding(2, name="items")

    def call(self, x):
        return self.users(x["user"])

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        scores = tf.reduce_sum(y_pred * self.top(self.items(x["item"])), axis=1)
        return tf.reduce_mean((scores - 1) ** 2)


def test_a_subclassed_model_has_only_the_datas_ids_and_keeps_them_in_its_file(tmp_path):
    def creator(config):
        (model := Towers()).compile("adagrad")
        return model

    rows = table(user=["a", "b", "a"], item=[2**60, 2**60 + 1, 5])
    est = estimator(creator, 0)
    est.fit(rows, feature_cols={"user": "user", "item": "item"}, verbose=0)
    est.evaluate(table(user=["c"], item=[6]), verbose=0)
    est.save(tmp_path / "model.keras")
    loaded = Estimator.load(tmp_path / "model.keras", num_workers=0)
    for one in (est, loaded):
        one.fit(rows[:1], verbose=0)
    for name, column in (("users", "user"), ("items", "item")):
        assert vectors_of(est, name).keys() == set(rows[column])
        assert vectors_of(loaded, name) == vectors_of(est, name)


@pytest.mark.filterwarnings("ignore:.*HDF5")
def test_keras_shows_it_and_keeps_its_rows_in_an_h5_file(tmp_path, capsys):
    model = keras.Sequential([keras.Input((), dtype="int64"), DynamicEmbedding(2)])
    expected = model(np.arange(3), training=True)
    model.summary()
    assert "DynamicEmbedding" in capsys.readouterr().out
    model.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(
        keras.models.load_model(tmp_path / "model.h5")(np.arange(3)), expected
    )


def test_a_table_that_is_too_large_to_score_is_refused_and_can_still_be_read(monkeypatch, tmp_path):
    est = estimator(Recommender(), 0)
    with pytest.raises(ModelError, match="has no rows yet"):
        est.embeddings("users")
    est.fit(raw(DATA), **OPTIONS)
    monkeypatch.setenv("ORCALIKE_MAX_SCORED_TABLES", "1k")
    for call in (lambda: est.predict(raw(DATA)[0]), lambda: est.export(tmp_path), est.as_udf):
        with pytest.raises(ModelError, match=r"take at least 1\.\d KiB.*may hold 1.0 KiB"):
            call()
    assert est.predict(lambda config, size: as_tensors(DATA)).shape == (40, 1)
    vectors = pa.list_(pa.float32())
    assert est.embeddings("users").schema == pa.schema({"id": pa.int64(), "vector": vectors})
    assert est.embeddings("items").schema == pa.schema({"id": pa.string(), "vector": vectors})
    with pytest.raises(
        ArgumentError, match=r"no Embedding or DynamicEmbedding named 'head'.*users"
    ):
        est.embeddings("head")


def test_mistakes_in_the_layer_are_named():
    with pytest.raises(ArgumentError, match="cannot use this GlorotUniform"):
        DynamicEmbedding(4, embeddings_initializer="glorot_uniform")
    with pytest.raises(ArgumentError, match="`min_count` must be"):
        DynamicEmbedding(4, min_count=0)
    with pytest.raises(ModelError, match=r'got float32.*dtype="int64"'):
        DynamicEmbedding(4)(keras.Input((3,)))
    with pytest.raises(ModelError, match="`mask_value` cannot be 0"):
        DynamicEmbedding(4, mask_value=0)(keras.Input((3,), dtype="string"))
    (layer := DynamicEmbedding(4))(tf.constant([1]))
    with pytest.raises(ModelError, match="has int64 ids, and now gets string"):
        layer(tf.constant(["1"]))


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ("Lamb", {}, "with Lamb, which may need the whole table"),
        ("SGD", {"gradient_accumulation_steps": 2}, "with `gradient_accumulation_steps`"),
        ("SGD", {"use_ema": True}, "with `use_ema`"),
    ],
)
def test_an_optimizer_that_needs_the_whole_table_is_refused(optimizer, options, message):
    with pytest.raises(ModelError, match=message):
        estimator(Recommender(True, optimizer, options), 0).fit(raw(DATA), **OPTIONS)


def test_what_checkpoint_6_and_rows_1_stored_still_opens(tmp_path):
    """Both hold `Recommender(min_count=2)` after three steps, the checkpoint in three files."""
    shutil.unpack_archive(FIXTURES / "checkpoint-v6.zip", tmp_path)
    resumed = estimator(Recommender(min_count=2), 0, model_dir=tmp_path)
    resumed.fit(raw(DATA), 5, steps_per_epoch=1, resume="force", **OPTIONS)
    loaded = Estimator.load(FIXTURES / "model-v4-rows-v1.keras", num_workers=0)
    loaded.fit(raw(tf.nest.map_structure(lambda x: x[24:], DATA)), **OPTIONS)
    plain = Recommender(min_count=2)()
    plain.fit(as_tensors(DATA), shuffle=False, verbose=0)
    for name in VOCABULARIES:
        actual = vectors_of(resumed, name)
        expected = plain.get_layer(name)(tf.constant(np.array(list(actual), object).tolist()))
        assert len(actual) == len(plain.get_layer(name).dynamic_table.rows)
        assert_same_vectors(actual, dict(zip(actual, expected.numpy(), strict=True)))
        assert_same_vectors(vectors_of(loaded, name), actual)


@pytest.mark.parametrize(
    "run", [lambda step: step, tf.function(autograph=False)], ids=["eager", "traced"]
)
def test_two_optimizers_cannot_share_the_slots_of_one_table(run):
    layer, optimizers = DynamicEmbedding(2), [keras.optimizers.Adagrad() for _ in range(2)]

    def step():
        for optimizer in optimizers:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(tf.constant([1])))
            weights = layer.trainable_weights
            optimizer.apply(tape.gradient(loss, weights), weights)

    with pytest.raises(ModelError, match="Two optimizers take turns"):
        [run(step)() for _ in range(2)]


def test_the_hash_table_is_freed_with_its_layer():
    (layer := DynamicEmbedding(2))(tf.constant([1]), training=True)
    handle = layer.dynamic_table.rows.index.resource_handle
    assert tf.raw_ops.LookupTableSizeV2(table_handle=handle) == 1
    del layer
    gc.collect()
    with pytest.raises(tf.errors.NotFoundError):
        tf.raw_ops.LookupTableSizeV2(table_handle=handle)
