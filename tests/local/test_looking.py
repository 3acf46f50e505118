"""`losses` and `summary`, and the means and medians that fill nulls."""

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import (
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    regressor,
    small_regressor,
    table,
)

import orcalike
from orcalike.data.batches.column_statistics import statistics_of
from orcalike.data.blocks import Block
from orcalike.data.columns.conversion import Conversion
from orcalike.datasets import windows

X, Y = classified_rows(11)
layers = keras.layers


def each_alone(model, *arrays):
    rows = ([np.asarray(values[n])[None] for values in arrays] for n in range(len(arrays[0])))
    return [np.ravel(model.evaluate(*row[:2], None, 0, *row[2:]))[0] for row in rows]


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean(keras.ops.abs(y_pred - x[:, :1]) * sample_weight[:, None])


def own_loss(config):
    model = OwnLoss([keras.Input((4,)), layers.Dense(1)])
    model.compile("sgd")
    return model


def in_keras_2(config):
    import tf_keras

    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize(
    "creator",
    [
        classifier,
        lambda config: small_regressor(loss=lambda y, p: keras.ops.mean((y - p) ** 4) ** 0.5),
        lambda config: small_regressor(layers.Dense(2, activity_regularizer="l1")),
        own_loss,
        pytest.param(in_keras_2, marks=pytest.mark.slow),
    ],
    ids=["penalties", "a loss of one number", "a layer's own loss", "compute_loss", "Keras 2"],
)
def test_a_rows_loss_is_what_keras_gives_for_it_alone(creator):
    est, weights = estimator(creator), np.linspace(0.5, 2, len(X), dtype="f4")
    rows = table(id=range(len(X)), features=X, label=Y, weight=weights)
    found = est.losses(rows, 4, sample_weight_col="weight")
    expected = each_alone(est.get_model(), X, Y.astype("f4"), weights)
    np.testing.assert_allclose(found["loss"], expected, rtol=1e-5, atol=1e-6)
    pd.testing.assert_frame_equal(found.drop(columns="loss"), est.predict(rows, 4))


def test_a_test_step_of_ones_own_gives_the_loss_that_it_returns():
    class Scoring(keras.Sequential):
        def test_step(self, data):
            return {"loss": keras.ops.mean(keras.ops.abs(self(data[0]) - data[1]))}

    def creator(config):
        model = Scoring([keras.Input((4,)), layers.Dense(1)])
        model.compile("sgd")
        return model

    est = estimator(creator)
    np.testing.assert_allclose(est.losses((X, X[:, :1])), abs(est.predict(X)[:, 0] - X[:, 0]), 1e-5)


def test_the_mislabelled_row_comes_first_and_arrays_give_an_array():
    x, _ = classified_rows(200)
    y = x[:, 0] - x[:, 1]
    y[77] += 3
    est = estimator(regressor)
    est.fit((x, y), 10, verbose=0)
    assert est.losses((x, y)).argmax() == 77
    with pytest.raises(orcalike.ArgumentError, match="already has a column 'loss'"):
        est.losses(table(features=x, label=y, loss=y))
    with pytest.raises(orcalike.ArgumentError, match="is a data creator"):
        est.losses(batches_of(x, y))
    rows = table(features=x[:3], label=[y[0], None, y[2]])
    assert est.losses(rows, on_invalid="null")["loss"].isna().tolist() == [False, True, False]


def test_the_losses_of_sequences_groups_and_windows():
    def creator(config):
        model = keras.Sequential([keras.Input((config["length"], 4)), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    est, groups = estimator(creator, config={"length": None}), np.array([0, 1, 2] * 3 + [1, 1])
    parts = [(X[groups == n], Y[groups == n, None].astype("f4")) for n in range(3)]
    expected = np.array(each_alone(est.get_model(), *zip(*parts, strict=True)))
    sequences = table(features=[x for x, _ in parts], label=[y for _, y in parts])
    np.testing.assert_allclose(est.losses(sequences)["loss"], expected, rtol=1e-5)
    rows = table(features=X, label=Y, group=groups, time=range(len(X)))
    np.testing.assert_allclose(est.losses(rows, group_col="group")["loss"], expected[groups], 1e-5)

    est = estimator(creator, config={"length": 2})
    found = est.losses(windows(rows, 2, 2, time_col="time", stride=3))
    examples = [(X[n : n + 2], Y[n + 2 : n + 4, None].astype("f4")) for n in (0, 3, 6)]
    assert found["time"].tolist() == [1, 4, 7]
    expected = each_alone(est.get_model(), *zip(*examples, strict=True))
    np.testing.assert_allclose(found["loss"], expected, rtol=1e-5)


def test_the_summary_is_that_of_keras_with_the_columns(capsys):
    est = estimator(classifier, classes=["low", "mid", "high"], fill_nulls={"b": 2})
    est.summary()
    assert "Input 'features', float32 of shape (4,): no column yet" in capsys.readouterr().out
    rows = pd.DataFrame(X, columns=list("abcd")).assign(level="mid")
    est.fit(rows, feature_cols=list("abcd"), label_cols="level", verbose=0)
    est.summary()
    printed = capsys.readouterr().out
    assert "Trainable params: 67" in printed
    assert "the columns 'a', 'b', 'c', 'd'" in printed
    assert (
        "the column 'level'\n  One of the classes 'low', 'mid', 'high'\nFills: {'b': 2}" in printed
    )


@pytest.mark.parametrize("seed", range(12))
def test_means_and_medians_are_exact_in_any_blocks(store, seed):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=generator.integers(2, 300)) * 10.0 ** generator.integers(-9, 15)
    values = values.round() if seed % 3 == 0 else values
    column = pa.array(np.append(values, [np.nan, 5]), mask=np.arange(len(values) + 2) > len(values))
    rows = pa.table({"a": column, "b": column})

    def in_blocks(size):
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        blocks = (Block(store.put(part), len(part), part.nbytes) for part in parts)
        return statistics_of(blocks, {"a": "mean", "b": "median"}, Conversion(), None, store)

    assert in_blocks(7) == in_blocks(1000)
    assert in_blocks(7) == {"a": pytest.approx(values.mean(), 1e-9), "b": np.median(values)}


def with_holes(shift=0.0):
    rows = pd.DataFrame(X.astype(float) + shift, columns=list("abcd")).assign(label=Y)
    rows.loc[[1, 4], ["a", "b"]] = None
    return rows.assign(is_held=rows.index > 7, word=None).astype({"word": "string"})


FILLS = {"a": "mean", "b": "median", "word": "mean"}
ARGUMENTS = {"feature_cols": list("abcd"), "verbose": 0}


def test_a_fill_comes_from_the_training_rows_and_stays_with_the_weights(tmp_path):
    rows = with_holes()
    numbers = {"a": rows["a"][:8].mean(), "b": rows["b"][:8].median()}
    est, by_hand = estimator(regressor, fill_nulls=FILLS), estimator(regressor, fill_nulls=numbers)
    with pytest.raises(orcalike.ModelError, match="mean that fills column 'a' is not known yet"):
        est.predict(rows, **ARGUMENTS)
    est.fit(with_holes(9), 0, **ARGUMENTS)  # which trains nothing, and so settles nothing
    for one in (est, by_hand):
        one.fit(rows, validation_col="is_held", **ARGUMENTS)
        one.fit(with_holes(0.5), **ARGUMENTS)
    assert_same_weights(est, by_hand, 1e-7)

    est.save(tmp_path / "m.keras")
    found = orcalike.Estimator.load(tmp_path / "m.keras").predict(rows)["prediction"]
    np.testing.assert_allclose(found, by_hand.predict(rows)["prediction"], atol=1e-6)
    with pytest.raises(orcalike.DataError, match="no value in the training rows"):
        estimator(regressor, fill_nulls=FILLS).fit(rows.assign(a=np.nan), **ARGUMENTS)


def test_a_resumed_run_keeps_the_fills_of_its_weights(tmp_path):
    first, later = (estimator(regressor, fill_nulls=FILLS, model_dir=tmp_path) for _ in range(2))
    first.fit(with_holes(), resume=True, **ARGUMENTS)
    with pytest.warns(orcalike.OrcalikeWarning, match="is finished"):
        later.fit(with_holes(0.5), resume=True, **ARGUMENTS)
    assert later._store.rules.fills == first._store.rules.fills
