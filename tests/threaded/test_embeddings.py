"""Both kinds of table against a plain Embedding in plain Keras, on any number of workers."""

import random

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from recommenders import (
    VOCABULARIES,
    Recommender,
    assert_same_tables,
    assert_same_vectors,
    assert_trains_like_keras,
    clicks,
    raw,
    vectors_of,
)
from support import assert_same_logs, batches_of, estimator, plain_twin

import orcalike
from orcalike.embeddings import plain as plain_tables
from orcalike.layers import DynamicEmbedding
from orcalike.step import embeddings

pytestmark = pytest.mark.low_priority

RANKS = (1, 2, 3, 5)
OPTIMIZERS = [
    ("Adagrad", {}),
    ("SGD", {}),
    ("Adagrad", {"global_clipnorm": 0.1}),
    ("Adam", {}),
    ("Adagrad", {"initial_accumulator_value": 0.0, "epsilon": 0.01}),
    ("Adagrad", {"clipnorm": 0.05}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"epsilon": 0.01}),
    ("Nadam", {"epsilon": 0.01}),
]


@pytest.fixture(autouse=True)
def all_tables_go_by_rows(monkeypatch):
    monkeypatch.setattr(plain_tables, "SMALL_TABLE", 0)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["plain", "dynamic"])
@pytest.mark.parametrize(
    "seed", [n if n < 4 else pytest.param(n, marks=pytest.mark.soak) for n in range(36)]
)
def test_training_equals_keras_for_any_rows_batch_optimizer_and_number_of_workers(seed, is_dynamic):
    """The last batch has fewer rows than there are workers, so that some have none."""
    chance = random.Random(seed)
    batch_size = chance.randint(6, 24)
    data = clicks(batch_size * chance.randint(2, 4) + chance.randint(1, 2), seed)
    creator = Recommender(is_dynamic, *OPTIMIZERS[seed % len(OPTIMIZERS)])
    est, plain = assert_trains_like_keras(creator, RANKS[(seed + 3) % 4], data, batch_size)
    expected = plain.evaluate(*data, batch_size=batch_size, verbose=0, return_dict=True)
    assert_same_logs(est.evaluate(raw(data) if is_dynamic else data, verbose=0), expected)


def lazily(model, data, batch_size):
    """Plain Keras, with the unused rows and their slots put back after each step."""

    def train(x, y):
        used = {"users": x["user"], "items": np.c_[x["item"], x["history"]]}
        tables = {name: model.get_layer(name).embeddings for name in VOCABULARIES}
        variables = [*tables.values(), *model.optimizer.variables]
        before = [variable.numpy() for variable in variables]
        model.train_on_batch(x, y)
        for name, table in tables.items():
            for variable, value in zip(variables, before, strict=True):
                if variable.shape == table.shape:
                    value[used[name]] = variable.numpy()[used[name]]
                    variable.assign(value)

    model.optimizer.build(model.trainable_variables)
    for x, y in tf.data.Dataset.from_tensor_slices(data).batch(batch_size).as_numpy_iterator():
        train(x, y)


@pytest.mark.parametrize(
    ("is_dynamic", "workers", "optimizer", "options"),
    [
        (False, 2, "AdamW", {"weight_decay": 0.5}),
        (True, 2, "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        *(
            pytest.param(is_dynamic, 3, *optimizer, marks=pytest.mark.soak)
            for is_dynamic in (False, True)
            for optimizer in [
                *((name, {}) for name in ("Adam", "Adadelta", "Adamax", "Ftrl", "Lion")),
                ("Adam", {"amsgrad": True, "clipvalue": 0.01}),
                ("Adagrad", {"weight_decay": 0.1}),
                ("RMSprop", {"momentum": 0.5, "epsilon": 0.01}),
            ]
        ),
    ],
)
def test_lazy_embeddings_move_only_the_rows_of_a_batch_also_after_loading(
    is_dynamic, workers, optimizer, options, monkeypatch, tmp_path
):
    monkeypatch.setattr(plain_tables, "SMALL_TABLE", 2**16)  # which lazy ones ignore
    data, plain = clicks(25), Recommender(False, optimizer, options)()
    est = estimator(Recommender(is_dynamic, optimizer, options), workers, lazy_embeddings=True)
    for _ in range(2):
        est.fit(raw(data) if is_dynamic else data, 1, 6, shuffle=False, verbose=0)
        lazily(plain, data, 6)
        est.save(tmp_path / "model.keras")
        est = orcalike.Estimator.load(tmp_path / "model.keras", num_workers=0)
    assert_same_tables(est, plain, data, is_dynamic=is_dynamic)


def test_lazy_embeddings_are_refused_where_they_would_do_nothing():
    est = estimator(Recommender(False, "Lamb"), 0, lazy_embeddings=True)
    with pytest.raises(orcalike.ModelError, match="`lazy_embeddings=True` does not work with Lamb"):
        est.fit(clicks(8), verbose=0)


class TwoUpdates(keras.Model):
    """Its second lookups must see the first update. It passes no `training`."""

    def train_step(self, data):
        for _ in range(2):
            with tf.GradientTape() as tape:
                outputs = self(data[0])
                loss = self.compute_loss(y=data[1], y_pred=outputs)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply(tf.clip_by_global_norm(gradients, 0.3)[0], self.trainable_weights)
        return self.compute_metrics(*data, outputs)


@pytest.mark.parametrize(
    ("is_dynamic", "options"),
    [
        (True, {"model_class": TwoUpdates}),
        (True, {"compiling": {"run_eagerly": True}}),
        (False, {"compiling": {"jit_compile": True}}),
        pytest.param(False, {"model_class": TwoUpdates}, marks=pytest.mark.soak),
        pytest.param(False, {"compiling": {"run_eagerly": True}}, marks=pytest.mark.soak),
        pytest.param(False, {"options": {"use_ema": True}}, marks=pytest.mark.soak),
        pytest.param(
            False, {"options": {"gradient_accumulation_steps": 2}}, marks=pytest.mark.soak
        ),
    ],
    ids=str,
)
def test_other_kinds_of_step(is_dynamic, options):
    workers = 1 if "jit_compile" in str(options) else 2
    assert_trains_like_keras(Recommender(is_dynamic, **options), workers, clicks(13), 6)


def test_ids_are_counted_over_the_whole_batch_and_never_for_a_worker_without_rows():
    data, creator = raw(clicks(25)), Recommender(min_count=4)
    est, plain = estimator(creator, 3), creator()
    history = est.fit(data, 2, 8, shuffle=False, verbose=0)
    batches = tf.data.Dataset.from_tensor_slices(data).batch(8)
    assert_same_logs(history, plain.fit(batches, epochs=2, shuffle=False, verbose=0).history)
    ids, counts = np.unique(data[0]["user"], return_counts=True)
    ids = ids[2 * counts >= 4]
    assert 0 < len(ids) < len(counts)
    expected = dict(zip(ids, plain.get_layer("users")(ids).numpy(), strict=True))
    assert_same_vectors(vectors_of(est, "users"), expected)


def test_tables_whose_ids_follow_from_the_batch_share_one_exchange(monkeypatch):
    """The last table's ids depend on another's rows, so it needs an exchange of its own."""

    def creator(config):
        ids = keras.Input((3,), dtype="int64")
        vectors = [DynamicEmbedding(2)(ids[:, n] % 7 + n) for n in range(3)]
        vectors.append(DynamicEmbedding(2)(keras.ops.argmax(vectors[0], axis=1)))
        model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Add()(vectors)))
        model.compile("adagrad", "mse")
        return model

    def noting(access, lookups, exchanged=embeddings.DividedAccess._exchanged):
        sizes.setdefault(access, []).append(len(lookups))
        return exchanged(access, lookups)

    sizes = {}
    monkeypatch.setattr(embeddings.DividedAccess, "_exchanged", noting)
    data = np.arange(60).reshape(20, 3) ** 2, np.ones((20, 1), "float32")
    est = estimator(creator)
    plain = plain_twin(est, creator)
    history = est.fit(data, 2, 8, shuffle=False, verbose=0)
    assert_same_logs(history, plain.fit(*data, 8, 2, shuffle=False, verbose=0).history)
    assert list(sizes.values())[-1] == [3, 1]


def test_a_masked_history_of_any_length_has_one_answer(tmp_path):
    def creator(config):
        ids = keras.Input((None,), dtype="string", name="history")
        vectors = DynamicEmbedding(3, mask_value="", name="items")(ids)
        mean = keras.layers.GlobalAveragePooling1D()(vectors)
        model = keras.Model(ids, keras.layers.Dense(1)(mean))
        model.compile(keras.optimizers.Adagrad(0.5), "mse")
        return model

    rows = [list("abcdefg"[n % 3 : n % 3 + 1 + n % 4]) for n in range(12)]
    table = pd.DataFrame({"history": rows, "label": np.arange(12.0) % 2})
    est = estimator(creator)
    plain = plain_twin(est, creator)
    padded = tf.ragged.constant(rows).to_tensor()
    history = est.fit(table, 2, 4, shuffle=False, verbose=0)
    expected = plain.fit(padded, table[["label"]].to_numpy(), 4, 2, shuffle=False, verbose=0)
    assert_same_logs(history, expected.history)
    assert set(vectors_of(est, "items")) == set("abcdef")
    alone = [float(plain(tf.constant([row]))[0, 0]) for row in rows]
    est.save(tmp_path / "model.keras")
    for one in (est, orcalike.Estimator.load(tmp_path / "model.keras")):
        np.testing.assert_allclose(one.predict(table)["prediction"], alone, atol=1e-5)


@pytest.mark.soak
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_other_precisions(is_dynamic, policy):
    data = clicks(13)
    keras.config.set_dtype_policy(policy)
    try:
        est, plain = estimator(Recommender(is_dynamic)), Recommender(is_dynamic=False)()
        est.fit(raw(data) if is_dynamic else data, 2, 6, shuffle=False, verbose=0)
        plain.fit(*data, 6, 2, shuffle=False, verbose=0)
    finally:
        keras.config.set_dtype_policy("float32")
    tolerance = 1e-5 if policy == "float64" else 5e-3
    assert_same_tables(est, plain, data, is_dynamic=is_dynamic, tolerance=tolerance)


def test_it_stands_beside_layers_that_adapt_or_draw_and_predicts_a_creator():
    def creator(config):
        inputs = {"x": keras.Input((1,), name="x"), "id": keras.Input((), dtype="int64", name="id")}
        parts = [keras.layers.Normalization()(inputs["x"]), DynamicEmbedding(3)(inputs["id"])]
        joined = keras.layers.Dropout(0.3)(keras.layers.Concatenate()(parts))
        model = keras.Model(inputs, keras.layers.Dense(1)(joined))
        model.compile(keras.optimizers.Adagrad(0.5), "mse")
        return model

    x = {"x": np.arange(15.0, dtype="f4")[:, None], "id": np.arange(15) % 4 * 2**40}
    answers = []
    for workers in (2, 0):
        est = estimator(creator, workers)
        est.fit((x, x["x"] % 2), 2, 4, verbose=0)
        answers.append(est.predict(batches_of(x), verbose=0))
    np.testing.assert_allclose(*answers, atol=1e-5)
    np.testing.assert_allclose(answers[0], est.get_model()(x), atol=1e-5)
