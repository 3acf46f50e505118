"""Layers that keep statistics see the whole batch, unless the user asks for less."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import (
    assert_like_keras,
    assert_same_weights,
    classified_rows,
    estimator,
    plain_twin,
    small_regressor,
)
from thread_communicator import ThreadCommunicator

import orcalike
from orcalike.collectives.communicator import COLLECTIVE
from orcalike.model.inspection import nodes_of
from orcalike.step.global_batch import GlobalBatch
from orcalike.step.share import Share

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

# With batches of 8, no batch divides among 3 workers and the last leaves one without a row.
X, _ = classified_rows(18)
DATA = X, X[:, :1] - X[:, 1:2]
PLAIN = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def normalizing(*, run_eagerly=False, **options):
    def creator(config):
        layers = keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization(**options)
        return small_regressor(*layers, run_eagerly=run_eagerly)

    return creator


def test_an_eager_step():
    assert_like_keras(normalizing(run_eagerly=True), DATA, 3)


def test_a_mean_far_larger_than_the_spread():
    def creator(config):
        return small_regressor(keras.layers.BatchNormalization(momentum=0.0))

    est = estimator(creator, 3)
    est.fit((X + 1000, DATA[1]), 1, len(X), verbose=0)
    np.testing.assert_allclose(est.get_model().get_weights()[3], X.var(axis=0), rtol=1e-3)


def test_masked_tokens_do_not_count_even_if_a_worker_has_no_others():
    def creator(config):
        tokens = keras.Input((4,), dtype="int64")
        values = keras.layers.Embedding(4, 3, "normal", mask_zero=True)(tokens)
        values = keras.layers.BatchNormalization()(values)
        model = keras.Model(tokens, keras.layers.Dense(1)(values))
        model.compile(keras.optimizers.SGD(0.001), "mse")
        return model

    tokens = np.digitize(X, [-0.5, 0, 0.5])
    tokens[:3] = 0
    assert_like_keras(creator, (tokens, X[..., None]), 3)


def test_mixed_precision():
    def creator(config):
        half = {"dtype": "mixed_bfloat16"}
        return small_regressor(keras.layers.BatchNormalization(momentum=0.5, **half))

    est = estimator(creator, 3)
    plain = plain_twin(est, creator)
    est.fit(DATA, **PLAIN)
    plain.fit(*DATA, **PLAIN)
    assert_same_weights(est, plain)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"fused": False}, {"renorm": True}, {"virtual_batch_size": 2}])
def test_the_other_kinds_of_keras_2(options, monkeypatch):
    def creator(config):
        layers = tf_keras.layers
        normalization = layers.BatchNormalization(momentum=0.5, **options)
        model = tf_keras.Sequential(
            [
                tf_keras.Input((4,)),
                layers.Dense(8, "tanh"),
                layers.Reshape((2, 2, 2)),
                normalization,
                layers.Flatten(),
                layers.Dense(1),
            ]
        )
        model.compile("sgd", "mse")
        return model

    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    assert_like_keras(creator, DATA, 3)


def collectives_of(creator, **options):
    model = creator({})
    model.optimizer.build(model.trainable_variables)
    steps = GlobalBatch(model=model, group=ThreadCommunicator.group(2)[0], **options)
    spec = tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1])

    def step(batch, share):
        with steps.stepping(batch, share):
            return model.train_step(batch) if steps.training else model.test_step(batch)

    traced = tf.function(step, autograph=False).get_concrete_function(spec, Share.spec())
    return sum(node.op == "PyFunc" and COLLECTIVE in node.name for node in nodes_of(traced))


def test_a_live_layer_costs_two_collectives_and_any_other_none():
    assert collectives_of(normalizing(), training=True) == 3
    assert collectives_of(normalizing(trainable=False), training=True) == 1
    assert collectives_of(normalizing(), training=True, batch_norm="local") == 1
    assert collectives_of(normalizing(), training=False) == 0


def test_a_local_layer_normalizes_each_share_and_its_moving_values_are_averaged():
    def creator(config):
        return small_regressor(keras.layers.BatchNormalization(momentum=0.0))

    est = estimator(creator, batch_norm="local")
    est.fit(DATA, 1, 18, shuffle=False, verbose=0)
    *_, mean, variance = est.get_model().layers[0].get_weights()
    np.testing.assert_allclose(mean, X.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(variance, (X[:9].var(axis=0) + X[9:].var(axis=0)) / 2, atol=1e-6)
    with pytest.raises(orcalike.ArgumentError, match='"global" or "local", got True'):
        estimator(creator, batch_norm=True)


def test_a_synchronized_layer_stays_global():
    assert_like_keras(normalizing(synchronized=True), DATA, 2, batch_norm="local")


class Scaling(keras.layers.Layer):
    """Divides by a running maximum."""

    def build(self):
        self.largest = self.add_weight((), "ones", trainable=False)

    def call(self, x, training=False):
        if training:
            self.largest.assign((self.largest + tf.reduce_max(tf.abs(x))) / 2)
        return x / self.largest


def test_a_layer_of_ones_own_that_keeps_statistics():
    assert_like_keras(lambda config: small_regressor(keras.layers.Dense(3), Scaling()), DATA, 3)


class NormalizingCell(keras.layers.Layer):
    state_size = 2

    def __init__(self):
        super().__init__()
        self.normalization = keras.layers.BatchNormalization(epsilon=0.1)
        self.dropout = keras.layers.Dropout(0.3)

    def build(self, shape):
        self.normalization.build(shape)

    def call(self, x, states, training=False):
        state = self.dropout(
            self.normalization(x + states[0], training=training), training=training
        )
        return state, [state]


def test_inside_a_wrapper_and_inside_a_loop():
    def creator(config):
        layers = keras.layers
        each_step = layers.TimeDistributed(layers.BatchNormalization(epsilon=0.1))
        sequence = layers.Dense(6, "tanh"), layers.Reshape((3, 2))
        return small_regressor(*sequence, each_step, layers.RNN(NormalizingCell()))

    assert_like_keras(creator, DATA, 3)
