"""NaN and infinity are never kept, and never become an answer."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import assert_same_weights, classified_rows, estimator, regressor, small_regressor

import orcalike

pytestmark = pytest.mark.low_priority

X, Y = classified_rows(24)
layers = keras.layers


@pytest.mark.parametrize(
    ("creator", "scale", "culprit"),
    [
        (lambda config: small_regressor(layers.BatchNormalization()), 1e20, "moving_variance"),
        (lambda config: small_regressor(optimizer="adam", loss="mae"), 1e25, "velocity"),
    ],
)
def test_statistics_and_optimizer_state_that_overflow(creator, scale, culprit):
    est = estimator(creator)
    with pytest.raises(orcalike.NonFiniteLossError, match=culprit):
        est.fit((X * scale, Y), verbose=0)
    assert all(np.isfinite(variable).all() for variable in est.get_model().variables)
    assert np.isfinite(est.fit((X, Y), verbose=0)["loss"]).all()


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
def test_weights_that_a_callback_ruins(hook):
    def ruin(self, *arguments, logs=None):
        if int(self.model.optimizer.iterations) == 2:
            self.model.weights[1].assign([np.nan])

    est, calm = estimator(regressor), estimator(regressor)
    with pytest.raises(orcalike.NonFiniteLossError, match=r"bias.* in a callback"):
        est.fit((X, Y), 2, callbacks=[type("Ruin", (keras.callbacks.Callback,), {hook: ruin})()])
    calm.fit((X, Y), 1 + (hook == "on_train_end"), verbose=0)
    assert_same_weights(est, calm, 0)


def test_a_weight_that_the_creator_makes_infinite_is_no_fault():
    class Ceiling(layers.Layer):
        def build(self, shape):
            infinite = keras.initializers.Constant(np.inf)
            self.limit = self.add_weight(shape=(), initializer=infinite, trainable=False)

        def call(self, x):
            return keras.ops.minimum(x, self.limit)

    est = estimator(lambda config: small_regressor(Ceiling()))
    assert est.fit((X, Y), 2, verbose=0).epoch == [0, 1]


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [layers.Normalization()],
        lambda: [layers.Lambda(keras.ops.log), layers.Discretization(num_bins=4)],
    ],
)
def test_adapted_statistics_that_are_not_finite(stack):
    est = estimator(lambda config: small_regressor(*stack()))
    with pytest.raises(orcalike.DataError, match="NaN, infinite, or too large"):
        est.adapt(X * 1e20)
    assert all(np.isfinite(weight).all() for weight in est.get_model().get_weights())


def test_a_file_of_ruined_weights_is_not_loaded(tmp_path):
    (ruined := regressor({})).weights[1].assign([np.nan])
    ruined.save_weights(tmp_path / "ruined.weights.h5")
    est = estimator(regressor)
    with pytest.raises(orcalike.ModelError, match=r"bias.* is NaN or infinite"):
        est.load_weights(tmp_path / "ruined.weights.h5")
    assert_same_weights(est, estimator(regressor), 0)


def with_logarithm(config):
    x = keras.Input((1,), name="x")
    units = config.get("units", 2)
    model = keras.Model(x, layers.Dense(units, "sigmoid")(keras.ops.log(x)))
    model.compile("sgd", "mse")
    return model


ROWS = pd.DataFrame({"x": [1.0, -1.0, 2.0], "label": ["safe", "fraud", "fraud"]})


@pytest.mark.parametrize("units", [1, 2])
def test_nan_is_no_class_in_predict_or_in_an_export(tmp_path, units):
    est = estimator(with_logarithm, config={"units": units}, classes=["safe", "fraud"])
    with pytest.raises(orcalike.DataError, match=r"NaN for some row.*on_invalid"):
        est.predict(ROWS)
    scored, good = est.predict(ROWS, on_invalid="null"), est.predict(ROWS.drop(1))
    assert scored[["prediction", "predicted_label"]].isna().sum(axis=1).tolist() == [0, 2, 0]
    pd.testing.assert_frame_equal(scored.drop(1), good)
    assert est.predict(ROWS[1:2], on_invalid="null")["predicted_label"].isna().all()

    est.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    labels = served.serve({"x": np.float32([1, 2])})["predicted_label"].numpy().astype(str)
    assert labels.tolist() == good["predicted_label"].tolist()
    with pytest.raises(tf.errors.InvalidArgumentError, match="has no class"):
        served.serve({"x": np.float32([1, -1])})


def test_a_validation_loss_of_nan_steers_no_callback():
    est = estimator(with_logarithm, classes=["safe", "fraud"])
    stopping = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    with pytest.raises(orcalike.NonFiniteLossError, match="`val_loss` was nan in epoch 1"):
        est.fit(ROWS.drop(1), 5, validation_data=ROWS, callbacks=[stopping], verbose=0)
