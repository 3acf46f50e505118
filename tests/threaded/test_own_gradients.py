"""A step's own code sees the gradients that it would see in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    plain_twin,
    small_regressor,
)

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

# With batches of 8, no batch divides among 3 workers and the last leaves one without a row.
X, _ = classified_rows(18)
Y = X[:, :1] - X[:, 1:2]
PLAIN = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def error(model, x, y):
    return tf.reduce_mean(tf.square(y - model(x, training=True)))


def gradients_of(model, x, y, loss=error):
    with tf.GradientTape() as tape:
        value = loss(model, x, y)
    return tape.gradient(value, model.trainable_variables)


def clipped(model, x, y):
    return tf.clip_by_global_norm(gradients_of(model, x, y), 0.1)[0]


def sharpness_aware(model, x, y):
    gradients = gradients_of(model, x, y)
    steps = [0.1 * gradient / tf.linalg.global_norm(gradients) for gradient in gradients]
    for weight, step in zip(model.trainable_variables, steps, strict=True):
        weight.assign_add(step)
    gradients = gradients_of(model, x, y)
    for weight, step in zip(model.trainable_variables, steps, strict=True):
        weight.assign_sub(step)
    return gradients


def with_a_gradient_penalty(model, x, y):
    def loss(model, x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores = model(x, training=True)
        slopes = tf.norm(tape.gradient(scores, x), axis=1)
        return tf.reduce_mean(tf.square(y - scores)) + tf.reduce_mean(tf.square(slopes - 1))

    return gradients_of(model, x, y, loss)


def adversarial(model, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = error(model, x, y)
    return gradients_of(model, x + tape.gradient(loss, x), y)


def of_a_loss_for_each_row(model, x, y):
    return gradients_of(model, x, y, lambda *_: tf.square(y - model(x, training=True)) / 8)


def of_a_gradient(model, x, y):
    def loss(model, x, y):
        return tf.linalg.global_norm(gradients_of(model, x, y)) + error(model, x, y)

    return gradients_of(model, x, y, loss)


def clipped_for_each_row(model, x, y):
    of_rows = tf.vectorized_map(lambda row: clipped(model, *row), (x[:, None], y[:, None]))
    return [tf.reduce_mean(gradients, axis=0) for gradients in of_rows]


def from_the_graph(model, x, y):
    return tf.gradients(error(model, x, y), [weight.value for weight in model.trainable_variables])


def stepping_with(gradients_for, *, is_live, run_eagerly):
    class Own(keras.Sequential):
        def train_step(self, data):
            gradients = gradients_for(self, *data)
            self.optimizer.apply(gradients, self.trainable_variables)
            return {"norm": tf.linalg.global_norm(gradients if is_whole else self.weights)}

    def creator(config):
        layers = keras.layers
        live = [layers.BatchNormalization(epsilon=0.1), layers.Dropout(0.2)] if is_live else []
        model = Own([keras.Input((4,)), layers.Dense(5, "tanh"), *live, layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.05), run_eagerly=run_eagerly)
        return model

    is_whole = gradients_for not in (clipped_for_each_row, from_the_graph)
    return creator


def assert_trains_like_keras(creator, x=X):
    est = estimator(creator, 3)
    est.fit((x, Y), 0, verbose=0)
    plain = plain_twin(est, creator)
    assert_same_logs(est.fit((x, Y), **PLAIN), plain.fit(x, Y, **PLAIN).history)
    assert_same_weights(est, plain)
    return est, plain


@pytest.mark.parametrize(
    ("gradients_for", "way"),
    [
        (clipped, "live"),
        (sharpness_aware, "live"),
        (sharpness_aware, "eager"),
        (with_a_gradient_penalty, "live"),
        (adversarial, "live"),
        (of_a_loss_for_each_row, "live"),
        (of_a_gradient, "live"),
        (clipped_for_each_row, "plain"),
        (from_the_graph, "live"),
    ],
)
def test_it_trains_as_in_keras(gradients_for, way):
    options = {"is_live": way != "plain", "run_eagerly": way == "eager"}
    assert_trains_like_keras(stepping_with(gradients_for, **options))


def test_an_embeddings_gradient_stays_sparse():
    class Own(keras.Sequential):
        def train_step(self, data):
            gradients = clipped(self, *data)
            self.optimizer.apply(gradients, self.trainable_variables)
            return {"sparse": float(isinstance(gradients[0], tf.IndexedSlices))}

    def creator(config):
        layers = keras.layers.Embedding(9, 2), keras.layers.Flatten(), keras.layers.Dense(1)
        model = Own([keras.Input((4,), dtype="int64"), *layers])
        model.compile("adam")
        return model

    est, _ = assert_trains_like_keras(creator, np.digitize(X, [-1, 0, 1]))
    assert est.fit((np.zeros((4, 4), "i8"), Y[:4]), verbose=0)["sparse"] == [pytest.approx(1)]


class Adversaries(keras.Model):
    """As in Keras's guide, the critic gets the generated and the real rows in one batch."""

    def __init__(self):
        super().__init__()
        layers = keras.layers
        self.maker = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        hidden = layers.Dense(5, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)
        self.critic = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
        self.seeds = keras.random.SeedGenerator(2)
        self.built = True

    def call(self, x):
        return self.critic(x)

    def train_step(self, data):
        real, _ = data
        rows = tf.shape(real)[0]
        with tf.GradientTape(persistent=True) as tape:
            made = self.maker(keras.random.normal((rows, 2), seed=self.seeds))
            scores = self.critic(tf.concat([made, real], 0), training=True)
            labels = tf.concat([tf.ones((rows, 1)), tf.zeros((rows, 1))], 0)
            labels += keras.random.uniform(tf.shape(labels), seed=self.seeds) / 20
            critics = tf.reduce_mean(tf.square(scores - labels))
            makers = tf.reduce_mean(tf.square(scores[:rows]))
        for optimizer, part, loss in (
            (self.optimizer, self.critic, critics),
            (self.second, self.maker, makers),
        ):
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"critics": critics, "makers": makers}


def test_two_optimizers_average_and_overwrite_only_their_own_weights():
    def creator(config):
        averaging = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}
        model = Adversaries()
        model.compile(keras.optimizers.SGD(0.05))
        model.second = keras.optimizers.SGD(0.1, **averaging)
        return model

    assert_trains_like_keras(creator)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras lacks it")
def test_an_optimizer_for_each_layer():
    def creator(config):
        averaging = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)
        clipping = keras.optimizers.SGD(0.1, global_clipnorm=0.2, gradient_accumulation_steps=2)
        optimizers = keras.optimizers.OptimizerMap(clipping, {".*first.*": averaging})
        first = keras.layers.Dense(3, "tanh", name="first")
        return small_regressor(first, optimizer=keras.optimizers.MultiOptimizer(optimizers))

    assert_trains_like_keras(creator)
