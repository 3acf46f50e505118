"""The shortcuts that make training fast give plain Keras's results."""

import collections
import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    plain_twin,
    small_regressor,
    smooth_classifier,
)

from orcalike.data.batches.fetching import take
from orcalike.data.batches.manifest import Entry
from orcalike.data.batches.table_feed import TableFeed

X, Y = classified_rows(61)


def assert_trains_like_keras(creator, data, workers, batch_size, tolerance=1e-5):
    est = estimator(creator, workers)
    plain = plain_twin(est, creator)
    options = {"batch_size": batch_size, "epochs": 2, "shuffle": False, "verbose": 0}
    history, expected = est.fit(data, **options), plain.fit(*data, **options).history
    assert_same_weights(est, plain, tolerance)
    return est, plain, history, expected


def accumulating(config):
    return smooth_classifier({"gradient_accumulation_steps": 4, "global_clipnorm": 0.5})


@pytest.mark.slow
def test_accumulation_across_epochs_fits_and_timed_commits():
    est, plain, *_ = assert_trains_like_keras(accumulating, (X, Y), 3, 10)  # 14 steps, so 2 wait
    pairs = zip(est.get_model().optimizer.variables, plain.optimizer.variables, strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    calm, restless = (estimator(accumulating, checkpoint_seconds=s) for s in (60, 1e-6))
    for one in (calm, restless):
        one.fit((X, Y), 2, 5, verbose=0)
    assert_same_weights(restless, calm, 0)


def test_mixed_precision_skips_the_same_overflowing_steps_as_keras():
    def creator(config):
        hidden = keras.layers.Dense(8, "tanh", dtype="mixed_float16")
        model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(1)])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05)), "mse")
        return model

    labels = Y / 10
    labels[7] = 1e6  # on the second worker alone
    est, plain, *_ = assert_trains_like_keras(creator, (X, labels), 2, 10, tolerance=2e-3)
    scale = float(est.get_model().optimizer.dynamic_scale)
    assert scale == float(plain.optimizer.dynamic_scale) < 2**15


@pytest.fixture
def loaded_blocks(monkeypatch):
    """Cuts tables into blocks of 10 rows, and notes which of them each worker loads."""
    loads, opened = collections.defaultdict(list), TableFeed.open

    def noting(feed, group, *arguments):
        whole = take(feed.table, np.arange(feed.table.rows))

        def entry(number):
            block = whole.slice(10 * number, 10)
            return Entry(lambda: loads[group.rank].append(number) or block, len(block))

        entries = list(map(entry, range(-(-whole.num_rows // 10))))
        table = dataclasses.replace(feed.table, entries=entries)
        return opened(dataclasses.replace(feed, table=table), group, *arguments)

    monkeypatch.setattr(TableFeed, "open", noting)
    return loads


def test_in_evaluation_a_worker_loads_only_its_own_blocks(loaded_blocks):
    (x, y), est = classified_rows(125), estimator(smooth_classifier, 3)
    expected = plain_twin(est, smooth_classifier).evaluate(x, y, 6, 0, return_dict=True)
    assert_same_logs(est.evaluate((x, y), 6, verbose=0), expected)
    assert loaded_blocks == {0: [0, 1, 2, 3, 12], 1: [4, 5, 6, 7, 12], 2: [8, 9, 10, 11, 12]}


@settings(max_examples=6)
@given(st.integers(1, 61), st.integers(1, 20), st.none() | st.integers(1, 9))
def test_evaluation_scores_the_rows_that_keras_scores(rows, batch_size, steps):
    est, scored = estimator(smooth_classifier, 3), min(rows, (steps or rows) * batch_size)
    plain = plain_twin(est, smooth_classifier)
    expected = plain.test_on_batch(X[:scored], Y[:scored], return_dict=True)
    found = est.evaluate((X[:rows], Y[:rows]), batch_size, steps=steps, verbose=0)
    assert_same_logs(found, expected)


def test_a_batch_hook_sees_the_batches_that_keras_makes():
    class Losses(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            self.seen = []

        def on_test_batch_end(self, batch, logs=None):
            self.seen.append(logs["loss"])

    est, ours, theirs = estimator(smooth_classifier), Losses(), Losses()
    est.evaluate((X, Y), 10, callbacks=[ours], verbose=0)
    plain_twin(est, smooth_classifier).evaluate(X, Y, 10, verbose=0, callbacks=[theirs])
    np.testing.assert_allclose(ours.seen, theirs.seen, atol=1e-5)


def test_a_step_with_a_branch_gets_the_usual_executor():
    def creator(config):
        @tf.function(input_signature=[tf.TensorSpec([None, 4])], autograph=False)
        def doubled(x):
            return tf.cond(tf.size(x) > 0, lambda: 2 * x, lambda: x)

        doubled.get_concrete_function()
        return small_regressor(keras.layers.Lambda(doubled, output_shape=(4,)))

    assert_trains_like_keras(creator, (X, Y), 2, 10)


def test_later_passes_keep_their_order_and_load_nothing(loaded_blocks):
    at_once, one_by_one = estimator(smooth_classifier), estimator(smooth_classifier)
    for _ in range(3):
        one_by_one.fit((X, Y), 1, 8, verbose=0)
    loaded_blocks.clear()
    at_once.fit((X, Y), 3, 8, verbose=0)
    assert_same_weights(at_once, one_by_one, 0)
    assert [len(set(own)) for own in loaded_blocks.values()] == list(
        map(len, loaded_blocks.values())
    )
    assert set().union(*loaded_blocks.values()) == set(range(7))
