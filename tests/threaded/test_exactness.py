"""Any number of workers computes what plain Keras computes in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    plain_twin,
    small_regressor,
    table,
)

pytestmark = pytest.mark.low_priority

# With batches of 10, no batch divides among 3 workers and the last has one row.
X, Y = classified_rows(41)
TARGET = X[:, :1] - 2 * X[:, 1:2]
PLAIN = {"batch_size": 10, "epochs": 2, "shuffle": False, "verbose": 0}
TABLE = table(features=X, label=Y, target=TARGET[:, 0], weight=np.linspace(0, 2, 41))


def test_one_seed_gives_the_same_shuffled_run_on_one_and_three_workers():
    one, three, other_seed = (
        estimator(classifier, workers, seed=seed) for workers, seed in ((1, 3), (3, 3), (1, 4))
    )
    unshuffled = plain_twin(one, classifier)
    one.fit(TABLE, epochs=2, batch_size=10, verbose=0)
    three.fit(TABLE, epochs=1, batch_size=10, verbose=0)
    three.fit(TABLE, epochs=1, batch_size=10, verbose=0)
    unshuffled.fit(X, Y, **PLAIN)

    assert_same_weights(one, three)
    for different in (unshuffled, other_seed):
        with pytest.raises(AssertionError):
            assert_same_weights(one, different, 1e-3)


def test_sample_weights_schedule_frozen_layer_accumulation_and_averaging():
    def creator(config):
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
        return small_regressor(
            keras.layers.Dense(5, trainable=False),
            optimizer=keras.optimizers.AdamW(rate, gradient_accumulation_steps=2, use_ema=True),
            metrics=[keras.metrics.RootMeanSquaredError(), keras.metrics.R2Score()],
            weighted_metrics=["mae"],
        )

    est = estimator(creator, 3)
    plain = plain_twin(est, creator)
    frozen = plain.get_weights()[0]
    history = est.fit(TABLE, label_cols="target", sample_weight_col="weight", **PLAIN)
    expected = plain.fit(X, TARGET, sample_weight=np.linspace(0, 2, 41), **PLAIN)

    assert_same_weights(est, plain)
    assert_same_logs(history, expected.history)
    np.testing.assert_array_equal(est.get_model().get_weights()[0], frozen)


def test_a_custom_train_step_is_what_runs():
    class Doubled(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)
            self.tracker = keras.metrics.Mean(name="doubled")

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = 2 * tf.reduce_mean(tf.square(y - self(x)))
            gradients = tape.gradient(loss, self.trainable_variables)
            self.optimizer.apply(gradients, self.trainable_variables)
            self.tracker.update_state(loss)
            return {"doubled": self.tracker.result(), "latest": loss}

    def creator(config):
        model = Doubled()
        model.compile(keras.optimizers.SGD(0.05))
        return model

    est = estimator(creator, 3)
    est.fit(TABLE, epochs=0, label_cols="target", verbose=0)
    plain = creator({})
    plain(X)
    plain.set_weights(est.get_model().get_weights())
    history = est.fit(TABLE, **PLAIN)
    expected = plain.fit(X, TARGET, **PLAIN)

    assert_same_weights(est, plain)
    assert_same_logs(history, expected.history)


def test_a_creator_with_flat_labels_a_summed_loss_and_auc():
    class Summed(keras.losses.Loss):
        def call(self, y_true, y_pred):  # would broadcast (b,) against (b, 1)
            return tf.reduce_sum(tf.square(y_true - y_pred), axis=-1)

    def creator(config):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
        model.compile("sgd", Summed(reduction="sum"), metrics=[keras.metrics.AUC(name="auc")])
        return model

    positive = (Y > 0).astype("float32")
    est = estimator(creator, 3)
    plain = plain_twin(est, creator)
    history = est.fit(batches_of(X, positive), **PLAIN)
    expected = plain.fit(X, positive[:, None], **PLAIN)

    assert_same_weights(est, plain)
    assert_same_logs(history, expected.history)
