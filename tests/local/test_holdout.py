"""`validation_split`, `validation_col` and `class_weight="balanced"`."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.class_weight import compute_class_weight
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    plain_twin,
    regressor,
    smooth_classifier,
    table,
    visit_counter,
    visits,
)

from orcalike import ArgumentError, DataError, Estimator
from orcalike.data.batches import random_split, views
from orcalike.data.sources import in_memory
from orcalike.state.checkpoint import from_bytes

pytestmark = pytest.mark.low_priority

X, Y = classified_rows(60)
Y = np.where(np.arange(60) % 3 == 0, Y, 0)
IN_ORDER = {"shuffle": False, "verbose": 0}


def visits_after_split(ids, seed=1, **options):
    est = estimator(visit_counter, config={"ids": 100}, seed=seed, **options)
    est.fit(table(id=ids, label=np.zeros(len(ids))), 2, 64, validation_split=0.25, verbose=0)
    return visits(est)


@pytest.mark.parametrize("options", [{}, {"transform": lambda batch: {"id": batch["id"] + 0}}])
def test_a_split_depends_on_the_seed_and_not_on_order_or_blocks(options, monkeypatch):
    first = visits_after_split(np.arange(100), **options)
    assert sorted(first) == [0] * 25 + [2] * 75
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 50)
    assert visits_after_split(np.random.default_rng(0).permutation(100), **options) == first
    assert visits_after_split(np.arange(100), seed=2, **options) != first


def test_equal_rows_are_divided_too_and_a_large_table_in_buckets(monkeypatch):
    monkeypatch.setattr(random_split, "_BUCKET_ROWS", 700)
    ids = np.arange(2000) % 4
    seen = visits_after_split(ids)[:4]
    assert sum(seen) == 2 * 1500
    assert all(700 < count < 800 for count in seen)
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(views, "_SECTION_ROWS", 300)
    assert visits_after_split(np.sort(ids))[:4] == seen


@pytest.mark.parametrize(("bucket_rows", "expected"), [(2**24, 2459307230), (700, 2752187697)])
def test_a_split_is_as_in_earlier_releases(bucket_rows, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(random_split, "_BUCKET_ROWS", bucket_rows)
    monkeypatch.setattr(views, "_SECTION_ROWS", 900)
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 3000)
    rows = table(id=np.random.default_rng(0).integers(1500, size=3000), label=np.zeros(3000))
    est = estimator(visit_counter, config={"ids": 1500}, model_dir=tmp_path)
    est.fit(rows, 1, 3000, validation_split=0.3, verbose=0)
    newest = max(tmp_path.glob("checkpoint-*"))
    assert f"part {expected} of" in from_bytes(newest.read_bytes(), "").data


def test_a_loaded_model_keeps_its_split_and_scores_the_rest(tmp_path):
    def creator(config):
        ids = keras.Input((), dtype="int64", name="id")
        model = keras.Model(ids, keras.layers.Embedding(40, 1, embeddings_initializer="zeros")(ids))
        model.compile(keras.optimizers.SGD(1.0), "mse")
        return model

    rows, est = table(id=range(40), label=np.arange(1.0, 41)), estimator(creator, seed=None)
    history = est.fit(rows, validation_split=0.2, verbose=0)
    unseen = np.array(visits(est)) == 0
    assert history["val_loss"] == pytest.approx([np.mean(rows["label"][unseen] ** 2)])
    est.save(tmp_path / "model.keras")
    again = Estimator.load(tmp_path / "model.keras", num_workers=0).fit(
        rows, validation_split=0.2, verbose=0
    )
    assert again["val_loss"] == pytest.approx(history["val_loss"])


@pytest.mark.parametrize("made_by_transform", [False, True])
def test_a_column_and_balanced_weights_against_plain_keras(made_by_transform, monkeypatch):
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(views, "_SECTION_ROWS", 25)
    held = (np.arange(60) % 5 == 1) | (np.arange(60) > 50)  # so that whole blocks are on one side
    rows, options = table(features=X, label=Y, held=held), {}
    if made_by_transform:
        rows = rows.assign(held=~held, label=Y + 1)
        options = {"transform": lambda batch: {"held": ~batch["held"], "label": batch["label"] - 1}}
    readings, blocks = [], in_memory.InMemorySource.blocks
    monkeypatch.setattr(
        in_memory.InMemorySource, "blocks", lambda *given: readings.append(1) or blocks(*given)
    )
    est = estimator(smooth_classifier, **options)
    plain = plain_twin(est, smooth_classifier)
    history = est.fit(rows, 2, 8, validation_col="held", class_weight="balanced", **IN_ORDER)
    weights = dict(enumerate(compute_class_weight("balanced", classes=np.arange(3), y=Y[~held])))
    arguments = {"validation_data": (X[held], Y[held]), "class_weight": weights, **IN_ORDER}
    assert_same_logs(history, plain.fit(X[~held], Y[~held], 8, 2, **arguments).history)
    assert_same_weights(est, plain)
    assert len(readings) == 1


def test_balanced_weights_for_named_classes_with_one_hot_labels():
    def creator(config):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
        model.compile("sgd", "categorical_crossentropy")
        return model

    rows = table(features=X, label=np.where(Y == 0, "common", "rare"))
    est, twin = (estimator(creator, classes=["rare", "common"]) for _ in range(2))
    weights = (len(Y) / (2 * rows["label"].value_counts())).to_dict()
    history = est.fit(rows, class_weight="balanced", verbose=0)
    assert_same_logs(history, twin.fit(rows, class_weight=weights, verbose=0))


def test_empty_layers_adapt_to_the_training_rows_alone():
    def creator(config):
        layers = [keras.layers.Normalization(name="scale"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((1,)), *layers])
        model.compile("sgd", "mse")
        return model

    rows = table(features=[1.0, 3.0, 500.0], label=[0.0] * 3, held=[False, False, True])
    (est := estimator(creator)).fit(rows, validation_col="held", verbose=0)
    assert np.ravel(est.get_model().get_layer("scale").mean) == [2]


ROWS = table(features=X, label=X[:, 0], flag=Y > 0, number=Y, never=Y > 9)
ROWS["unknown"] = pd.array([None, *(Y[1:] > 0)], "boolean")


@pytest.mark.parametrize(
    ("data", "arguments", "error", "message"),
    [
        (ROWS, {"validation_split": 20}, ArgumentError, "between 0 and 1"),
        (ROWS, {"validation_split": 0.001}, DataError, "none of the 60 rows for validation"),
        (ROWS, {"validation_split": 0.1, "validation_data": ROWS}, ArgumentError, "only one of"),
        (ROWS, {"validation_col": "flags"}, DataError, "Did you mean 'flag'"),
        (ROWS, {"validation_col": "number"}, DataError, "must be boolean"),
        (ROWS, {"validation_col": "never"}, DataError, "for validation"),
        (ROWS, {"validation_col": "unknown"}, DataError, "'unknown' has a null"),
        ((X, Y), {"validation_col": "flag"}, ArgumentError, "needs a table\\."),
        (batches_of(X, Y), {"validation_split": 0.1}, ArgumentError, "table or arrays"),
        (batches_of(X, Y), {"class_weight": "balanced"}, ArgumentError, "can be counted"),
        (ROWS, {"class_weight": "balanced"}, DataError, "neither class numbers nor one-hot"),
        (ROWS, {"class_weight": "balance"}, ArgumentError, "or be 'balanced'"),
    ],
)
def test_mistakes(data, arguments, error, message):
    with pytest.raises(error, match=message):
        estimator(regressor).fit(data, verbose=0, **arguments)


@pytest.mark.parametrize("transform", [None, lambda batch: {"id": batch["id"]}])
def test_a_weight_column_moves_no_row(transform):
    def visited(rows, **options):
        est = estimator(visit_counter, config={"ids": 50}, transform=transform)
        est.fit(rows, validation_split=0.3, verbose=0, **options)
        return visits(est)

    rows = pd.DataFrame({"id": np.arange(100) % 50, "label": 0.0, "weight": 1.0})
    assert visited(rows, sample_weight_col="weight") == visited(rows)
    rows["weight"] = np.arange(100.0)  # which tells equal rows apart, in any order
    weighted = {"sample_weight_col": "weight"}
    assert visited(rows, **weighted) == visited(rows[::-1], **weighted)
