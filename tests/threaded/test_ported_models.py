"""Models in the style of Keras's own guides match plain Keras, and the self-check is silent."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_like_keras, classified_rows, estimator, small_regressor, table

pytestmark = [
    pytest.mark.slow,
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

X, CLASSES = classified_rows(18)
TOKENS = np.c_[np.ones(18, "i8"), np.digitize(X, [-0.5, 0.5])]
layers = keras.layers


def compiled(model, loss=None, **options):
    model.compile(keras.optimizers.SGD(0.05), loss, **options)
    return model


def distiller(config):
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher = compiled(keras.Sequential([keras.Input((4,)), layers.Dense(3)]), "mse")
            self.student = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
            self.teacher.trainable = False

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, allow_empty=False):
            soft = [tf.nn.softmax(logits / 3) for logits in (self.teacher(x), y_pred)]
            return keras.losses.KLDivergence()(*soft)

    (model := Distiller())(X)
    return compiled(model, metrics=["sparse_categorical_accuracy"])


def step_of_the_guide(config):
    class Custom(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                y_pred = self(x, training=True)
                loss = self.compute_loss(y=y, y_pred=y_pred)
            weights = self.trainable_variables
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            for metric in self.metrics:
                metric.update_state(*([loss] if metric.name == "loss" else [y, y_pred]))
            return self.get_metrics_result()

    model = Custom([keras.Input((4,)), layers.Dense(4, "sigmoid")])
    return compiled(model, "dice", metrics=["mae", lambda t, p: tf.reduce_max(p)])


def attention(config):
    tokens = keras.Input((5,), dtype="int32")
    values = layers.Embedding(3, 4, mask_zero=True)(tokens)
    values = layers.LayerNormalization()(values + layers.MultiHeadAttention(2, 2)(values, values))
    model = keras.Model(tokens, layers.Dense(3, "softmax")(layers.Add()([values, values])))
    return compiled(model, "sparse_categorical_crossentropy", metrics=["accuracy"])


def circle(config):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.UnitNormalization()])
    return compiled(model, keras.losses.Circle(gamma=2.0))


def speech(config):
    model = keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(3, 4)])
    return compiled(model, keras.losses.CTC())


def regularized(config):
    penalty = keras.regularizers.L2(0.1)
    return small_regressor(layers.Dense(3, activity_regularizer=penalty))


@pytest.mark.parametrize(
    ("creator", "x", "y"),
    [
        (distiller, X, CLASSES),
        (step_of_the_guide, X, (X > 0).astype("f4")),
        (attention, TOKENS, TOKENS[:, ::-1].copy()),
        (circle, X, CLASSES),
        (speech, TOKENS, TOKENS[:, 1:3] + 1),
        (regularized, X, X[:, :1]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_matches_plain_keras(creator, x, y):
    assert_like_keras(creator, (x, y), 3)


def test_a_gan_whose_parts_hold_their_optimizers_learns_from_a_scalar_column():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator = compiled(keras.Sequential([keras.Input((1,)), layers.Dense(1)]))
            self.critic = compiled(keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(1)]))
            self.seeds = keras.random.SeedGenerator(0)

        def train_step(self, real):
            noise = keras.random.normal(tf.shape(real), seed=self.seeds)
            for part, sign in ((self.critic, 1), (self.generator, -1)):
                with tf.GradientTape() as tape:
                    gap = tf.reduce_mean(self.critic(self.generator(noise)) - self.critic(real))
                    loss = sign * gap
                weights = part.trainable_variables
                part.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"gap": gap}

    est = estimator(lambda config: compiled(Gan()), 3)
    est.fit(table(features=5 + X[:, 0]), 20, 6, verbose=0)
    assert est.predict(np.zeros((1, 1)), using=lambda model: model.generator) > 0.5
    assert int(est.get_model().critic.optimizer.iterations) == 60


def test_half_precision_raises_no_alarm():
    def creator(config):
        keras.config.set_dtype_policy("mixed_float16")
        return small_regressor(layers.Dense(16, "relu"), loss="dice")

    history = estimator(creator, 3).fit((X, np.abs(X[:, :1])), 2, 8, verbose=0)
    assert np.isfinite(history["loss"]).all()
