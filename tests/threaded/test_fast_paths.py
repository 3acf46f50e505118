"""The shortcuts that make training fast give plain Keras's results."""

import keras
import numpy as np
import pytest
from support import (
    assert_same_weights,
    classified_rows,
    estimator,
    plain_twin,
    smooth_classifier,
)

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
