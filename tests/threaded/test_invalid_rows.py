import keras
import numpy as np
import pyarrow as pa
import pytest
from support import classified_rows, classifier, embedder, estimator, regressor, table

from orcalike import ArgumentError, DataError, OrcalikeWarning, UserCodeError

pytestmark = pytest.mark.low_priority

X, Y = classified_rows(40)


def test_every_kind_of_bad_value_gets_a_null_and_leaves_its_neighbours_alone():
    rows = X.tolist()
    bad = {
        0: None,
        7: [1, None, 1, 1],
        8: [np.nan] * 4,
        20: [np.inf] * 4,
        21: [1.0],
        39: [1e300] * 4,
    }
    given = pa.table({"features": [bad.get(n, row) for n, row in enumerate(rows)]})
    est = estimator(classifier, classes=["a", "b", "c"])
    with pytest.raises(DataError):
        est.predict(given)
    scored, expected = est.predict(given, on_invalid="null").to_pylist(), est.get_model()(X).numpy()
    for number, row in enumerate(scored):
        if number in bad:
            assert (row["prediction"], row["predicted_label"]) == (None, None)
        else:
            assert row["prediction"] == pytest.approx(expected[number], abs=1e-6)
            assert row["predicted_label"] == "abc"[expected[number].argmax()]
    only_bad = est.predict(given.slice(7, 2), on_invalid="null")
    assert only_bad["prediction"].to_pylist() == [None, None]


def test_what_only_the_model_refuses_and_what_a_fill_repairs():
    est = estimator(embedder, fill_nulls={"features": 3})
    given = pa.table({"features": [[1, 2], [1, 32], [None, 4], [99, 0]]})
    scored = est.predict(given, on_invalid="null").to_pandas()["prediction"]
    first, third = est.get_model()(np.array([[1, 2], [3, 4]])).numpy()[:, 0]
    np.testing.assert_allclose(scored, [first, np.nan, third, np.nan], atol=1e-6)


def test_rows_on_which_the_transform_fails_also_among_the_first():
    def creator(config):
        model = keras.Sequential([keras.Input((1,), name="size"), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    est = estimator(creator, transform=lambda batch: {"size": list(map(float, batch["text"]))})
    given = table(text=["oops", *"123456789", "1,5"])
    with pytest.raises(UserCodeError, match="oops"):  # it has never been seen to work
        est.predict(given, on_invalid="null")
    est.fit(table(text=["1", "2"], label=[0.0, 1.0]), verbose=0)
    with pytest.warns(OrcalikeWarning, match="oops"):
        scored = est.predict(given, on_invalid="null")["prediction"]
    expected = est.get_model()(np.arange(1.0, 10)[:, None]).numpy()[:, 0]
    np.testing.assert_allclose(scored, [np.nan, *expected, np.nan], atol=1e-6)
    with pytest.raises(DataError, match=r"'text'.* does not exist"):
        est.predict(given.rename(columns={"text": "txt"}), on_invalid="null")


def test_a_mistake_in_the_call_is_still_an_error():
    est = estimator(regressor)
    with pytest.raises(DataError, match="string, but the model"):
        est.predict(table(features=["a"]), on_invalid="null")
    with pytest.raises(ArgumentError, match="needs a table"):
        est.predict(X, on_invalid="null")
    with pytest.raises(ArgumentError, match="on_invalid"):
        est.predict(table(features=X), on_invalid="skip")
