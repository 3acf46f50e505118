"""The same promises hold for `tf_keras`."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    logged_steps,
    plain_twin,
    with_trackers,
)

import orcalike
from orcalike.compat.learn.tf2 import model_files

pytestmark = [pytest.mark.slow, pytest.mark.low_priority]

X, Y = classified_rows(41)
PLAIN = {"batch_size": 10, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def legacy_keras(monkeypatch):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")


@pytest.mark.parametrize("way", ["decorated", "eager"])
def test_a_step_that_logs_values_computed_from_its_metrics(way):
    creator, data = with_trackers(way, keras=tf_keras), (X, (Y[:, None] == 0).astype("f4"))
    plain = plain_twin(est := estimator(creator), creator)
    expected = plain.fit(*data, validation_data=data, **PLAIN)
    assert_same_logs(est.fit(data, validation_data=data, **PLAIN), expected.history)


@pytest.mark.parametrize("legacy_optimizer", [False, True])
def test_text_embeddings_and_normalization(legacy_optimizer):
    def creator(config):
        layers = tf_keras.layers
        model = tf_keras.Sequential(
            [
                tf_keras.Input((1,), dtype="string"),
                layers.TextVectorization(vocabulary=list("abcde"), output_sequence_length=3),
                layers.Embedding(7, 2),
                layers.Flatten(),
                layers.BatchNormalization(),
                layers.Dense(1),
            ]
        )
        optimizers = tf_keras.optimizers.legacy if legacy_optimizer else tf_keras.optimizers
        model.compile(optimizers.SGD(0.01, momentum=0.9), "mse")
        return model

    letters = np.random.default_rng(0).choice(list("abcdef"), (41, 3))
    texts = np.array([[" ".join(row)] for row in letters], dtype=object)
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit(batches_of(texts, Y), **PLAIN)
    plain.fit(tf.constant(texts), Y, **PLAIN)
    np.testing.assert_allclose(
        est.get_model()(tf.constant(texts)), plain(tf.constant(texts)), atol=1e-4
    )


def branching(t, p):
    if tf.reduce_mean(t) > 0:  # which needs AutoGraph
        return tf.norm(t - p)
    return tf.reduce_mean(tf.abs(t - p))


@pytest.mark.parametrize(("loss", "eager"), [("mse", False), ("mse", True), (branching, False)])
def test_masked_losses_and_metrics_of_the_whole_batch(loss, eager):
    def spread(t, p):
        return tf.math.reduce_std(p)

    def creator(config):
        tokens = tf_keras.Input((4,), dtype="int64")
        values = tf_keras.layers.Embedding(3, 4, mask_zero=True)(tokens)
        tags = tf_keras.layers.Dense(3, "softmax", name="tags")(values)
        pooled = tf_keras.layers.GlobalAveragePooling1D()(values)
        model = tf_keras.Model(tokens, [tags, tf_keras.layers.Dense(1, name="level")(pooled)])
        losses = ["sparse_categorical_crossentropy", loss]
        model.compile("sgd", losses, [["accuracy"], [spread]], run_eagerly=eager)
        return model

    tokens = np.c_[np.ones(41, "i8"), np.digitize(X[:, 1:], [-0.5, 0.5])]
    assert_like_keras(creator, (tokens, [tokens[:, ::-1].copy(), X[:, :1]]), 2, 5)


def test_a_model_without_trainable_weights_and_the_batches_in_tensorboard(tmp_path):
    def creator(config):
        model = tf_keras.Sequential(
            [tf_keras.Input((4,)), tf_keras.layers.Dense(1, trainable=False)]
        )
        model.compile("sgd", "mse")
        return model

    est, plain = assert_like_keras(creator, (X, X[:, :1]), 2)
    boards = [tf_keras.callbacks.TensorBoard(str(tmp_path / n), update_freq=4) for n in "ab"]
    # Keras 2 logs batches only beside a callback that has a batch hook.
    hook = tf_keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: None)
    est.fit((X, X[:, :1]), callbacks=[boards[0], hook], **PLAIN)
    plain.fit(X, X[:, :1], callbacks=[boards[1], hook], **PLAIN)
    expected = logged_steps(tmp_path / "b", "batch_loss")
    assert len(expected) == 2
    assert logged_steps(tmp_path / "a", "batch_loss") == pytest.approx(expected, rel=1e-5)


def test_the_loss_scale_is_part_of_a_checkpoint(tmp_path):
    def creator(config):
        model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(1)])
        scaling = {"initial_scale": 2, "dynamic_growth_steps": 3}
        optimizer = tf_keras.optimizers.SGD()
        model.compile(tf_keras.mixed_precision.LossScaleOptimizer(optimizer, **scaling), "mse")
        return model

    for epochs in (1, 2):
        est = estimator(creator, model_dir=tmp_path)
        est.fit((X, X[:, :1]), epochs, 10, resume=True, verbose=0)
    optimizer = est.get_model().optimizer
    assert (float(optimizer.loss_scale), int(optimizer.dynamic_counter)) == (16, 1)


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
@pytest.mark.parametrize("package", [keras, tf_keras])
def test_the_code_in_a_file_runs_only_if_it_is_trusted(tmp_path, monkeypatch, package, name):
    monkeypatch.chdir(tmp_path)
    touching = package.layers.Lambda(lambda x: open("has run", "w").close() or x)
    package.Sequential([package.Input((4,)), touching]).save(path := str(tmp_path / name))
    os.remove(mark := "has run")
    with pytest.raises(orcalike.ModelError, match="`safe_mode=False`"):
        orcalike.Estimator.load(path)
    if package is tf_keras:
        with pytest.raises(orcalike.ModelError, match="`safe_mode=False`"):
            model_files.load_model(model_files.Fetched.of(path), {}, True, None)
    assert not os.path.exists(mark)
    np.testing.assert_array_equal(orcalike.Estimator.load(path, safe_mode=False).predict(X), X)
    assert os.path.exists(mark)


class Stacked(tf_keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.base, self.head = tf_keras.layers.Dense(3), tf_keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.base(x))


def test_a_frozen_part_and_averaged_weights_last_through_files(tmp_path):
    def creator(config):
        (model := Stacked())(X)
        model.base.trainable = False
        model.compile(tf_keras.optimizers.Adam(0.05, use_ema=True), "mse")
        return model

    data, est, other = (X, X[:, :1]), estimator(creator), estimator(creator, seed=1)
    est.fit(data, **PLAIN)
    est.save(path := tmp_path / "model.keras")
    plain = plain_twin(est, creator)
    loaded = orcalike.Estimator.load(path, custom_objects={"Stacked": Stacked}, num_workers=2)
    other.load_weights(path)
    for one in (est, loaded, other):
        one.fit(data, **PLAIN)
    plain.fit(*data, **PLAIN)
    assert_same_weights(loaded, est, 0)
    assert_same_weights(other, plain)
