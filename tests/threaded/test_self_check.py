"""The self-check speaks where workers would not give one process's result, and only there."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same_weights, classified_rows, estimator, small_regressor

import orcalike
from orcalike.step import gradients

pytestmark = pytest.mark.low_priority

X, _ = classified_rows(24)
DATA = X, 5 * X[:, :1]
FIT = {"batch_size": 12, "verbose": 0}


class Clipping(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x))
        clipped, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_variables), 0.1)
        self.optimizer.apply(clipped, self.trainable_variables)
        return {"latest": loss}


def clipping(config):
    model = Clipping([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def said(est):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        est.fit(DATA, 2, validation_data=DATA, **FIT)
        est.fit(DATA, **FIT)
    return [str(one.message) for one in caught if one.category is orcalike.OrcalikeWarning]


def test_a_step_that_clips_its_own_gradient_is_warned_of_once_refused_or_let_be():
    (message,) = said(estimator(clipping))
    assert "% " not in message.partition("is off by")[0] and "is off by" in message
    assert "`train_step` clips" in message and "`global_clipnorm`" in message
    assert not said(estimator(clipping, check="off"))
    assert not said(estimator(clipping, 1))

    est = estimator(clipping, 3, check="raise")
    before = est.get_model()
    for _ in range(2):
        with pytest.raises(orcalike.ModelError, match="does not give one process's result"):
            est.fit(DATA, **FIT)
    assert_same_weights(est, before, 0)
    with pytest.raises(orcalike.ArgumentError, match='"warn", "raise" or "off", got True'):
        estimator(clipping, check=True)


@pytest.mark.parametrize("broken", ["unweighted", "doubled"])
def test_a_broken_reduction_is_noticed(monkeypatch, broken):
    def reduce(given, share, group, right=gradients.weighted_sum):
        return right(given, 1 / group.size if broken == "unweighted" else 2 * share, group)

    monkeypatch.setattr(gradients, "weighted_sum", reduce)
    (message,) = said(estimator(lambda config: small_regressor()))
    assert "summed the gradients wrongly" in message


def test_a_sum_in_add_loss_is_named_with_its_size():
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_sum(tf.square(x)))
            return x

    (message,) = said(estimator(lambda config: small_regressor(keras.layers.Dense(2), Penalty())))
    assert "'loss' is" in message and "instead of" in message and "`add_loss`" in message


class Sampling(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        return x + keras.random.normal(tf.shape(x), seed=self.seeds)


class NeedsFourRows(keras.layers.Layer):
    def call(self, x):
        return x + 0 * tf.reduce_sum(tf.math.top_k(x[:, 0], 4).values)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [
            keras.layers.Dense(6),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.5),
            keras.layers.SpectralNormalization(keras.layers.Dense(6)),
            keras.layers.Reshape((2, 3)),
            keras.layers.GRU(2, dropout=0.3, recurrent_dropout=0.3),
        ],
        lambda: [keras.layers.Dense(3), Sampling()],
        lambda: [NeedsFourRows()],
    ],
    ids=["dropout_and_normalization", "sampling", "fails_on_few_rows"],
)
def test_it_raises_no_false_alarm_and_changes_no_state(layers):
    def creator(config):
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=2)
        return small_regressor(*layers(), optimizer=optimizer, metrics=["mae"])

    checked, unchecked = estimator(creator, check="raise"), estimator(creator, check="off")
    assert checked.fit(DATA, 2, **FIT) == unchecked.fit(DATA, 2, **FIT)
    ours, theirs = checked.get_model(), unchecked.get_model()
    for one, other in zip(
        *(m.variables + m.optimizer.variables for m in (ours, theirs)), strict=True
    ):
        np.testing.assert_array_equal(one.numpy(), other.numpy())
