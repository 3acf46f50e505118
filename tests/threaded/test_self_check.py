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


class Ranking(keras.Sequential):
    """Each row's loss depends on the largest score of the batch."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            scores = self(x)
            loss = tf.reduce_mean(tf.square(y - scores + tf.reduce_max(scores)))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"latest": loss}


def with_step(kind):
    def creator(config):
        model = kind([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", **config)
        return model

    return creator


def said(est):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        est.fit(DATA, 2, validation_data=DATA, **FIT)
        est.fit(DATA, **FIT)
    return [str(one.message) for one in caught if one.category is orcalike.OrcalikeWarning]


def test_a_step_that_compares_rows_is_refused_warned_of_once_or_let_be():
    ranking = with_step(Ranking)
    est = estimator(ranking, 3)
    before = est.get_model()
    for _ in range(2):
        with pytest.raises(orcalike.ModelError, match="does not give one process's result"):
            est.fit(DATA, **FIT)
    assert_same_weights(est, before, 0)

    (message,) = said(estimator(ranking, check="warn"))
    assert "% " not in message.partition("is off by")[0] and "is off by" in message
    assert "`train_step` sums over rows or compares them" in message and "all_gather" in message
    assert not said(estimator(ranking, check="off"))
    assert not said(estimator(ranking, 1))
    with pytest.raises(orcalike.ArgumentError, match='"raise", "warn" or "off", got True'):
        estimator(ranking, check=True)


@pytest.mark.parametrize("factor", [2, 1.001])
def test_a_broken_reduction_is_noticed(monkeypatch, factor):
    def reduce(given, share, group, right=gradients.sum_gradients):
        return [factor * gradient for gradient in right(given, share, group)]

    monkeypatch.setattr(gradients, "sum_gradients", reduce)
    with pytest.raises(orcalike.ModelError, match="summed the gradients wrongly"):
        estimator(lambda config: small_regressor(keras.layers.Dropout(0.2))).fit(DATA, **FIT)


def test_the_layer_that_mixes_rows_is_named_among_others_and_with_dropout_on():
    class Harmless(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_sum(tf.square(x)))
            return x

    def creator(config):
        own = Harmless(name="harmless"), Penalty(name="penalty")
        return small_regressor(keras.layers.Dense(2), keras.layers.Dropout(0.3), *own)

    with pytest.raises(orcalike.ModelError, match=r"'loss' is .* instead of .*`add_loss`") as error:
        estimator(creator).fit(DATA, **FIT)
    assert "The cause is in 'penalty'." in str(error.value)


def test_a_tape_for_each_row_is_refused_and_leaves_no_worker_waiting():
    class RowByRow(keras.Sequential):
        def train_step(self, data):
            for x, y in zip(*data, strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(y - self(x[None])))
                weights = self.trainable_weights
                self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {}

    with pytest.raises(orcalike.ModelError, match="once for each row"):
        estimator(with_step(RowByRow), config={"run_eagerly": True}).fit(DATA, **FIT)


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

    checked, unchecked = estimator(creator), estimator(creator, check="off")
    assert checked.fit(DATA, 2, **FIT) == unchecked.fit(DATA, 2, **FIT)
    ours, theirs = checked.get_model(), unchecked.get_model()
    for one, other in zip(
        *(m.variables + m.optimizer.variables for m in (ours, theirs)), strict=True
    ):
        np.testing.assert_array_equal(one.numpy(), other.numpy())
