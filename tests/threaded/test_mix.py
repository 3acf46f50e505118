"""`datasets.mix` draws exactly its proportions, and the same rows on any number of workers."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sequences
from support import assert_same_logs, assert_same_weights, estimator, visit_counter, visits

import orcalike
from orcalike.datasets import mix
from threaded.faults import fault

MANY = pd.DataFrame({"id": np.arange(60), "label": 0.0, "note": "only here"})
FEW = pa.table({"id": pa.array(np.arange(60, 67), pa.int32()), "label": np.zeros(7)})


def counted(data, epochs=1, workers=2, **options):
    est = estimator(visit_counter, workers, config={"ids": 67})
    est.fit(data, epochs, 8, verbose=0, **options)
    return np.array(visits(est))


def test_by_default_an_epoch_has_every_row():
    seen = counted(mix([MANY, FEW], [0.8, 0.2]))
    assert set(seen[:60]) == {1}
    assert set(seen[60:]) == {2, 3}
    assert seen[60:].sum() == 15


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_short_epoch_takes_other_rows_each_time(shuffle):
    mixture = mix([MANY, FEW], [1, 1], rows=40)
    once = counted(mixture, shuffle=shuffle)
    assert [once[:60].sum(), once[60:].sum(), once[:60].max()] == [20, 20, 1]
    assert set(counted(mixture, 3, shuffle=shuffle)[:60]) == {1}


def test_no_repeated_row_is_on_both_sides_of_a_split():
    seen = counted(mix([MANY, FEW], [1, 1]), validation_split=0.3)
    assert [(seen[:60] == 0).sum(), (seen[60:] == 0).sum()] == [18, 2]
    assert seen[:60].sum() == seen[60:].sum()


@pytest.mark.parametrize("options", [{}, {"bucket_by_length": True}])
def test_workers_and_a_failure_change_nothing(tmp_path, options):
    mixture = mix([sequences.texts(90), sequences.texts(5, 20, seed=1)], [2, 1], rows=45)
    one, three = estimator(sequences.masked, 1), estimator(sequences.masked, 3)
    expected = one.fit(mixture, 3, 6, verbose=0, **options)
    strike = fault("on_train_batch_begin", 11, tmp_path / "mark")
    assert_same_logs(three.fit(mixture, 3, 6, callbacks=[strike], verbose=0, **options), expected)
    assert_same_weights(three, one)


def test_it_is_scored_in_its_proportions_through_a_transform():
    def tables(batch):
        return {"id": batch["id"] * 0, "label": batch["id"] // 60}

    def creator(config):
        return sequences.stack(sequences.dense(), shape=(1,), dtype="float32")(config)

    est = estimator(creator, transform=tables)
    mixture = mix([MANY, FEW], [0.75, 0.25])
    assert est.evaluate(mixture, feature_cols="id", verbose=0)["loss"] == pytest.approx(0.25)
    by_label = est.evaluate(mixture, feature_cols="id", by="label", verbose=0)
    assert by_label.values.tolist() == [[0, 60, 0], [1, 20, 1]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mix(MANY, [1]), "must be a list"),
        (lambda: mix([MANY, FEW], [1]), "for each of the 2 inputs"),
        (lambda: mix([MANY, FEW], [1, 0]), "a positive number"),
        (lambda: mix([MANY, lambda config, batch_size: None], [1, 1]), "must be a table"),
        (lambda: mix([MANY, (np.ones(3), np.ones(3))], [1, 1]), "arranged alike"),
        (lambda: mix([MANY, FEW], [1, 1e-3], rows=9), "nothing from input 1"),
        (lambda: mix([MANY, FEW], [1, 1e-12]), "the limit is 3,000,000,000"),
        (lambda: mix([MANY, MANY.astype({"id": str})], [1, 1]), "int64 or .*string, by input"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(orcalike.OrcalikeError, match=message):
        counted(make())
