"""Models that Keras trains, and all of their state."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    small_regressor,
    table,
)

import orcalike

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
X, CLASSES = classified_rows(18)
TARGET = X[:, :1]
IDS = {"user": np.arange(18) % 7, "item": np.arange(18) % 5}
PLAIN = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


@keras.saving.register_keras_serializable("tests")
class TwoTowers(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.users = keras.Sequential([keras.layers.Embedding(7, 3), keras.layers.Dense(3)])
        self.items = keras.layers.Embedding(5, 3)
        self.tracker = keras.metrics.Mean(name="retrieval")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            own = [self.users(data["user"]), self.items(data["item"])]
            users, items = orcalike.worker_context().all_gather(own)
            scores = 9 * tf.matmul(users, items, transpose_b=True)
            loss = -tf.reduce_sum(tf.linalg.diag_part(tf.nn.log_softmax(scores)))
        self.optimizer.apply(
            tape.gradient(loss, self.trainable_variables), self.trainable_variables
        )
        self.tracker.update_state(loss)
        return {"retrieval": self.tracker.result()}


def two_towers(config):
    model = TwoTowers()
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5))
    return model


@pytest.mark.parametrize("workers", [2, 3])
def test_two_towers_without_call_train_and_predict_one_at_a_time(tmp_path, workers):
    rows, est, plain = table(**IDS), estimator(two_towers, workers), two_towers({})
    data = rows if workers == 3 else lambda config, size: batches_of(IDS)(config, size)
    est.fit(data, 0, feature_cols={name: name for name in IDS}, verbose=0)
    plain.users(IDS["user"]), plain.items(IDS["item"])
    plain.set_weights(est.get_model().get_weights())
    batches = tf.data.Dataset.from_tensor_slices(IDS).batch(8)

    assert_same_logs(est.fit(data, **PLAIN), plain.fit(batches, epochs=2, verbose=0).history)
    est.save(tmp_path / "m.keras")
    est = orcalike.Estimator.load(tmp_path / "m.keras", num_workers=workers)
    est.fit(data, **PLAIN), plain.fit(batches, epochs=2, verbose=0)
    assert_same_weights(est, plain)
    for name, using in [
        ("user", lambda model: model.users),
        ("item", lambda model: model.items),
        ("item", lambda model: lambda ids: 2 * model.items(ids)),
    ]:
        vectors = est.predict(rows, feature_cols=name, using=using)["prediction"]
        np.testing.assert_allclose(np.stack(vectors), using(plain)(IDS[name]), atol=1e-5)
    with pytest.raises(orcalike.ModelError, match="pass `predict` a function"):
        est.predict(rows, feature_cols={name: name for name in IDS})
    with pytest.raises(orcalike.ModelError, match="`using` must return a model"):
        est.predict(rows, using=lambda model: None)


def test_dict_labels_under_a_compute_loss_of_its_own():
    class Survival(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            errors = tf.square(y_pred[:, 0] - y["time"])
            return tf.reduce_mean(errors * tf.cast(y["event"], "float32"))

    def creator(config):
        model = Survival([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd")
        return model

    labels = {"time": X[:, 1], "event": CLASSES}
    est, plain = assert_like_keras(creator, (X, labels), 3)
    rows = table(features=X, t=X[:, 1], e=CLASSES)
    est.fit(rows, label_cols={"time": "t", "event": "e"}, **PLAIN)
    plain.fit(X, labels, **PLAIN)
    assert est.evaluate(rows, verbose=0)["loss"] == pytest.approx(
        plain.evaluate(X, labels), rel=1e-5
    )


def test_a_stateful_rnn_is_exact_on_one_worker_and_refused_on_several(tmp_path):
    def creator(config):
        layers = [keras.layers.LSTM(3, stateful=True), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input(batch_shape=(6, 1, 4)), *layers])
        model.compile("sgd", "mse")
        return model

    est, plain = assert_like_keras(creator, (X[:, None], TARGET), 1, batch_size=6)
    for _ in range(2):  # the state goes on from call to call
        np.testing.assert_allclose(
            est.predict(X[:, None]), plain.predict(X[:, None], 6, verbose=0), atol=1e-5
        )
    est.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    (name,) = served.signatures["serving_default"].structured_input_signature[1]
    for rows in (X[:6, None], X[6:12, None]):
        result = served.signatures["serving_default"](**{name: rows})["prediction"]
        np.testing.assert_allclose(result, plain.predict(rows, 6, verbose=0)[:, 0], atol=1e-5)
    with pytest.raises(orcalike.DataError, match="state for 6 rows, but a batch has 1"):
        est.fit((X[:13, None], TARGET[:13]), 1, 6, verbose=0)
    with pytest.raises(orcalike.ModelError, match=r"is stateful.*`num_workers=1`"):
        estimator(creator, 2).fit((X[:, None], TARGET), 1, 6, verbose=0)


RAW = {
    "size": X[:, 0] * 9,
    "colour": np.array(["red"] * 9 + ["blue"] * 6 + ["green"] * 3),
    "id": CLASSES,
}


def on_feature_space(config):
    kinds = {
        "size": "float_normalized",
        "colour": "string_categorical",
        "id": "integer_categorical",
    }
    space = keras.utils.FeatureSpace(kinds, crosses=[("colour", "id")], crossing_dim=4)
    if config.get("adapted"):
        space.adapt(tf.data.Dataset.from_tensor_slices(RAW))
    dense = keras.layers.Dense(1)

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.space, self.dense = space, dense

        def call(self, x):
            return self.dense(self.space(dict(x)))

    if config["functional"]:
        model = keras.Model(space.get_inputs(), dense(space.get_encoded_features()))
    else:
        model = Subclassed()
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("functional", [True, False])
def test_fit_adapts_a_feature_space_to_all_rows(tmp_path, functional):
    config, rows = {"functional": functional}, table(**RAW, label=TARGET[:, 0])
    est = estimator(on_feature_space, 3, config=config, model_dir=tmp_path)
    est.fit(rows, 0, 8, feature_cols=list(RAW), verbose=0)
    plain = on_feature_space({**config, "adapted": True})
    batches = tf.data.Dataset.from_tensor_slices((RAW, TARGET)).batch(8)
    expected = plain.predict(batches, verbose=0)
    for ours, theirs in zip(
        est.get_model().trainable_weights, plain.trainable_weights, strict=True
    ):
        theirs.assign(ours)

    assert_same_logs(est.fit(rows, **PLAIN), plain.fit(batches, epochs=2, verbose=0).history)
    resumed = estimator(on_feature_space, 3, config=config, model_dir=tmp_path)
    resumed.fit(rows, feature_cols=list(RAW), resume=True, **PLAIN)
    copies, expected = [est, resumed], plain.predict(batches, verbose=0)[:, 0]
    if functional:
        est.save(tmp_path / "m.keras")
        copies.append(orcalike.Estimator.load(tmp_path / "m.keras"))
    for one in copies:
        np.testing.assert_allclose(one.predict(rows)["prediction"], expected, atol=1e-5)


@keras.saving.register_keras_serializable("tests")
class Stacked(keras.Model):
    """Its head has an optimizer of its own, and `scale` and `beta` are no Keras weights."""

    def __init__(self, **options):
        super().__init__(**options)
        self.body = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        self.head = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        self.head.compile(keras.optimizers.Adam(0.05))
        self.scale, self.beta = tf.Variable(1.0), tf.Variable(0.0, trainable=False)

    def call(self, x):
        return self.scale * self.head(self.body(x))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(x) - y) + self.beta * tf.abs(self(x)))
        groups = [*self.body.trainable_variables, self.scale], self.head.trainable_variables
        for model, gradients, weights in zip(
            (self, self.head), tape.gradient(loss, groups), groups, strict=True
        ):
            model.optimizer.apply(gradients, weights)
        return {"latest": loss}


def stacked(config):
    model = Stacked()
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5))
    return model


class Anneal(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.beta.assign_add(0.25)


def test_a_sub_models_optimizer_and_loose_variables_are_reduced_kept_and_saved(tmp_path):
    options = {**PLAIN, "callbacks": [Anneal()]}
    first, plain = estimator(stacked, 3, model_dir=tmp_path), stacked({})
    first.fit((X, TARGET), 0, 8, verbose=0)
    plain.set_weights(first.get_model().get_weights())
    first.fit((X, TARGET), **options)
    first.save(tmp_path / "m.keras")
    plain.fit(X, TARGET, **{**options, "epochs": 4})

    resumed = estimator(stacked, 2, model_dir=tmp_path)
    resumed.fit((X, TARGET), resume=True, **{**options, "epochs": 4})
    loaded = orcalike.Estimator.load(tmp_path / "m.keras", num_workers=2)
    loaded.fit((X, TARGET), **options)
    for model in (resumed.get_model(), loaded.get_model()):
        assert_same_weights(model, plain)
        assert float(model.beta) == 1
        assert float(model.scale) == pytest.approx(float(plain.scale), abs=1e-5) != 1


def test_what_format_version_3_stored_still_opens(tmp_path):
    """Both files hold `stacked` after two epochs of `PLAIN`, with `Anneal`."""
    loaded = orcalike.Estimator.load(FIXTURES / "model-v3.keras", num_workers=1)
    shutil.copy(FIXTURES / "checkpoint-v3.npz", tmp_path / "checkpoint-000001.npz")
    resumed = estimator(stacked, 1, model_dir=tmp_path)
    assert resumed.fit((X, TARGET), resume=True, **{**PLAIN, "epochs": 4}).epoch == [0, 1, 2, 3]
    loaded.fit((X, TARGET), **PLAIN)
    assert_same_weights(loaded, resumed, 1e-6)
    model = loaded.get_model()
    assert (float(model.beta), int(model.head.optimizer.iterations)) == (0.5, 12)


def test_bfloat16_weights_come_back_from_a_checkpoint(tmp_path):
    def creator(config):
        return small_regressor(keras.layers.Dense(3, dtype="bfloat16"), optimizer="adam")

    calm = estimator(creator)
    calm.fit((X, TARGET), 3, 8, verbose=0)
    for epochs in (2, 3):
        est = estimator(creator, model_dir=tmp_path)
        est.fit((X, TARGET), epochs, 8, resume=True, verbose=0)
    for ours, theirs in zip(est.get_model().weights, calm.get_model().weights, strict=True):
        assert ours.numpy().tobytes() == theirs.numpy().tobytes()


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_model_loads_without_its_loss_and_trains_after_recompile(tmp_path, name):
    def own_loss(t, p):
        return (t - p) ** 2

    (plain := small_regressor(loss=own_loss)).save(tmp_path / name)
    with pytest.raises(orcalike.ModelError, match="`compile=False`"):
        orcalike.Estimator.load(tmp_path / name).predict(X)
    est = orcalike.Estimator.load(tmp_path / name, compile=False, num_workers=2)
    np.testing.assert_allclose(est.predict(X), plain.predict(X, verbose=0), atol=1e-6)
    with pytest.raises(orcalike.ModelError, match="recompile"):
        est.fit((X, TARGET))
    est.recompile(lambda model, config: model.compile("sgd", "mse"))
    assert_same_logs(est.fit((X, TARGET), **PLAIN), plain.fit(X, TARGET, **PLAIN).history)

    plain.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(orcalike.ModelError, match="holds only weights"):
        orcalike.Estimator.load(tmp_path / "m.weights.h5")
