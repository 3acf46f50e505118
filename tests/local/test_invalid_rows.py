import functools
from unittest.mock import patch

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import classified_rows, classifier, embedder, estimator, regressor, table

from orcalike import ArgumentError, DataError, OrcalikeWarning, UserCodeError
from orcalike.inference import predictor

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
    data = pa.table({"features": [bad.get(n, row) for n, row in enumerate(rows)]})
    est = estimator(classifier, classes=["a", "b", "c"])
    with pytest.raises(DataError):
        est.predict(data)
    scored, expected = est.predict(data, on_invalid="null").to_pylist(), est.get_model()(X).numpy()
    for number, row in enumerate(scored):
        if number in bad:
            assert (row["prediction"], row["predicted_label"]) == (None, None)
        else:
            assert row["prediction"] == pytest.approx(expected[number], abs=1e-6)
            assert row["predicted_label"] == "abc"[expected[number].argmax()]
    only_bad = est.predict(data.slice(7, 2), on_invalid="null")
    assert only_bad["prediction"].to_pylist() == [None, None]


def test_what_only_the_model_refuses_and_what_a_fill_repairs():
    est = estimator(embedder, fill_nulls={"features": 3})
    data = pa.table({"features": [[1, 2], [1, 32], [None, 4], [99, 0]]})
    scored = est.predict(data, on_invalid="null").to_pandas()["prediction"]
    first, third = est.get_model()(np.array([[1, 2], [3, 4]])).numpy()[:, 0]
    np.testing.assert_allclose(scored, [first, np.nan, third, np.nan], atol=1e-6)


def test_rows_on_which_the_transform_fails_also_among_the_first():
    def creator(config):
        model = keras.Sequential([keras.Input((1,), name="size"), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    est = estimator(creator, transform=lambda batch: {"size": list(map(float, batch["text"]))})
    data = table(text=["oops", *"123456789", "1,5"])
    with pytest.raises(UserCodeError, match="oops"):  # it has never been seen to work
        est.predict(data, on_invalid="null")
    est.fit(table(text=["1", "2"], label=[0.0, 1.0]), verbose=0)
    with pytest.warns(OrcalikeWarning, match="oops"):
        scored = est.predict(data, on_invalid="null")["prediction"]
    expected = est.get_model()(np.arange(1.0, 10)[:, None]).numpy()[:, 0]
    np.testing.assert_allclose(scored, [np.nan, *expected, np.nan], atol=1e-6)
    with pytest.raises(DataError, match=r"'text'.* does not exist"):
        est.predict(data.rename(columns={"text": "txt"}), on_invalid="null")


def test_a_mistake_in_the_call_is_still_an_error():
    est = estimator(regressor)
    with pytest.raises(DataError, match="string, but the model"):
        est.predict(table(features=["a"]), on_invalid="null")
    with pytest.raises(ArgumentError, match="needs a table"):
        est.predict(X, on_invalid="null")
    with pytest.raises(ArgumentError, match="on_invalid"):
        est.predict(table(features=X), on_invalid="skip")


def sized(config):
    ids = keras.Input((1,), dtype="int32", name="id")
    numbers = keras.Input((3,), name="numbers")
    return keras.Model([ids, numbers], keras.layers.Embedding(9, 3)(ids)[:, 0] * numbers)


FAULTS = {
    "id": [None, 9, -10, 2**40, 0.5],
    "pair": [None, [], [1.0], [1, None], [np.inf, 0], [1e300, 0], [1, 2, 3]],
    "text": ["oops", None, "nan"],
}


@given(st.data())
@settings(max_examples=15)
def test_bad_rows_are_found_together_and_each_row_gets_its_own_answer(data):
    est = checked_estimator()
    rows = [{"id": n % 9, "pair": [n, 1.5], "text": str(n)} for n in range(200)]
    expected = est.predict(pa.Table.from_pylist(rows))["prediction"].to_pylist()
    faults = [(name, value) for name, values in FAULTS.items() for value in values]
    chosen = data.draw(st.lists(st.sampled_from(faults), min_size=1, max_size=4))
    for number in data.draw(st.sampled_from([range(7, 200, 2), range(7, 200), [50, 199]])):
        name, value = chosen[number % len(chosen)]
        rows[number][name], expected[number] = value, None
    with patch.object(predictor, "pack", wraps=predictor.pack) as pack:
        scored = est.predict(pa.Table.from_pylist(rows), on_invalid="null")
    assert scored["prediction"].to_pylist() == expected
    assert pack.call_count <= 4  # and not once for each bad row


@functools.cache
def checked_estimator():
    est = estimator(sized, transform=lambda x: {"number": [float(text) for text in x["text"]]})
    est.recompile(lambda model, _: model.compile("sgd", "mse"))
    rows = table(id=[1], pair=[[0.0, 0.0]], text=["1"], label=[[0.0] * 3])
    est.fit(rows, 0, feature_cols={"id": "id", "numbers": ["pair", "number"]}, verbose=0)
    return est


@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
def test_rows_that_an_operation_of_the_model_refuses(kind):
    class Parsing(keras.layers.Layer):
        def call(self, x):
            x = tf.sparse.to_dense(x, "") if kind == "sparse" else x
            return tf.strings.to_number(x.to_tensor() if kind == "ragged" else x)[:, 0]

        def compute_output_spec(self, x):
            return keras.KerasTensor((None,))

    def creator(config):
        options = {} if kind == "dense" else {kind: True}
        texts = keras.Input((None,), dtype="string", name="text", **options)
        return keras.Model(texts, Parsing()(texts))

    est = estimator(creator)
    for texts, expected in [("1x34yz7", [1, None, 3, 4, None, None, 7]), ("xy", [None, None])]:
        with patch.object(predictor, "pack", wraps=predictor.pack) as pack:
            scored = est.predict(pa.table({"text": [[x] for x in texts]}), on_invalid="null")
        assert (scored["prediction"].to_pylist(), pack.call_count <= 3) == (expected, True)


def test_what_no_check_foresees_is_found_by_halving():
    est = estimator(lambda _: keras.Sequential([keras.Input((2, 2)), keras.layers.Flatten()]))
    rows = pa.table({"features": [[[1, 2], [3, 4]], [[1, 2, 3], [4]], [[5, 6], [7, 8]]]})
    scored = est.predict(rows, on_invalid="null")["prediction"]
    assert scored.to_pylist() == [[1, 2, 3, 4], None, [5, 6, 7, 8]]
