"""The model gets the tensors and the settings that Keras would give it."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    estimator,
    plain_twin,
    small_regressor,
    table,
)

import orcalike

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

RANDOM = np.random.default_rng(0)
USERS, ITEMS = RANDOM.integers(6, size=(2, 18))
RATINGS = RANDOM.normal(size=18).astype("f4")
PLAIN = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def recommender(combine):
    class Recommender(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = keras.layers.Embedding(6, 3), keras.layers.Embedding(6, 3)
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return combine(self, self.users(x["user"]) * self.items(x["item"]), x["item"])

    def creator(config):
        model = Recommender()
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    return creator


@pytest.mark.parametrize(
    ("combine", "shape", "workers"),
    [
        (lambda model, product, item: tf.reduce_sum(product, axis=1), (-1,), 3),
        (lambda model, product, item: model.dense(product[:, 0, :]), (-1, 1), 2),
        # A vector of ids would broadcast against the column here, and raise no error.
        (
            lambda model, product, item: tf.reduce_mean(
                model.dense(tf.reshape(product, (-1, 3))) + tf.cast(item, "float32") / 9, 1
            ),
            (-1, 1),
            2,
        ),
    ],
    ids=["dot_product", "needs_a_column", "would_broadcast"],
)
def test_scalar_columns_are_vectors_unless_the_model_needs_columns(combine, shape, workers):
    creator, columns = recommender(combine), {"user": "u", "item": "i"}
    est, plain = estimator(creator, workers), creator({})
    rows = table(u=USERS, i=ITEMS, label=RATINGS)
    est.fit(rows, 0, feature_cols=columns, verbose=0)
    plain(x := {"user": USERS.reshape(shape), "item": ITEMS.reshape(shape)})
    plain.set_weights(est.get_model().get_weights())

    assert_same_logs(est.fit(rows, **PLAIN), plain.fit(x, RATINGS, **PLAIN).history)
    assert_same_weights(est, plain)


def test_the_drivers_settings_and_a_creators_own_hold_for_that_estimator_alone(tmp_path):
    def pooling(config):
        model = keras.Sequential([keras.Input((2, 2, 2)), keras.layers.GlobalAveragePooling2D()])
        model.compile("sgd", "mse")
        return model

    def precise(config):
        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
        ones = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((2,)), ones])
        model.compile("sgd", lambda t, p: tf.cast(t - p, keras.config.floatx()) ** 2)
        return model

    images = np.arange(16, dtype="f4").reshape(2, 2, 2, 2)
    keras.config.set_image_data_format("channels_first")
    try:
        (channels_first := estimator(pooling)).get_model()
    finally:
        keras.config.set_image_data_format("channels_last")
    rows = table(a=[16777217.0, 16777219.0], b=[-16777216.0] * 2, label=[1.0, 3.0])
    assert estimator(precise).evaluate(rows, feature_cols=["a", "b"], verbose=0)["loss"] == 0
    assert keras.config.floatx() == keras.config.dtype_policy().name == "float32"

    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: logs.update(seen=keras.config.image_data_format())
    )
    channels_first.save(tmp_path / "m.keras")
    for est in (channels_first, orcalike.Estimator.load(tmp_path / "m.keras", num_workers=2)):
        history = est.fit((images, images.mean((2, 3))), callbacks=[note], verbose=0)
        assert history == {"loss": [0], "seen": ["channels_first"]}
    assert estimator(pooling).evaluate((images, images.mean((1, 2))), verbose=0)["loss"] == 0


def convolution(config):
    layers = [keras.layers.Conv1D(2, 2), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(config.get("shape", (4, 3))), *layers])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(("shape", "axis"), [((4, 3), 2), ((None, 3), 2), ((3, 4), 1)])
def test_array_columns_are_channels_or_steps_as_the_input_says(tmp_path, shape, axis):
    columns = RANDOM.normal(size=(3, 18, 4)).astype("f4")
    rows, x = (
        table(a=columns[0], b=columns[1], c=columns[2], label=RATINGS),
        np.stack(columns, axis),
    )
    est = estimator(convolution, config={"shape": shape})
    plain = plain_twin(est, convolution, {"shape": shape})
    est.fit(rows, feature_cols=["a", "b", "c"], **PLAIN)
    plain.fit(x, RATINGS, **PLAIN)
    est.save(tmp_path / "m.keras"), est.export(tmp_path / "served")

    assert_same_weights(est, plain)
    served = tf.saved_model.load(tmp_path / "served").signatures["serving_default"]
    for result in (
        orcalike.Estimator.load(tmp_path / "m.keras").predict(rows)["prediction"],
        served(**dict(zip("abc", columns, strict=True)))["prediction"],
    ):
        np.testing.assert_allclose(result, plain.predict(x, verbose=0)[:, 0], atol=1e-5)


def test_a_released_model_keeps_the_arrangement_that_it_has_learned(tmp_path):
    """Its twelve weights are 0 to 11, and it predicted 5 for this row."""
    row = table(a=[[1.0, 0, 0, 0]], b=[[0, 1.0, 0, 0]], c=[[0.0] * 4])
    est = orcalike.Estimator.load(
        Path(__file__).parents[1] / "fixtures/model-v2-three-columns.keras"
    )
    est.save(tmp_path / "again.keras")
    for one in (est, orcalike.Estimator.load(tmp_path / "again.keras")):
        assert one.predict(row)["prediction"].tolist() == [5]


def test_a_column_named_like_another_input_is_refused():
    def creator(config):
        user, item = keras.Input((1,), name="user"), keras.Input((1,), name="item")
        return keras.Model([user, item], user - item)

    est, row = estimator(creator), table(user_id=[10.0], item=[1.0])
    with pytest.raises(orcalike.ArgumentError, match="column 'item' to the model's input 'user'"):
        est.predict(row, feature_cols=["item", "user_id"])
    assert est.predict(row, feature_cols=["user_id", "item"])["prediction"][0] == 9


def test_a_tagger_needs_and_gives_one_value_for_each_token(tmp_path):
    def creator(config):
        layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((None,), dtype="int32", name="tokens"), *layers])
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
        return model

    lengths = [36, 9, 2, 20, 1, 5, 7, 7, 30, 3]
    x, y = (RANDOM.integers(1, n, (10, 36)) * (np.arange(36) < np.c_[lengths]) for n in (9, 3))
    tokens, tags = ([row[:n] for row, n in zip(a, lengths, strict=True)] for a in (x, y))
    est = estimator(creator, 3)
    plain = plain_twin(est, creator)
    with pytest.raises(
        orcalike.DataError, match="row of 3 labels, where the input 'tokens' has len"
    ):
        est.fit(table(tokens=tokens, label=tags[::-1]), **PLAIN)
    history = est.fit(table(tokens=tokens, label=tags), **PLAIN)

    assert_same_logs(history, plain.fit(x, y, **PLAIN).history)
    expected = plain.predict(x, verbose=0)
    for row, found in enumerate(est.predict(table(tokens=tokens))["prediction"]):
        np.testing.assert_allclose(np.stack(found), expected[row, : lengths[row]], atol=1e-5)
    assert est.predict(tokens[1][None]).shape == (1, 9, 3)
    est.export(tmp_path)
    served = tf.saved_model.load(tmp_path).signatures["serving_default"]
    assert served(tokens=tf.constant([tokens[1]], tf.int32))["prediction"].shape == (1, 9, 3)


def test_a_hidden_gpu_does_not_turn_xla_on(monkeypatch):
    def creator(config):
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(10, 1)])
        model.compile("sgd", "mse")
        return model

    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *kind: [gpu])
    assert creator({}).jit_compile, "Keras no longer needs the workaround"
    with pytest.raises(tf.errors.InvalidArgumentError, match="500 is not in"):
        estimator(creator, 1).predict(np.array([500]))


def test_numbered_columns_and_labels_as_the_second_argument():
    x = RANDOM.normal(size=(18, 4)).astype("f4")
    est, plain = assert_like_keras(lambda config: small_regressor(), (x, RATINGS), 2)
    frame = pd.DataFrame(np.c_[x, RATINGS, np.arange(18)])
    scores = est.evaluate(frame, feature_cols=frame.columns[:4], label_cols=4, sample_weight_col=5)
    expected = plain.evaluate(x, RATINGS, 8, 0, sample_weight=np.arange(18))
    assert scores["loss"] == pytest.approx(expected, rel=1e-5)
    for call in ("fit", "evaluate"):
        with pytest.raises(orcalike.ArgumentError, match=rf"one tuple: `{call}\(\(x, y\)\)`"):
            getattr(est, call)(x, RATINGS)
