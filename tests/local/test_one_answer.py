"""A row of any length has one answer, and `padding` says how it becomes a tensor."""

import functools
import tempfile

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sequences
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from sequences import MEAN, WORDS, dense, embedding, padded, stack, texts
from support import estimator

import orcalike
from orcalike import Estimator, Padding
from orcalike.data.sources import in_memory
from orcalike.inference import batching
from orcalike.model.running.masking import ignores_padding

pytestmark = pytest.mark.low_priority


def convolution():
    return layers.Conv1D(2, 3, padding="same")


def recurrent():
    return layers.Bidirectional(layers.SimpleRNN(2))


# Each with its `padding`, and the tensor that a row must become.
MODELS = {
    "unmasked": (sequences.unmasked, None, lambda x: x + [0] * (9 - len(x))),
    "masked": (stack(embedding(mask_zero=True), recurrent, dense()), None, lambda x: x),
    "tagger": (stack(embedding(), convolution, dense()), None, lambda x: x + [0] * (9 - len(x))),
    "cut": (sequences.unmasked, Padding(6, 11, "last"), lambda x: x[-6:] + [11] * (6 - len(x))),
    "fixed": (
        stack(embedding(), layers.Flatten, dense(), shape=(5,)),
        Padding(keep="first"),
        lambda x: x[:5] + [0] * (5 - len(x)),
    ),
}


@functools.cache
def trained(name):
    """The estimator as it is after `save` and `load`, its model, and its export."""
    creator, padding, _ = MODELS[name]
    est = estimator(creator, padding=padding and {"features": padding})
    est.fit(texts(), label_cols="flags" if name == "tagger" else "label", verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        est.save(f"{folder}/model.keras")
        est.export(f"{folder}/served")
        loaded = Estimator.load(f"{folder}/model.keras", num_workers=0)
        return loaded, est.get_model(), tf.saved_model.load(f"{folder}/served")


ROWS = st.lists(st.integers(1, WORDS - 1), min_size=1, max_size=14)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=15)
@given(st.lists(ROWS, min_size=1, max_size=8), st.integers(1, 4), st.integers(20, 500))
def test_a_row_is_the_same_alone_beside_others_in_any_parts_and_served(name, rows, size, part):
    est, model, served = trained(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_memory, "_BLOCK_BYTES", part)
        together = est.predict(pa.table({"features": [*rows, [1] * 40]}), size)["prediction"]
    for row, beside in zip(rows, together.to_pylist(), strict=False):
        expected = np.ravel(model(np.array([MODELS[name][2](row)])))[: len(row)]
        alone = est.predict(pd.DataFrame({"other": [row]}), feature_cols="other").prediction[0]
        as_array = est.predict(np.array([row]))
        sent = served.serve({"features": tf.constant([row])})["prediction"]
        for answer in (beside, np.array(alone).tolist(), as_array, sent):
            np.testing.assert_allclose(np.hstack(np.ravel(answer)), expected, atol=1e-5)


def zeros():
    return layers.Embedding(WORDS, 3, embeddings_initializer="zeros")


def attention(config):
    tokens = keras.Input((None,), dtype="int32")
    values = embedding(mask_zero=True)()(tokens)
    return keras.Model(tokens, MEAN()(layers.MultiHeadAttention(2, 2)(values, values)))


FLOATS = {"shape": (None, 2), "dtype": "float32"}


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize(
    ("creator", "fill", "expected"),
    [
        (sequences.masked, 0, True),
        (sequences.masked, 1, False),
        (attention, 0, True),
        (stack(embedding(), dense()), 0, True),
        (stack(embedding(), lambda: layers.LSTM(2, return_sequences=True)), 0, True),
        (stack(embedding(), lambda: layers.LSTM(2)), 0, False),
        (stack(embedding(mask_zero=True), convolution, MEAN), 0, False),
        (stack(embedding(mask_zero=True), layers.GlobalMaxPooling1D), 0, False),
        (stack(lambda: layers.Masking(-1.0), recurrent, **FLOATS), -1, True),
        # Their zeros hide the padding only until the first step.
        (stack(zeros, MEAN), 0, False),
        (stack(convolution, **FLOATS), 0, True),
        (stack(dense(), convolution, **FLOATS), 0, False),
    ],
)
def test_which_models_ignore_their_padding(creator, fill, expected):
    store = estimator(creator)._store
    before = store.model.get_weights()
    (spec,) = store.signature().inputs.items
    assert store.probed(ignores_padding, {spec.name: fill}) is expected
    assert all(map(np.array_equal, before, store.model.get_weights()))


def test_labels_and_weights_are_cut_with_their_tokens():
    creator = stack(
        embedding(), dense(3, "softmax"), loss=lambda: "sparse_categorical_crossentropy"
    )
    table = texts()
    cut = table.assign(
        **{x: [row[-4:] for row in table[x]] for x in ("features", "tags", "weights")}
    )
    options = {"label_cols": "tags", "sample_weight_col": "weights", "verbose": 0}
    est = estimator(creator, padding={"features": Padding(4, keep="last")})
    assert est.evaluate(table, **options) == estimator(creator).evaluate(cut, **options)


def test_a_tagger_of_one_length_scores_and_predicts_only_real_tokens():
    def tagger(shape):
        loss = keras.losses.SparseCategoricalCrossentropy
        return stack(embedding(), dense(3, "softmax"), shape=shape, loss=loss)

    table = texts()
    fixed, free = (
        estimator(tagger((11,)), padding={"features": Padding()}),
        estimator(tagger((None,))),
    )
    for est in (fixed, free):
        est.fit(table, 2, 5, label_cols="tags", verbose=0)
    for ours, theirs in zip(*(x.predict(table).prediction for x in (fixed, free)), strict=True):
        np.testing.assert_allclose(np.stack(ours), np.stack(theirs), atol=1e-6)


def test_a_row_that_is_too_long_is_refused_by_column_and_row(monkeypatch, tmp_path):
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 300)
    est = estimator(sequences.masked, padding={"features": Padding(max_length=9)})
    table = texts()
    est.fit(table, verbose=0)
    table.at[17, "features"] = np.arange(1, 11)
    message = r"(?s)'features' has a row of length 10, .*row 17 of `data`.*\[1, 2, 3, 4, 5, "
    for call in (est.fit, est.evaluate, est.predict):
        with pytest.raises(orcalike.DataError, match=message):
            call(table)
    assert np.flatnonzero(est.predict(table, on_invalid="null").prediction.isna()).tolist() == [17]
    est.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    with pytest.raises(tf.errors.InvalidArgumentError, match="`max_length` of 9"):
        served.serve({"features": tf.ones((1, 10), "int32")})


def test_only_a_fit_changes_the_remembered_length():
    creator = stack(layers.IntegerLookup, lambda: layers.Embedding(40, 2), MEAN, dtype="int64")
    est = estimator(creator)
    est.fit(texts().assign(label=[[0.0, 1.0]] * 23), verbose=0)
    before = est.predict(texts()).prediction
    est.adapt(texts(longest=30))
    np.testing.assert_array_equal(padded(est.predict(texts()).prediction), padded(before))


@pytest.mark.parametrize(
    ("padding", "options", "message"),
    [
        (lambda: {"features": 9}, {}, "must map column names to `orcalike.Padding`"),
        (lambda: {"features": Padding(0)}, {}, "`max_length`"),
        (lambda: {"features": Padding(keep="start")}, {}, '"first" or "last"'),
        (lambda: {"features": Padding(keep="last")}, {}, "needs a `max_length`"),
        (lambda: {"features": Padding(value=0.5)}, {}, "int32 cannot hold"),
        (lambda: {"features": Padding(value="")}, {}, "int32 cannot hold"),
        (lambda: {"feature": Padding(9)}, {}, "does not read. Did you mean 'features'"),
        (dict, {"bucket_by_length": True}, "ignores its padding. This one does not"),
        (dict, {"bucket_by_length": True, "shuffle": False}, "Pass `shuffle=True`"),
    ],
)
def test_mistakes(padding, options, message):
    with pytest.raises(orcalike.OrcalikeError, match=message):
        estimator(sequences.unmasked, padding=padding()).fit(texts(), **options)


def test_an_export_takes_a_group_or_a_window_as_an_array_for_each_column(tmp_path):
    rows = sequences.searches().query("query == 0")
    ranker = estimator(sequences.ranker())
    ranker.fit(sequences.searches(), feature_cols=["a", "b"], label_cols="grade", group_col="query")
    days = sequences.sales((9,)).sort_values("day")
    examples = orcalike.datasets.windows(days, 4, 2, time_col="day")
    forecaster = estimator(sequences.forecaster())
    forecaster.fit(examples, feature_cols=["sold", "price"], label_cols="sold")
    cases = (
        (ranker, rows, rows[["a", "b"]]),
        (forecaster, examples.last(), days[["sold", "price"]][-4:]),
    )
    for number, (est, data, sent) in enumerate(cases):
        est.export(tmp_path / str(number))
        served = tf.saved_model.load(tmp_path / str(number))
        answer = served.serve({name: tf.constant([sent[name].to_numpy()]) for name in sent})
        expected = np.hstack(list(est.predict(data).prediction))
        np.testing.assert_allclose(answer["prediction"][0], expected, atol=1e-6)


def test_a_row_that_pads_all_others_far_is_named():
    table = texts(200)
    table.at[3, "features"] = np.ones(500, int)
    with pytest.warns(orcalike.OrcalikeWarning, match="'features' has a row of length 500, far"):
        estimator(sequences.unmasked).fit(table, verbose=0)


def test_xla_predicts_in_few_lengths(monkeypatch):
    lengths = set()
    to_batch = batching.to_batch

    def noting(rows, binding):
        lengths.add(binding.mappings[0].shape[0])
        return to_batch(rows, binding)

    table = texts(40, 13)
    parts = embedding(mask_zero=True), MEAN, dense()
    expected = estimator(stack(*parts)).predict(table).prediction
    monkeypatch.setattr(batching, "to_batch", noting)
    scored = estimator(stack(*parts, jit_compile=True)).predict(table, 4)
    np.testing.assert_allclose(scored.prediction, expected, atol=1e-6)
    assert lengths <= {1, 2, 4, 8, 13}


def test_arrays_are_cut_like_the_columns_of_the_last_table():
    est = estimator(sequences.unmasked, padding={"words": Padding(2, keep="first")})
    est.fit(texts().rename(columns={"features": "words"}), feature_cols="words", verbose=0)
    x = np.arange(8).reshape(2, 4)
    est.fit((x, x[:, 0]), verbose=0)
    np.testing.assert_allclose(est.predict(x), est.get_model()(x[:, :2]), atol=1e-6)
