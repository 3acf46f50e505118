"""Models that draw random numbers in their own code, and what a `transform` draws."""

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
    plain_twin,
    small_regressor,
    table,
    with_dropout,
)

import orcalike

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

# With batches of 8, no batch divides among 3 workers and the last leaves one without a row.
X, Y = classified_rows(18)
DATA = X, X[:, :1] - X[:, 1:2]
FIT = {"batch_size": 8, "verbose": 0}


class Applying(keras.layers.Layer):
    """Calls a function of its input and its generator, in training and in inference."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        return self.function(x, self.seeds)

    def compute_output_shape(self, shape):
        return shape


def applying(function, **options):
    return lambda config: small_regressor(keras.layers.Dense(4), Applying(function), **options)


def noisy(x, seeds):
    rows = keras.ops.shape(x)[0]
    for_rows = keras.random.normal((rows, 4), seed=seeds)
    for_a_kernel = keras.random.normal((4, 4), seed=seeds)
    for_all_rows = keras.random.dropout(x, 0.3, noise_shape=(1, 4), seed=seeds)
    return (for_rows + x @ for_a_kernel + for_all_rows) / 4


def shuffled(x, seeds):
    return x + keras.random.shuffle(keras.ops.stop_gradient(x), seed=seeds)


def in_the_whole_batch(x, seeds):
    whole = orcalike.worker_context().all_gather(x)
    return x + keras.ops.mean(keras.random.dropout(whole, 0.5, seed=seeds), axis=0)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (noisy, {}),
        (noisy, {"run_eagerly": True}),
        (shuffled, {}),
        (in_the_whole_batch, {}),
    ],
)
def test_a_layer_of_ones_own_draws_as_in_keras(function, options):
    assert_like_keras(applying(function, **options), DATA, 3)


def test_a_creators_batches_are_predicted_with_the_numbers_of_their_rows():
    est = estimator(creator := applying(noisy), 3)
    plain = plain_twin(est, creator)
    for _ in range(2):  # between which the generator goes on
        found = est.predict(batches_of(X), batch_size=8)
        np.testing.assert_allclose(found, plain.predict(X, **FIT), atol=1e-5)


def test_a_compiled_model_draws_the_same_on_one_worker_as_on_two():
    one, two = (estimator(applying(noisy, jit_compile=True), workers) for workers in (1, 2))
    assert_same_logs(one.fit(DATA, **FIT), two.fit(DATA, **FIT))


def without_a_saved_generator(x, seeds):
    shape = tf.shape(x)

    def add(n, total):
        return n + 1, total + tf.random.normal(shape)

    _, in_a_loop = tf.while_loop(lambda n, _: n < 2, add, (0, tf.zeros_like(x)))
    return tf.nn.dropout(x, 0.3) + (in_a_loop + keras.random.uniform(shape)) / 4


def test_numbers_without_a_saved_generator_follow_from_the_seed_and_the_step(tmp_path):
    creator = applying(without_a_saved_generator)
    one = estimator(creator, 1)
    expected = one.fit(DATA, 2, **FIT)
    estimator(creator, 3, model_dir=tmp_path).fit(DATA, 1, **FIT)
    resumed = estimator(creator, 2, model_dir=tmp_path)
    assert_same_logs(resumed.fit(DATA, 2, resume=True, **FIT), expected)
    assert_same_weights(resumed, one)


def test_such_numbers_are_new_in_each_draw_each_step_and_each_pass():
    class Noting(keras.layers.Layer):
        def build(self):
            self.seen = self.add_weight((12,), "zeros", trainable=False)

        def call(self, x):
            def note(n):
                self.seen.assign(tf.concat([self.seen[1:], tf.random.normal([1])], 0))
                return (n + 1,)

            tf.while_loop(lambda n: n < 2, note, (0,), parallel_iterations=1)
            return x

    est = estimator(lambda config: small_regressor(Noting()))
    est.fit(DATA, 2, **FIT)
    assert len(set(est.get_model().get_weights()[0]) - {0}) == 12


def from_numpy(x, seeds):
    jitter = tf.numpy_function(lambda x: np.float32(np.random.normal(size=x.shape)), [x], x.dtype)
    return x + tf.reshape(tf.stop_gradient(jitter), tf.shape(x))


def vectorized(x, seeds):
    return tf.vectorized_map(lambda row: row + tf.random.normal([4]), x)


@pytest.mark.parametrize(
    ("function", "cause"), [(from_numpy, "NumPy's or Python's"), (vectorized, "vectorized_map")]
)
def test_numbers_that_cannot_be_shared_are_an_error(function, cause):
    with pytest.raises(orcalike.ModelError, match=cause):
        estimator(applying(function)).fit(DATA, **FIT)


def test_texts_are_padded_as_in_the_whole_batch_and_so_get_its_dropout():
    def creator(config):
        layers = keras.layers
        model = keras.Sequential(
            [
                keras.Input((), dtype="string"),
                layers.TextVectorization(vocabulary=list("abc")),
                layers.Embedding(5, 3),
                layers.Dropout(0.5),
                layers.GlobalAveragePooling1D(),
                layers.Dense(1),
            ]
        )
        model.compile("sgd", "mse")
        return model

    texts = np.array([" ".join("abcabca"[: 1 + n % 7]) for n in range(18)], dtype=object)
    with pytest.warns(orcalike.OrcalikeWarning, match="pads to the longest text"):
        assert_like_keras(creator, (texts, DATA[1]), 3)


def augmenting(batch, training, seeds):
    jitter = np.stack([np.random.default_rng(seed).normal(size=4) for seed in seeds])
    return {"features": batch["features"] + training * jitter}


def test_a_transform_augments_alike_on_any_workers_and_after_a_resume(tmp_path):
    rows = table(features=X, label=Y)
    one = estimator(with_dropout, 1, transform=augmenting)
    expected = one.fit(rows, 2, validation_split=0.2, **FIT)
    for workers, epochs in ((3, 1), (2, 2)):
        est = estimator(with_dropout, workers, transform=augmenting, model_dir=tmp_path)
        history = est.fit(rows, epochs, validation_split=0.2, resume=True, **FIT)
    assert_same_logs(history, expected)
    assert_same_weights(est, one)
