"""A threshold is scikit-learn's on any number of workers, and decides alike by every route."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from decisions import FLAGS, ROWS, TAGGED, TAGS, VERDICTS, X, best_threshold, classifier
from support import assert_same_logs, assert_same_weights, batches_of, estimator, plain_twin

import orcalike

pytestmark = pytest.mark.low_priority

PLAIN = {"batch_size": 12, "epochs": 2, "shuffle": False, "verbose": 0}


def trained(workers, rows=ROWS, classes=VERDICTS, **config):
    est = estimator(classifier, workers, config=config, classes=classes)
    est.fit(rows, **PLAIN)
    return est


def served(est, folder, rows=X):
    est.export(folder)
    loaded = tf.saved_model.load(folder)
    return loaded.serve({"features": rows})["predicted_label"].numpy()


@pytest.mark.parametrize(
    ("workers", "units", "activation"),
    [(1, 1, "sigmoid"), (2, 1, None), (3, 2, "softmax"), (0, 2, None)],
)
def test_it_is_scikit_learns_and_holds_after_saving_and_in_an_export(
    tmp_path, workers, units, activation
):
    est = trained(workers, units=units, activation=activation)
    outputs = est.predict(X).astype("f8")
    if activation is None:
        outputs = 1 / (1 + np.exp(outputs[:, :1] * (units - 1) - outputs[:, -1:]))
    probabilities = outputs[:, -1]
    assert est.threshold == 0.5

    assert est.tune_threshold(ROWS) == pytest.approx(best_threshold(FLAGS[:, 0], probabilities))
    expected = best_threshold(FLAGS[:, 0], probabilities, 0.85)
    assert est.tune_threshold(ROWS, min_precision=0.85) == est.threshold == pytest.approx(expected)

    est.threshold = (expected + probabilities[probabilities < expected].max()) / 2
    verdicts = np.where(probabilities >= expected, "fraud", "fine").tolist()
    assert verdicts != np.where(probabilities > 0.5, "fraud", "fine").tolist()
    est.save(tmp_path / "m.keras")
    for one in (est, orcalike.Estimator.load(tmp_path / "m.keras")):
        assert one.predict(ROWS)["predicted_label"].tolist() == verdicts
    assert served(est, tmp_path / "served").astype(str).tolist() == verdicts
    est.threshold = None
    assert est.threshold == 0.5


def test_weights_count_only_if_named_and_any_input_will_do():
    weights = np.where(FLAGS[:, 0], 1.0, 9.0)
    rows = ROWS.assign(label=FLAGS[:, 0], weight=weights)
    est = estimator(classifier)
    est.fit(rows, sample_weight_col="weight", **PLAIN)
    probabilities = est.predict(X)[:, 0]
    plain, weighted = (best_threshold(FLAGS[:, 0], probabilities, None, w) for w in (None, weights))
    assert plain != weighted
    assert "predicted_label" not in est.predict(rows)

    for data in (rows, (X, FLAGS[:, 0]), batches_of(X, FLAGS[:, 0].astype("f4"))):
        assert est.tune_threshold(data) == pytest.approx(plain)
    assert est.tune_threshold(rows, sample_weight_col="weight") == pytest.approx(weighted)
    assert set(est.predict(rows)["predicted_label"]) == {0, 1}


def test_padding_and_missing_labels_do_not_count():
    def tagger(config):
        layers = [keras.layers.Embedding(9, 2, mask_zero=True), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((None,), dtype="int64"), *layers])
        model.compile("sgd", "binary_crossentropy")
        return model

    generator = np.random.default_rng(1)
    tokens = [generator.integers(1, 9, 1 + n % 5) for n in range(40)]
    tags = [None if n % 4 == 0 else generator.random(len(x)) < x / 9 for n, x in enumerate(tokens)]
    rows = pd.DataFrame({"features": tokens, "label": tags})
    est = estimator(tagger, 3, missing_labels="ignore")
    scored = est.predict(rows.dropna())
    expected = best_threshold(*(np.concatenate(list(scored[x])) for x in ("label", "prediction")))
    assert est.tune_threshold(rows) == pytest.approx(expected)


def test_what_cannot_be_had_is_said_and_changes_nothing():
    est = trained(0)
    flipped = ROWS.assign(label=np.where(FLAGS[:, 0], "fine", "fraud"))
    with pytest.raises(orcalike.DataError, match=r"No threshold gives 'fraud'.*The most is 0\.\d"):
        est.tune_threshold(flipped, min_precision=0.99)
    with pytest.raises(orcalike.DataError, match="does not have both"):
        est.tune_threshold(ROWS.assign(label="fine"))
    for value in (1.5, "0.5", np.nan, {"fine": 0.1}):
        with pytest.raises(
            orcalike.ArgumentError, match="`threshold` must be a number from 0 to 1"
        ):
            est.threshold = value
    assert est.threshold == 0.5
    with pytest.raises(orcalike.ModelError, match="the likeliest is chosen"):
        estimator(classifier, 0, config={"units": 3}, classes=TAGS).threshold = 0.2


@pytest.mark.parametrize(("workers", "activation"), [(2, "sigmoid"), (3, None)])
def test_lists_of_labels_train_as_flags_and_come_back_as_lists(tmp_path, workers, activation):
    config = {"units": 3, "activation": activation}
    est = estimator(classifier, workers, config=config, classes=TAGS)
    plain = plain_twin(est, classifier, config)
    assert_same_logs(est.fit(TAGGED, **PLAIN), plain.fit(X, FLAGS.astype("f4"), **PLAIN).history)
    assert_same_weights(est, plain)

    probabilities = np.array(plain(X) if activation else tf.sigmoid(plain(X)))
    tuned = est.tune_threshold(TAGGED, min_precision={"ripe": 0.8})
    for number, tag in enumerate(TAGS):
        bound = 0.8 if tag == "ripe" else None
        expected = best_threshold(FLAGS[:, number], probabilities[:, number], bound)
        assert tuned[tag] == pytest.approx(expected, abs=1e-5)

    est.threshold = 0.4
    est.threshold = {"round": 0.3}
    assert est.threshold == {"red": 0.4, "round": 0.3, "ripe": 0.4}
    lists = [np.array(TAGS)[row >= [0.4, 0.3, 0.4]].tolist() for row in probabilities]
    assert {0, 1, 2} <= set(map(len, lists))
    est.save(tmp_path / "m.keras")
    for one in (est, orcalike.Estimator.load(tmp_path / "m.keras")):
        assert list(map(list, one.predict(ROWS)["predicted_label"])) == lists
    padded = served(est, tmp_path / "served").astype(str)
    assert [list(filter(None, row)) for row in padded] == lists


def test_each_output_has_its_own_thresholds():
    def creator(config):
        x = keras.Input((3,), name="features")
        sizes = {"unscored": 2, "verdict": 1, "tags": 3}
        model = keras.Model(
            x, [keras.layers.Dense(n, "sigmoid", name=k)(x) for k, n in sizes.items()]
        )
        model.compile("sgd", [None, "binary_crossentropy", "binary_crossentropy"])
        return model

    rows = ROWS[["features"]].assign(verdict=ROWS["label"], tags=TAGGED["label"])
    est = estimator(creator, classes={"verdict": VERDICTS, "tags": TAGS})
    tuned = est.tune_threshold(rows)
    _, verdicts, tags = est.predict(X)
    assert tuned["verdict"] == pytest.approx(best_threshold(FLAGS[:, 0], verdicts[:, 0]))
    assert tuned["tags"]["ripe"] == pytest.approx(best_threshold(FLAGS[:, 2], tags[:, 2]))
    est.threshold = {"tags": {"red": 0.1}}
    assert est.threshold == tuned | {"tags": tuned["tags"] | {"red": 0.1}}


def test_lists_of_labels_in_arrays_are_remembered_too():
    est = trained(0, (X, TAGGED["label"].tolist()), TAGS, units=3)
    assert est.threshold == dict.fromkeys(TAGS, 0.5)


@pytest.mark.parametrize(
    ("options", "rows", "arguments", "message"),
    [
        ({"config": {"units": 3, "activation": "softmax"}}, TAGGED, {}, "chooses one class"),
        ({"classes": [0, 1, 2]}, ROWS.assign(label=list(FLAGS * 1)), {}, "as flags of 0 and 1"),
        ({"classes": ["red", "round", "raw"]}, TAGGED, {}, "has the value 'ripe'"),
        ({}, TAGGED, {"class_weight": "balanced"}, "has lists of them"),
    ],
)
def test_lists_that_would_be_misread(options, rows, arguments, message):
    est = estimator(classifier, 0, **{"config": {"units": 3}, "classes": TAGS} | options)
    with pytest.raises(orcalike.OrcalikeError, match=message):
        est.fit(rows, verbose=0, **arguments)
