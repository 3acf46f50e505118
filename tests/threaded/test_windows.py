"""`datasets.windows` gives the examples that a loop over each series would."""

import functools
import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from sequences import dense, forecaster, sales, stack, windows_of
from support import assert_same_logs, assert_same_weights, estimator, plain_twin

import orcalike
from orcalike.data.batches import materialize
from orcalike.datasets import windows
from threaded.faults import fault

pytestmark = pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning")

SALES = sales()
KEYS = {"time_col": "day", "series_col": "shop"}
COLUMNS = {"feature_cols": ["sold", "price"], "label_cols": "sold", "verbose": 0}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(materialize, "_PACKED_BYTES", 200)


def joined(pairs):
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


@pytest.mark.parametrize(("workers", "stride"), [(1, 1), (3, 1), (2, 3)])
def test_they_train_as_the_same_arrays_do_in_keras(workers, stride):
    est = estimator(forecaster(), workers)
    plain = plain_twin(est, forecaster())
    x, y = joined(windows_of(SALES, 4, 2, stride))
    history = est.fit(windows(SALES, 4, 2, stride=stride, **KEYS), 2, 5, shuffle=False, **COLUMNS)
    assert_same_logs(history, plain.fit(x, y, 5, 2, shuffle=False, verbose=0).history)
    assert_same_weights(est, plain)


def test_shuffled_they_train_as_stored_ones_also_after_a_failure(tmp_path):
    table = sales((150, 9, 80))
    stored, cut = estimator(forecaster(), 1), estimator(forecaster(), 3)
    expected = stored.fit(joined(windows_of(table, 4, 2)), 2, 40, verbose=0)
    strike = fault("on_train_batch_begin", 8, tmp_path / "mark")
    history = cut.fit(windows(table, 4, 2, **KEYS), 2, 40, callbacks=[strike], **COLUMNS)
    assert_same_logs(history, expected)
    assert_same_weights(cut, stored)


def test_lost_rows_are_read_and_sorted_again(monkeypatch, tmp_path, capsys):
    def fetch(reference, what):
        digest, block = reference.get()
        return digest + ((tmp_path / "mark").exists() and next(readings_since_loss) < 1), block

    examples = windows(SALES, 4, 2, **KEYS)
    expected = estimator(forecaster()).fit(examples, 3, 5, **COLUMNS)
    readings_since_loss = itertools.count()
    monkeypatch.setattr(materialize, "fetch", fetch)
    strike = fault("on_train_batch_begin", 6, tmp_path / "mark")
    history = estimator(forecaster()).fit(examples, 3, 5, callbacks=[strike], **COLUMNS)
    assert_same_logs(history, expected)
    assert "their source now gives others; resuming" in capsys.readouterr().out


def test_validation_takes_the_end_of_each_series_and_shares_no_label_with_training():
    series = list(windows_of(sales((25, 15)), 4, 2))
    early = joined((x[:-n], y[:-n]) for (x, y), n in zip(series, (5, 3), strict=True))
    late = joined((x[-n:], y[-n:]) for (x, y), n in zip(series, (4, 2), strict=True))
    assert not set(early[1].ravel()) & set(late[1].ravel())
    expected = estimator(forecaster()).fit(early, validation_data=late, verbose=0)
    examples = windows(sales((25, 15)), 4, 2, **KEYS)
    history = estimator(forecaster()).fit(examples, validation_split=0.2, **COLUMNS)
    assert_same_logs(history, expected)


def test_a_forecast_stands_beside_the_row_that_its_window_ends_with():
    est = estimator(forecaster())
    est.fit(windows(SALES, 4, 2, **KEYS), **COLUMNS)
    table = sales((8, 2, 4))
    model = est.get_model()

    def forecast(row):
        past = table[(table.shop == row.shop) & (table.day <= row.day)].sort_values("day")[-4:]
        return model(past[["sold", "price"]].to_numpy()[None])[0] if len(past) == 4 else None

    examples = windows(table, 4, 2, stride=3, **KEYS)
    for data, days in ((examples, [4, 7, 8, 2, 4]), (examples.last(), [8, 2, 4])):
        scored = est.predict(data).sort_values(["shop", "day"])
        assert scored.day.dt.day.tolist() == days
        for row in scored.itertuples():
            assert row.prediction == pytest.approx(forecast(row), abs=1e-6)
    with pytest.raises(orcalike.ArgumentError, match="have no labels"):
        est.evaluate(examples.last())


def test_one_step_ahead_with_a_static_input_weights_and_adapting():
    def creator(config):
        past, shop = keras.Input((None, 1)), keras.Input((1,), dtype="string")
        number = layers.StringLookup(output_mode="one_hot", max_tokens=4, pad_to_max_tokens=True)(
            shop
        )
        level = layers.GlobalAveragePooling1D()(layers.Normalization()(past))
        model = keras.Model([past, shop], layers.Dense(1)(layers.concatenate([level, number])))
        model.compile("sgd", "mse")
        return model

    table = SALES.assign(weight=SALES.price.abs())
    series = list(windows_of(table, 3, 1))
    x, y = joined(series)
    shops = np.repeat(["s0", "s1", "s2"], [len(x) for x, _ in series])
    weights = joined(windows_of(table.assign(sold=table.weight), 3, 1))[1][:, 0]
    expected = estimator(creator).fit(([x[..., :1], shops], y, weights), 2, 6, verbose=0)
    est = estimator(creator)
    columns = COLUMNS | {"feature_cols": ["sold", "shop"], "sample_weight_col": "weight"}
    assert_same_logs(est.fit(windows(table, 3, **KEYS), 2, 6, **columns), expected)
    validating = functools.partial(estimator(creator).fit, windows(table, 3, **KEYS), **columns)
    for call in (est.predict, est.fit, lambda rows: validating(validation_data=rows)):
        with pytest.raises(orcalike.ArgumentError, match="takes windows of 3 rows"):
            call(table)


def test_each_series_is_scored_by_itself():
    est = estimator(forecaster(), 3)
    table = SALES.assign(region=SALES.shop.map({"s0": "west", "s1": "east", "s2": "west"}))
    scores = est.evaluate(windows(table, 4, 2, **KEYS), by="region", **COLUMNS)
    first, second, third = windows_of(table, 4, 2)
    plain = plain_twin(est, forecaster())
    expected = [plain.evaluate(*joined(part), verbose=0) for part in ([second], [first, third])]
    assert scores[["region", "rows"]].values.tolist() == [["east", 4], ["west", 15]]
    assert scores.loss.tolist() == pytest.approx(expected)
    with pytest.raises(orcalike.DataError, match="'day' has different values within the series"):
        est.evaluate(windows(table, 4, 2, **KEYS), by="day", **COLUMNS)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2026-01-01", periods=9, freq="MS").date,
        pd.date_range("2026-03-25", periods=9, freq="D", tz="Europe/Berlin"),
        np.arange(9) * 0.1,
        2**60 + np.arange(9),
    ],
)
def test_months_changes_of_the_clock_and_numbers_are_evenly_spaced(times):
    est = estimator(stack(dense(), shape=(3,), dtype="float32"))
    table = pd.DataFrame({"time": times, "features": np.arange(9.0)})
    assert len(est.predict(windows(table, 3, time_col="time"))) == 7
    with pytest.raises(orcalike.DataError, match="lacks the times between"):
        est.predict(windows(table.drop(4), 3, time_col="time"))


MARCH_5 = (SALES.shop == "s1") & (SALES.day == "2026-03-05")


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (SALES[~MARCH_5], KEYS, "between 2026-03-04 .* and 2026-03-06 .* in the series 's1'"),
        (
            pd.concat([SALES, SALES[MARCH_5]]),
            KEYS,
            "2026-03-05 .* more than once in the series 's1'",
        ),
        (SALES, {"time_col": "day"}, "more than once.*`series_col`"),
        (SALES.assign(day=SALES.day.mask(MARCH_5)), KEYS, "'day' has a null"),
        (SALES.astype({"day": str}), KEYS, "Cast it to a date"),
        (SALES, KEYS | {"series_col": "shops"}, "'shops' in `series_col` does not exist"),
        (sales((5, 3)), KEYS, "needs 6 rows .* has 5"),
    ],
)
def test_mistakes(table, keys, message):
    with pytest.raises(orcalike.DataError, match=message):
        estimator(forecaster()).fit(windows(table, 4, 2, **keys), **COLUMNS)


def test_series_that_are_too_short_are_counted():
    with pytest.warns(orcalike.OrcalikeWarning, match="1 of the 2 series in `data` give no window"):
        estimator(forecaster()).fit(windows(sales((9, 3)), 4, 2, **KEYS), **COLUMNS)
