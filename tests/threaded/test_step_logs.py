"""What a step logs is one process's value, and does not depend on the clock."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    small_regressor,
    with_trackers,
)

from orcalike.worker.loops import fit_loop, step_loop

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

# With batches of 8, three workers have uneven shares, and the last batch leaves two without a row.
X, Y = classified_rows(25)
IS_FIRST = (Y == 0).astype("f4")[:, None]


@pytest.mark.parametrize(
    "way", ["plain", "decorated", pytest.param("eager", marks=pytest.mark.slow)]
)
def test_results_under_other_names_and_values_computed_from_them(way):
    est, plain = assert_like_keras(with_trackers(way), (X, IS_FIRST), 3)
    in_one_step = plain.evaluate(X, IS_FIRST, 25, verbose=0, return_dict=True)
    assert_same_logs(est.evaluate((X, IS_FIRST), 25, verbose=0), in_one_step)


def test_results_under_their_own_names_are_not_merged_in_each_step(monkeypatch):
    monkeypatch.setattr("orcalike.step.metrics.LoggedMetrics._merge", None)
    assert_like_keras(with_trackers(renames=False), (X, IS_FIRST), 2)


class Total(keras.metrics.Sum):
    def result(self):
        return self.total  # the variable itself, as in Keras's guide


def test_a_metric_of_ones_own_in_a_branch_that_only_some_workers_take():
    class Rare(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            seen = tf.boolean_mask(data[0][:, 0], data[0][:, 0] > 1)
            tf.cond(tf.size(seen) > 0, lambda: 1 * self.large(seen), lambda: 0.0)
            return {"loss": logs["loss"], "twice": 2 * self.large.result()}

    def creator(config):
        model = Rare([keras.Input((4,)), keras.layers.Dense(1)])
        model.large = Total(name="large")
        model.compile("sgd", "mse")
        return model

    assert_like_keras(creator, (X, IS_FIRST), 2)


def test_a_seeded_run_has_the_same_bits_whenever_it_merges_and_commits(monkeypatch):
    def creator(config):
        layers = keras.layers.Dense(8), keras.layers.BatchNormalization()
        return small_regressor(*layers, metrics=["mae"])

    def run(seconds):
        monkeypatch.setattr(step_loop, "_EXECUTION_S", seconds)
        est = estimator(creator, 2, checkpoint_seconds=seconds)
        return est, dict(est.fit(data, 2, 5, verbose=0)), est.evaluate(data, 5, verbose=0)

    x, y = classified_rows(101)
    data = x, np.float32(y) + x[:, 0]
    monkeypatch.setattr(fit_loop, "_KEEPING_COST", math.inf)
    (calm, *expected), (restless, *found) = run(1000), run(1e-9)
    assert found == expected
    assert_same_weights(restless, calm, 0)
