"""State carries on across fits, `save` and `load`."""

import keras
import numpy as np
import pytest
from support import (
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    frame,
    predictions,
)

import orcalike
from orcalike import Estimator

X, Y = classified_rows(40)


@keras.saving.register_keras_serializable("tests")
class Halve(keras.layers.Layer):
    def call(self, x):
        return x / 2


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras.layers.Dense(3, "softmax")

    def call(self, x):
        return self.dense(x)


def test_a_loaded_model_goes_on_as_if_never_saved(spark, tmp_path):
    def creator(config):
        layers = [Halve(), keras.layers.Dropout(0.3), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    df = frame(spark, **{name: X[:, i] for i, name in enumerate("abcd")}, kind=Y)
    est = estimator(creator)
    est.fit(df, batch_size=8, feature_cols=list("cadb"), label_cols="kind", verbose=0)
    est.save(tmp_path / "new folder" / "model.keras")

    plain = keras.models.load_model(tmp_path / "new folder" / "model.keras")
    assert int(plain.optimizer.iterations) == 5
    loaded = Estimator.load(tmp_path / "new folder" / "model.keras", num_workers=2)
    np.testing.assert_allclose(
        predictions(loaded.predict(df.select(*"dcba"))), plain(X[:, [2, 0, 3, 1]]), atol=1e-6
    )
    for one in (est, loaded):
        one.fit(df, batch_size=8, verbose=0)
    assert_same_weights(loaded, est, 1e-6)
    assert int(loaded.get_model().optimizer.iterations) == 10


def test_a_subclassed_model_that_a_creator_built(spark, tmp_path):
    def creator(config):
        model = Subclassed()
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    est = estimator(creator)
    with pytest.raises(orcalike.ModelError, match="no weights yet"):
        est.save(tmp_path / "model.keras")
    est.fit(batches_of(X, Y), verbose=0)
    est.save(tmp_path / "model.keras")

    with pytest.raises(orcalike.ModelError, match=r"(?s)custom_objects.*Subclassed"):
        Estimator.load(tmp_path / "model.keras")
    loaded = Estimator.load(tmp_path / "model.keras", custom_objects={"Subclassed": Subclassed})
    predicted = predictions(loaded.predict(frame(spark, features=X)))
    np.testing.assert_allclose(predicted, est.get_model()(X), atol=1e-6)


def test_loaded_weights_replace_those_on_warm_workers(tmp_path):
    data = batches_of(X, Y)
    est = estimator(classifier)
    before = est.evaluate(data)
    est.save_weights(tmp_path / "first.weights.h5")
    est.fit(data, epochs=3, verbose=0)
    assert est.evaluate(data)["loss"] < before["loss"]
    est.load_weights(tmp_path / "first.weights.h5")
    assert est.evaluate(data) == pytest.approx(before)
