"""Wide rows whose payload follows from their id, and a model that counts those it sees intact."""

import keras
import numpy as np

from orcalike import Estimator

MODULUS = 97


def payload(ids, width):
    return np.repeat((np.asarray(ids) % MODULUS).astype("float32")[:, None], width, axis=1)


def counter(config):
    """Weight i falls by 1 each time that training sees row i with its own payload."""

    class Total(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return y_pred[:, 0]

    ids = keras.Input((), dtype="int64", name="id")
    values = keras.Input((config["width"],), name="payload")
    expected = keras.ops.cast(keras.ops.mod(ids, MODULUS), "float32")[:, None]
    intact = keras.ops.cast(
        keras.ops.all(keras.ops.equal(values, expected), 1, keepdims=True), "float32"
    )
    table = keras.layers.Embedding(config["rows"], 1, embeddings_initializer="zeros")
    model = keras.Model([ids, values], table(ids) * intact)
    model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
    return model


def trained_on_every_row_once(data, rows, width, workers=2, epochs=2, batch_size=512):
    config = {"rows": rows, "width": width}
    est = Estimator.from_keras(counter, config=config, num_workers=workers)
    est.fit(data, epochs, batch_size, label_cols="id", verbose=0)
    np.testing.assert_allclose(est.get_model().get_weights()[0], -epochs, atol=1e-4)
    return est


def assert_predicted_once(ids, predictions, rows, epochs=2):
    np.testing.assert_array_equal(ids, np.arange(rows))
    np.testing.assert_allclose(predictions, -epochs, atol=1e-4)
