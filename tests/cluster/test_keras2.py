"""Real workers use `tf_keras` where the driver does."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras
from adaptable import TABLE, assert_adapted_like_keras, every_layer
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    frame,
    plain_twin,
    predictions,
)

import orcalike

pytestmark = pytest.mark.slow  # they need a worker group of their own

X, Y = classified_rows(41)
PLAIN = {"batch_size": 10, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def legacy_keras(monkeypatch):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")


def keras2_classifier(config):
    return classifier(config, tf_keras)


def test_fit_evaluate_predict_and_save_match_plain_keras(spark, tmp_path):
    df = frame(spark, features=X, label=Y)
    est = estimator(keras2_classifier)
    plain = plain_twin(est, keras2_classifier)
    history = est.fit(df, class_weight={0: 0.5, 1: 1, 2: 3}, validation_data=df, **PLAIN)
    expected = plain.fit(X, Y, class_weight={0: 0.5, 1: 1, 2: 3}, validation_data=(X, Y), **PLAIN)

    assert_same_weights(est, plain)
    assert_same_logs(history, expected.history)
    assert_same_logs(est.evaluate(df, 7), plain.evaluate(X, Y, return_dict=True, verbose=0))
    np.testing.assert_allclose(predictions(est.predict(df)), plain(X), atol=1e-5)

    est.save(tmp_path / "model.keras")
    assert_same_weights(tf_keras.models.load_model(tmp_path / "model.keras"), plain)
    loaded = orcalike.Estimator.load(tmp_path / "model.keras", num_workers=2)
    loaded.fit(df, **PLAIN)
    plain.fit(X, Y, **PLAIN)
    assert_same_weights(loaded, plain)


def test_dropout_and_normalization_match_plain_keras(monkeypatch):
    def creator(config):
        layers = tf_keras.layers
        live = [layers.BatchNormalization(), layers.Dropout(0.3)]
        model = tf_keras.Sequential([layers.Dense(4, input_shape=(4,)), *live, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    monkeypatch.setattr(tf_keras.src.backend, "_USE_GENERATOR_FOR_RNG", True)
    assert_like_keras(creator, (X, X[:, :1]), 2, batch_size=5)


def test_callbacks_and_the_meaning_of_tf_keras_on_workers(tmp_path):
    class Gated(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout, self.dense = tf_keras.layers.Dropout(0.5), tf_keras.layers.Dense(1)

        def call(self, x, training=False):
            if tf.reduce_sum(x) > 1e9:  # Keras 2 converts this with AutoGraph
                x = -x
            return self.dense(self.dropout(x, training=training))

    def creator(config):
        model = Gated()
        model.compile("sgd", "mse")
        return model

    class Recorder(tf_keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            self.package = tf.keras.Model.__module__.partition(".")[0]

    callbacks = [
        recorder := Recorder(),
        tf_keras.callbacks.LearningRateScheduler(lambda epoch: 0.02),
        tf_keras.callbacks.EarlyStopping("loss", min_delta=100),
        tf_keras.callbacks.CSVLogger(str(tmp_path / "log.csv"), append=True),
        tf_keras.callbacks.ModelCheckpoint(str(tmp_path / "w.h5"), save_weights_only=True),
        tf_keras.callbacks.TensorBoard(str(tmp_path / "board")),
    ]
    data = batches_of(X, Y)
    est = estimator(creator)
    history = est.fit(data, epochs=9, validation_data=data, callbacks=callbacks, verbose=0)

    assert recorder.package == "tf_keras"
    assert history.epoch == pd.read_csv(tmp_path / "log.csv")["epoch"].tolist() == [0, 1]
    assert (tmp_path / "w.h5").exists()
    assert len(list(tmp_path.glob("board/train/events*"))) == 1
    assert float(est.get_model().optimizer.learning_rate) == pytest.approx(0.02)


def test_adapt_recompile_save_and_export(tmp_path):
    est = estimator(lambda config: every_layer(config, tf_keras))
    est.fit(TABLE, 1, 2000, verbose=0)
    assert_adapted_like_keras(est.get_model(), TABLE, tf_keras)
    est.recompile(lambda model, config: model.compile("adam", "mse"))
    est.fit(TABLE, 1, 2000, verbose=0)
    est.save(tmp_path / "model.keras")
    est.export(tmp_path / "served")

    rows = TABLE[:40].drop(columns="label")
    expected = est.predict(rows)["prediction"]
    loaded = orcalike.Estimator.load(tmp_path / "model.keras", num_workers=2)
    np.testing.assert_allclose(loaded.predict(rows)["prediction"], expected, atol=1e-6)
    served = tf.saved_model.load(str(tmp_path / "served"))
    columns = {name: tf.constant(np.stack(rows[name].to_numpy())) for name in rows}
    result = served.signatures["serving_default"](**columns)
    np.testing.assert_allclose(result["prediction"], expected, atol=1e-5)
