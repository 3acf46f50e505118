"""Each mistake gets its own message on the driver, and leaves the estimator usable."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    regressor,
    small_regressor,
    table,
)

import orcalike

pytestmark = pytest.mark.low_priority

X, Y = classified_rows(24)
DATA = batches_of(X, Y)
TABLE = table(features=X, label=Y)


@pytest.fixture(scope="module")
def shared():
    return estimator(regressor)


@pytest.fixture
def est(shared):
    """An estimator that must still train, from unharmed weights, after the test's mistake."""
    before = shared.get_model()
    yield shared
    assert_same_weights(shared, before, 0)
    assert np.isfinite(shared.fit(DATA, verbose=0)["loss"][0])


def test_a_creator_that_returns_nothing_or_raises():
    with pytest.raises(orcalike.ModelError, match=r"returned a NoneType.*`return model`"):
        estimator(lambda config: None).fit(TABLE)
    with pytest.raises(orcalike.UserCodeError, match="`model_creator` raised KeyError: 'units'"):
        estimator(lambda config: config["units"]).fit(TABLE)


@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_an_uncompiled_model(call):
    est = estimator(lambda config: keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]))
    with pytest.raises(orcalike.ModelError, match=r"not compiled.*model\.compile\("):
        getattr(est, call)(TABLE)


def test_an_output_without_one_row_per_input_row():
    def creator(config):
        x = keras.Input((4,), name="features")
        model = keras.Model(x, keras.ops.reshape(keras.layers.Dense(2)(x), (-1, 1)))
        model.compile("sgd", "mse")
        return model

    est = estimator(creator)
    for call in (lambda: est.fit(TABLE), lambda: est.predict(TABLE), lambda: est.fit(DATA)):
        with pytest.raises(orcalike.ModelError, match=r"\(26, 1\) for a batch of 13 rows.*one row"):
            call()


def test_a_train_step_that_bypasses_the_optimizer():
    class ByHand(keras.Sequential):
        def train_step(self, data):
            self.weights[0].assign_add(tf.reduce_mean(data[0]) * tf.ones((4, 1)))
            return {}

    def creator(config):
        model = ByHand([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile()
        return model

    with pytest.raises(orcalike.ModelError, match="applies no gradients through an optimizer"):
        estimator(creator).fit(DATA)


def shuffled_by_rank(*arrays):
    def creator(config, batch_size):
        order = np.random.default_rng(orcalike.worker_context().rank).permutation(len(X))
        return batches_of(*(array[order] for array in arrays))(config, batch_size)

    return creator


def test_a_creator_that_gives_the_workers_different_rows_to_predict(est):
    with pytest.raises(orcalike.DataError, match="different rows on different workers"):
        est.predict(shuffled_by_rank(X))


@pytest.mark.parametrize(
    ("creator", "message"),
    [
        (lambda config, size: tf.data.Dataset.from_tensor_slices((X, Y)), r"\.batch\(batch_size\)"),
        (lambda config, size: None, "returned a NoneType"),
        (batches_of(X), "without labels"),
        (batches_of(X[:, :3], Y), r"gives float32 rows of shape \(3,\).*takes.*shape \(4,\)"),
        (batches_of(X[:0], Y[:0]), "`data` has no rows"),
        (
            lambda config, size: DATA(config, 4).take(3 + orcalike.worker_context().rank),
            "different number or size on different workers",
        ),
        (shuffled_by_rank(X, Y), "different rows on different workers"),
    ],
)
def test_bad_creators(est, creator, message):
    with pytest.raises(orcalike.DataError, match=message):
        est.fit(creator)


def test_a_loss_that_turns_nan_keeps_the_last_good_weights():
    explode = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch < 2 else 1e30)
    est, calm = estimator(regressor), estimator(regressor)
    calm_history = calm.fit(DATA, 2, 4, verbose=0)

    message = r"loss became (NaN|infinite) in epoch 3.*good weights, from the end of epoch 2"
    with pytest.raises(orcalike.NonFiniteLossError, match=message) as info:
        est.fit(DATA, 5, 4, callbacks=[explode], verbose=0)
    assert info.value.history["loss"] == pytest.approx(calm_history["loss"])
    assert_same_weights(est, calm, 0)

    with pytest.warns(orcalike.OrcalikeWarning, match="Training stopped"):
        est.fit(DATA, 5, 4, initial_epoch=2, callbacks=[explode, keras.callbacks.TerminateOnNaN()])
    assert est.fit(DATA, verbose=0) == calm.fit(DATA, verbose=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size` must be an integer of at least 1, got 0"),
        ({"epochs": 1.5}, "`epochs` must be an integer"),
        ({"class_weight": [1, 2]}, "`class_weight` must map class numbers"),
        ({"callbacks": [keras.callbacks.EarlyStopping]}, r"Add `\(\)`"),
        ({"validation_data": lambda config: None}, r"called with \(config, batch_size\)"),
        ({"verbose": "loud"}, "`verbose` must be"),
    ],
)
def test_bad_arguments(shared, options, message):
    with pytest.raises(orcalike.ArgumentError, match=message):
        shared.fit(DATA, **options)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"communication": "mpi"}, '`communication` must be "auto" or "strategy", got \'mpi\''),
        ({"compression": "fp16"}, "`compression` must be None or \"bfloat16\", got 'fp16'"),
    ],
)
def test_an_unknown_way_to_communicate(option, message):
    with pytest.raises(orcalike.ArgumentError, match=message):
        estimator(regressor, **option)


def test_a_creator_that_builds_another_model_on_a_worker():
    def creator(config):
        order = (
            [0, 1, 3, 2] if orcalike.worker_context().rank else [0, 1, 2, 3]
        )  # as a set's may differ
        return small_regressor(keras.layers.Lambda(lambda x: tf.gather(x, order, axis=1)))

    with pytest.raises(orcalike.ModelError, match=r"another model.*same weights.*order of a set"):
        estimator(creator).fit(classified_rows(8), verbose=0)
