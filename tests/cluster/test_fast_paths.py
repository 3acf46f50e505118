"""The shortcuts that make training fast give plain Keras's results."""

import time

import keras
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    frame,
    plain_twin,
    regressor,
    smooth_classifier,
    smooth_regressor,
)

import orcalike

X, Y = classified_rows(61)


def assert_trains_like_keras(creator, data, workers, batch_size, tolerance=1e-5):
    est = estimator(creator, workers)
    plain = plain_twin(est, creator)
    options = {"batch_size": batch_size, "epochs": 2, "shuffle": False, "verbose": 0}
    history, expected = est.fit(data, **options), plain.fit(*data, **options).history
    assert_same_weights(est, plain, tolerance)
    return est, plain, history, expected


def test_many_small_steps_through_xla():
    *_, history, expected = assert_trains_like_keras(smooth_regressor, classified_rows(843), 1, 4)
    assert_same_logs(history, expected)


@pytest.mark.parametrize("ids", [50, 70_000], ids=["sent whole", "sent as slices"])
def test_embeddings_with_repeated_and_negative_ids(communication, ids):
    def creator(config):
        layers = [keras.layers.Embedding(ids, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,), dtype="int64"), *layers])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        return model

    assert_trains_like_keras(creator, ((X[:, :3] * 3).astype(int), Y), 2, 15)


def accumulating(config):
    return smooth_classifier({"gradient_accumulation_steps": 4, "global_clipnorm": 0.5})


def test_accumulation_sends_gradients_from_inside_a_branch(communication):
    assert_trains_like_keras(accumulating, (X, Y), 2, 10)


def test_the_step_is_traced_while_spark_works_and_never_again(spark, tmp_path):
    traces = tmp_path / "traces"

    class Noting(keras.layers.Layer):
        def call(self, x, training=False):
            with traces.open("a") as log:
                print(training, file=log)
            return x

    def creator(config):
        model = keras.Sequential([keras.Input((4,)), Noting(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def once_traced(batches):
        deadline = time.monotonic() + 100
        while "True" not in traces.read_text():
            assert time.monotonic() < deadline, "no worker traced its step"
            time.sleep(0.1)
        yield from batches

    df, est = frame(spark, features=X, label=Y), estimator(creator, check="off")  # it runs eagerly
    est.fit(df.mapInArrow(once_traced, df.schema), 1, 10, verbose=0)
    est.evaluate(df, verbose=0)
    so_far = traces.read_text()
    est.fit(df, 2, 7, validation_data=df, verbose=0)
    est.evaluate((X, Y), 5, verbose=0)
    assert traces.read_text() == so_far
    assert so_far.count("True") == 2


@pytest.mark.slow
def test_a_slow_input_shows_in_the_history_and_is_named_once():
    def slow_creator(config, batch_size):
        for start in range(0, 40, batch_size):
            time.sleep(1)
            yield X[start : start + batch_size], Y[start : start + batch_size]

    est = estimator(regressor)
    est.fit((X, Y), 1, 10, verbose=0)
    with pytest.warns(orcalike.OrcalikeWarning, match="input is the bottleneck.*cache") as caught:
        history = est.fit(slow_creator, 2, 8, verbose=0)
    assert len(caught) == 1
    assert 0.5 < history.waiting_share[1] <= 1
    assert 0 < history.rows_per_second[1] <= 8
