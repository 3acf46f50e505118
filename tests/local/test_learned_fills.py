"""The means and the medians that fill nulls."""

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import assert_same_weights, classified_rows, estimator, regressor

import orcalike
from orcalike.data.batches.column_statistics import of_blocks
from orcalike.data.blocks import Block
from orcalike.data.columns.conversion import Conversion
from orcalike.datasets import mix, windows

X, Y = classified_rows(11)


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
        return of_blocks(blocks, {"a": "mean", "b": "median"}, Conversion(), None, store)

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


ROWS = 20


@keras.saving.register_keras_serializable("tests")
class SumOfLabels(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true)


def counting(config):
    model = keras.Sequential([keras.Input(config["shape"]), keras.layers.Dense(1)])
    model.compile("sgd", "mae", metrics=[SumOfLabels(name="labels")])
    return model


def marked_rows():
    """Each label is one bit, so their sum tells which rows a fit has scored."""
    generator = np.random.default_rng(1)
    values = np.where(generator.random((2, ROWS)) < 0.3, np.nan, generator.normal(size=(2, ROWS)))
    rows = pd.DataFrame({"a": values[0], "b": values[1], "unread": values[0] + 1})
    return rows.assign(label=2.0**rows.index, query=rows.index // 2, weight=rows.index % 3 + 1.0)


def is_validated(history):
    return (int(history.history["val_labels"][-1]) >> np.arange(ROWS)) & 1 == 1


def replacing_a(batch):
    return {"a": batch["a"] * 2 + 9}


LEARNED = {"a": "mean", "b": "median", "unread": "mean"}
SPLIT = {"feature_cols": ["a", "b"], "validation_split": 0.3, "verbose": 0}


def statistics_in(rows):
    return {"a": pytest.approx(rows["a"].mean(), 1e-12), "b": rows["b"].median()}


def fills_of(est):
    return {name: est._store.rules.fills[name] for name in "ab"}


@pytest.mark.parametrize(
    ("make", "transform", "options"),
    [
        (pa.table, None, {"sample_weight_col": "weight"}),
        (pa.table, replacing_a, {}),
        (pa.table, None, {"group_col": "query"}),
        (pa.table, replacing_a, {"group_col": "query"}),
        (lambda rows: mix([rows[:10], rows[10:]], [0.5, 0.5]), None, {}),
    ],
    ids=["rows", "transform", "groups", "transformed groups", "mixture"],
)
def test_the_rows_of_a_validation_split_have_no_part_in_a_fill(make, transform, options):
    rows = marked_rows()
    config = {"shape": (None, 2) if "group_col" in options else (2,)}
    est = estimator(counting, config=config, fill_nulls=LEARNED, transform=transform)
    is_held = is_validated(est.fit(make(rows), **SPLIT, **options))
    assert is_held.sum() == 6
    assert fills_of(est) == statistics_in(rows[~is_held]) != statistics_in(rows)


def test_a_learned_fill_moves_no_row_into_validation_also_in_a_loaded_model(tmp_path):
    rows = marked_rows()
    options = {"config": {"shape": (2,)}, "seed": 3}
    with_zeros = estimator(counting, fill_nulls=dict.fromkeys(LEARNED, 0), **options)
    expected = is_validated(with_zeros.fit(rows, **SPLIT))
    est = estimator(counting, fill_nulls=LEARNED, **options)
    np.testing.assert_array_equal(is_validated(est.fit(rows[::-1], **SPLIT)), expected)
    est.save(tmp_path / "m.keras")
    loaded = orcalike.Estimator.load(tmp_path / "m.keras", num_workers=0)
    np.testing.assert_array_equal(is_validated(loaded.fit(rows, **SPLIT)), expected)
    assert fills_of(loaded) == fills_of(est)


def test_a_fill_of_windows_knows_nothing_of_the_time_that_validates():
    def creator(config):
        model = keras.Sequential([keras.Input((3, 2)), keras.layers.Flatten()])
        model.add(keras.layers.Dense(1))
        model.compile("sgd", "mae", metrics=[SumOfLabels(name="labels")])
        return model

    rows = marked_rows().assign(series=np.arange(ROWS) % 2, time=np.arange(ROWS) // 2)
    est = estimator(creator, fill_nulls=LEARNED)
    is_held = is_validated(est.fit(windows(rows, 3, time_col="time", series_col="series"), **SPLIT))
    assert set(rows["time"][is_held]) == {8, 9}
    assert fills_of(est) == statistics_in(rows[~is_held]) != statistics_in(rows)


def test_a_skipped_row_has_no_part_in_a_fill():
    rows = marked_rows()
    rows.loc[0, ["a", "b"]] = 1e300, 50  # of which the first is too large for the model
    est = estimator(counting, config={"shape": (2,)}, fill_nulls=LEARNED)
    history = est.fit(rows, feature_cols=["a", "b"], on_invalid="skip", verbose=0)
    assert history.skipped_rows == 1
    assert fills_of(est) == statistics_in(rows[1:])


def test_a_bad_row_is_named_while_a_fill_is_learned():
    rows = marked_rows()
    rows.loc[7, "label"] = None
    est = estimator(counting, config={"shape": (2,)}, fill_nulls=LEARNED)
    with pytest.raises(orcalike.DataError, match="row 7 of `data`"):
        est.fit(rows, **SPLIT)
    assert est._store.rules.fills == LEARNED
