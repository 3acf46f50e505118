"""`evaluate(by=...)` gives each slice the scores that Keras gives its rows alone."""

import keras
import numpy as np
import pandas as pd
import pytest
import sequences
from sequences import dense, stack
from support import assert_same_logs, classified_rows, estimator, plain_twin

import orcalike
from orcalike.data.batches import runs
from orcalike.data.sources import in_memory
from threaded.faults import die, once

X, Y = classified_rows(90, classes=2)
COUNTRIES = np.random.default_rng(0).choice(np.array(["se", "de", "fr", None]), 90)
COUNTRIES[17] = "li"
ROWS = pd.DataFrame({"features": list(X), "label": Y, "country": COUNTRIES})

classifier = stack(
    dense(1, "sigmoid"),
    shape=(4,),
    dtype="float32",
    loss=lambda: "binary_crossentropy",
    metrics=lambda: [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")],
)


@pytest.mark.parametrize("workers", [1, 3])
def test_stateful_metrics_are_exact_for_each_slice(monkeypatch, workers):
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 500)
    est = estimator(classifier, workers)
    plain = plain_twin(est, classifier)
    scores = est.evaluate(ROWS, 8, by="country", verbose=0)
    assert scores.columns.tolist()[:2] == ["country", "rows"]
    assert scores.country.fillna("null").tolist() == ["de", "fr", "li", "se", "null"]
    for row in scores.to_dict("records"):
        name = row.pop("country")
        own = pd.isna(COUNTRIES) if pd.isna(name) else name == COUNTRIES
        assert row.pop("rows") == own.sum()
        assert_same_logs(row, plain.evaluate(X[own], Y[own], 8, verbose=0, return_dict=True))


def test_slices_of_groups_and_of_rows_longer_than_in_training():
    columns = {"feature_cols": ["a", "b"], "label_cols": "grade", "group_col": "query"}
    searches = sequences.searches(20).assign(part=lambda rows: rows["query"] % 3)
    texts = sequences.texts(40, 14).assign(part=np.arange(40) % 3 / 2)
    reader = estimator(sequences.unmasked)
    reader.fit(sequences.texts(), verbose=0)
    for est, table, options in (
        (estimator(sequences.ranker()), searches, columns),
        (reader, texts, {}),
    ):
        scores = est.evaluate(table, 4, by="part", verbose=0, **options)
        apart = [est.evaluate(x, 4, verbose=0, **options)["loss"] for _, x in table.groupby("part")]
        assert scores.loss.tolist() == pytest.approx(apart)


def test_a_failure_changes_no_slice(monkeypatch, tmp_path):
    from orcalike.worker.loops.step_loop import StepLoop

    est = estimator(classifier)
    expected = est.evaluate(ROWS, 8, by="country", verbose=0)
    reset = StepLoop.reset_metrics

    def dying(loop):
        if loop.step > 3:
            once(tmp_path / "mark", 1, die)
        reset(loop)

    monkeypatch.setattr(StepLoop, "reset_metrics", dying)
    pd.testing.assert_frame_equal(est.evaluate(ROWS, 8, by="country", verbose=0), expected)
    assert (tmp_path / "mark").exists()


def test_mistakes(monkeypatch):
    est = estimator(classifier)
    with pytest.raises(orcalike.DataError, match="'county' in `by` does not exist"):
        est.evaluate(ROWS, by="county")
    with pytest.raises(orcalike.ArgumentError, match="needs a table with named columns"):
        est.evaluate((X, Y), by="country")
    with pytest.raises(orcalike.ArgumentError, match="no `steps`"):
        est.evaluate(ROWS, by="country", steps=1)
    monkeypatch.setattr(runs, "MOST_SLICES", 4)
    with pytest.raises(orcalike.DataError, match="over 4 different values"):
        est.evaluate(ROWS, by="country")
