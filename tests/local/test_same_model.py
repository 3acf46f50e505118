"""A model that is shipped or saved predicts what it did, or that moment is an error."""

import keras
import mlflow
import numpy as np
import pytest
import tensorflow as tf
from support import classified_rows, estimator, small_regressor, table

from orcalike import Estimator, ModelError, OrcalikeWarning, tracking

pytestmark = pytest.mark.low_priority

X, Y = classified_rows(16)
ROWS = table(features=X, label=Y)
FACTOR = 3


@pytest.fixture
def registry():
    mlflow.set_tracking_uri(tracking.tracking_uri())
    yield
    mlflow.set_tracking_uri(None)


def times(factor):
    def scale(x):
        return x * factor

    return scale


def shifting(amount):
    class Shift(keras.layers.Layer):
        def call(self, x):
            return x + amount

    return Shift()


def weighted(weight):
    def error(y, guess):
        return weight * keras.ops.square(tf.cast(y, "float32") - guess)

    return error


def with_imported_module():
    import tensorflow as inner

    return [keras.layers.Lambda(lambda x: inner.square(x))]


NEED_NEW_NAMES = {
    "functions": lambda: [keras.layers.Activation(times(n)) for n in (2, 5)],
    "classes": lambda: [shifting(1), shifting(7)],
    "a helper": lambda: [keras.layers.Lambda(lambda x: times(2)(x))],
    "a closure": with_imported_module,
}
FIT_IN_A_FILE = {
    "a lambda": lambda: [keras.layers.Lambda(lambda x: FACTOR * tf.square(x))],
    "equal functions": lambda: [keras.layers.Activation(times(2)) for _ in range(2)],
    "tf's function": lambda: [keras.layers.Activation(tf.math.softsign)],
    "dropout": lambda: [keras.layers.Dropout(0.5)],
}


def stacking(layers):
    return estimator(lambda _: small_regressor(*layers()))


@pytest.mark.parametrize("name", [*NEED_NEW_NAMES, *FIT_IN_A_FILE])
def test_a_registered_model_predicts_the_same(registry, name):
    est = stacking((NEED_NEW_NAMES | FIT_IN_A_FILE)[name])
    served = mlflow.pyfunc.load_model(est.register("same").uri)
    expected = est.get_model()(X)[:, 0]
    np.testing.assert_allclose(served.predict(ROWS)["prediction"], expected, rtol=1e-6)
    again = mlflow.pyfunc.load_model(served.get_raw_model().register("same").uri)
    np.testing.assert_allclose(again.predict(ROWS)["prediction"], expected, rtol=1e-6)


@pytest.mark.parametrize("name", FIT_IN_A_FILE)
def test_a_file_predicts_the_same(tmp_path, name):
    (est := stacking(FIT_IN_A_FILE[name])).save(path := tmp_path / "model.keras")
    objects = {"scale": times(2), "softsign": tf.math.softsign}
    loaded = Estimator.load(path, safe_mode=False, custom_objects=objects)
    np.testing.assert_allclose(loaded.predict(X), est.get_model()(X), rtol=1e-6)


class Forgetful(keras.layers.Layer):
    def __init__(self, factor=1, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {"name": self.name}


def forgetful(config):
    return small_regressor(Forgetful(3))


def two_errors(config):
    return small_regressor(loss=weighted(1), metrics=[weighted(2)])


@pytest.mark.parametrize(
    ("creator", "message"),
    [
        (forgetful, "it predicts .* instead of"),
        (lambda _: small_regressor(*NEED_NEW_NAMES["functions"]()), "named 'scale'"),
        (lambda _: small_regressor(*NEED_NEW_NAMES["a helper"]()), "'times' is not defined"),
        (two_errors, "named 'error'"),
    ],
    ids=range(4),
)
def test_a_file_that_would_differ_is_refused_and_nothing_is_lost(tmp_path, creator, message):
    (path := tmp_path / "model.keras").write_bytes(b"an earlier model")
    (est := estimator(creator)).fit(ROWS, verbose=0)
    with pytest.raises(ModelError, match=rf"(?s){message}.*model\.rejected\.keras"):
        est.save(path)
    assert path.read_bytes() == b"an earlier model"
    (later := estimator(creator, seed=1)).load_weights(tmp_path / "model.rejected.keras")
    np.testing.assert_array_equal(later.predict(X), est.predict(X))


def test_a_version_or_a_run_that_would_differ(registry):
    est = estimator(forgetful, experiment="forgetful")
    with pytest.warns(OrcalikeWarning, match=r"no model.*it predicts.*unrecorded"):
        est.fit(ROWS, verbose=0)
    with pytest.raises(ModelError, match="it predicts"):
        est.register("forgetful")
    assert not tracking.models("forgetful")


def test_a_creator_that_builds_another_model_each_time():
    def creator(config):
        projection = np.random.default_rng().normal(size=(4, 4)).astype("float32")
        return small_regressor(keras.layers.Lambda(lambda x: x @ projection))

    with pytest.raises(ModelError, match=r"another model.*without a seed"):
        estimator(creator).predict(ROWS)


def test_a_model_that_draws_random_numbers_is_no_other_model(tmp_path):
    class Rarely(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    for seed in range(5):
        est = estimator(lambda _: small_regressor(Rarely(0.03)), seed=seed)
        assert len(est.fit(ROWS, verbose=0)["loss"]) == 1
        est.save(tmp_path / "model.keras")
    est.export(tmp_path / "export")


def test_an_export_that_would_differ(tmp_path):
    class Moody(keras.layers.Layer):
        def call(self, x):
            return x if tf.executing_eagerly() else 2 * x

    with pytest.raises(ModelError, match="exported model would not be this one"):
        estimator(lambda _: small_regressor(Moody())).export(tmp_path / "1")
    assert not (tmp_path / "1").exists()

    est = estimator(lambda _: small_regressor(), transform=lambda x: {"features": -x["features"]})
    est.fit(ROWS, 0, verbose=0)
    with pytest.raises(ModelError, match="transform changes 'features'"):
        est.export(tmp_path / "1")


def test_pythons_hash_of_a_text_is_refused(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def bucket(value):
        return hash(value) % 10

    def transform(batch):
        return {"features": [[bucket(value)] * 4 for value in batch["site"]]}

    est = estimator(lambda _: small_regressor(), transform=transform)
    with pytest.raises(ModelError, match="another number in every process"):
        est.predict(table(site=["a"]))
    assert est.predict(table(site=[13]))["prediction"][0] == est.predict(np.full((1, 4), 3))[0, 0]
