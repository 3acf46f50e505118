"""`losses` and `summary`."""

import keras
import numpy as np
import pandas as pd
import pytest
from support import (
    batches_of,
    classified_rows,
    classifier,
    estimator,
    regressor,
    small_regressor,
    table,
)

import orcalike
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
