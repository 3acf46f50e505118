"""Labels that only some rows have, against plain Keras with a sample weight for each output."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.utils.class_weight import compute_sample_weight
from support import assert_same_logs, assert_same_weights, estimator, plain_twin

import orcalike
from orcalike.datasets import windows

pytestmark = pytest.mark.low_priority

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(40, 3)).astype("f4")
TOPICS = ["art", "law", "sport"]
TOPIC = GENERATOR.choice(3, len(X), p=[0.6, 0.2, 0.2])
PRICE = X.sum(axis=1, keepdims=True)
HAS = GENERATOR.random((2, len(X))) < 0.6
HAS[0, 8:16] = False  # a whole batch
WEIGHT = GENERATOR.uniform(0, 2, len(X)).astype("f4") * (np.arange(len(X)) % 7 > 0)
ROWS = pd.DataFrame(
    {
        "features": list(X),
        "topic": np.where(HAS[0], np.array(TOPICS)[TOPIC], None),
        "price": np.where(HAS[1], PRICE[:, 0], np.nan),
        "weight": WEIGHT,
    }
)
PLAIN = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
IGNORING = {"missing_labels": "ignore"}


def two_tasks(config, keras=keras):
    x = keras.Input((3,), name="features")
    hidden = keras.layers.Dense(5, "tanh")(x)
    topic = keras.layers.Dense(3, "softmax", name="topic")(hidden)
    model = keras.Model(x, [topic, keras.layers.Dense(1, name="price")(hidden)])
    metrics = {config.get("metrics", "metrics"): {"topic": ["accuracy"], "price": ["mae"]}}
    model.compile(keras.optimizers.SGD(0.1), ["sparse_categorical_crossentropy", "mse"], **metrics)
    return model


def keras_2_tasks(config):
    import tf_keras

    return two_tasks(config, tf_keras)


def ignoring(creator, workers, **options):
    return estimator(creator, workers, classes={"topic": TOPICS}, **IGNORING, **options)


@pytest.mark.parametrize(
    ("workers", "creator"),
    [
        (1, two_tasks),
        (2, two_tasks),
        (3, two_tasks),
        pytest.param(2, keras_2_tasks, marks=pytest.mark.slow),
    ],
)
def test_a_row_is_left_out_of_the_loss_and_of_all_metrics_of_an_output(workers, creator):
    est = ignoring(creator, workers)
    plain = plain_twin(est, creator, {"metrics": "weighted_metrics"})
    data = {"x": X, "y": [TOPIC, PRICE], "sample_weight": list(HAS.astype("f4"))}
    assert_same_logs(est.fit(ROWS, **PLAIN), plain.fit(**data, **PLAIN).history)
    assert_same_weights(est, plain)

    scores = est.evaluate(ROWS, verbose=0)
    assert_same_logs(scores, plain.evaluate(**data, batch_size=8, verbose=0, return_dict=True))
    topics, prices = map(np.array, plain(X))
    assert scores["topic_accuracy"] == pytest.approx((topics.argmax(1) == TOPIC)[HAS[0]].mean())

    surprise = -np.log(topics[np.arange(len(X)), TOPIC])
    expected = HAS[0] * surprise + HAS[1] * (prices - PRICE)[:, 0] ** 2
    np.testing.assert_allclose(est.losses(ROWS)["loss"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("workers", "class_weight"),
    [(3, "balanced"), (0, {"topic": "balanced"}), (2, {"topic": {"law": 3.0, 2: 0.5}})],
)
def test_class_weights_and_sample_weights_go_by_output(workers, class_weight):
    est = ignoring(two_tasks, workers)
    plain = plain_twin(est, two_tasks)
    by_class = np.array([1, 3, 0.5])[TOPIC]
    if "balanced" in str(class_weight):
        by_class[HAS[0]] = compute_sample_weight("balanced", TOPIC[HAS[0]])
    weights = [(HAS[0] * by_class * WEIGHT).astype("f4"), HAS[1].astype("f4")]
    rows = ROWS.assign(weight=np.where(HAS[0], WEIGHT, np.nan))
    est.fit(rows, class_weight=class_weight, sample_weight_col={"topic": "weight"}, **PLAIN)
    plain.fit(X, [TOPIC, PRICE], sample_weight=weights, **PLAIN)
    assert_same_weights(est, plain)

    # As in Keras, a plain metric also counts the rows whose own weight is 0.
    is_right = np.argmax(plain(X)[0], axis=1) == TOPIC
    assert est.evaluate(rows, verbose=0)["topic_accuracy"] == pytest.approx(is_right[HAS[0]].mean())


def test_class_weights_by_output_need_no_missing_labels_and_no_table():
    est = estimator(two_tasks, 2)
    plain = plain_twin(est, two_tasks)

    def creator(config, batch_size):
        return tf.data.Dataset.from_tensor_slices((X, (TOPIC, PRICE))).batch(batch_size)

    est.fit(creator, class_weight={"topic": {1: 3.0}}, **PLAIN)
    weights = [np.where(TOPIC == 1, 3.0, 1.0), np.ones(len(X))]
    plain.fit(X, [TOPIC, PRICE], sample_weight=weights, **PLAIN)
    assert_same_weights(est, plain)
    for wrong, message in [({1: 3.0}, "which output"), ({"tone": {1: 3.0}}, "the key 'tone'")]:
        with pytest.raises(orcalike.ArgumentError, match=message):
            est.fit((X, [TOPIC, PRICE]), class_weight=wrong, verbose=0)


def one_output(loss, units=3, activation="sigmoid", metrics=list, shape=(3,), kind=keras.Model):
    def creator(config):
        x = keras.Input(shape, name="features")
        model = kind(x, keras.layers.Dense(units, activation)(x))
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=metrics())
        return model

    return creator


def test_the_columns_of_one_output_may_lack_their_labels_one_by_one():
    flags = (X > 0).astype("f4")
    has = np.random.default_rng(1).random(X.shape) < 0.7
    rows = pd.DataFrame(np.where(has, flags, np.nan), columns=TOPICS).assign(features=list(X))

    def metrics():
        scores = keras.metrics
        return ["binary_accuracy", scores.Recall(name="recall"), scores.F1Score("micro", 0.5)]

    est = estimator(one_output("binary_crossentropy", metrics=metrics), 2, **IGNORING)

    def masked(y, p):
        each = keras.losses.binary_crossentropy(y[:, :3, None], p[..., None])
        return keras.ops.mean(each * y[:, 3:], axis=1)

    plain = plain_twin(est, one_output(masked))
    history = est.fit(rows, label_cols=TOPICS, **PLAIN)
    expected = plain.fit(X, np.hstack([flags, has]), **PLAIN).history
    np.testing.assert_allclose(history["loss"], expected["loss"], atol=1e-5)
    assert_same_weights(est, plain)

    scores, chosen = est.evaluate(rows, verbose=0), np.array(plain(X)) > 0.5
    assert scores["binary_accuracy"] == pytest.approx((chosen == flags)[has].mean())
    assert scores["recall"] == pytest.approx(chosen[has & (flags > 0)].mean())
    whole = has.all(axis=1)
    f1 = 2 * (chosen * flags)[whole].sum() / (chosen + flags)[whole].sum()
    assert scores["f1_score"] == pytest.approx(f1, abs=1e-5)


@pytest.mark.parametrize("kind", ["arrays of tokens", "rows of groups"])
def test_sequences_that_lack_labels(kind):
    sizes = [3, 1, 4, 2] * 3 + [10]
    groups = np.arange(len(sizes)).repeat(sizes)
    has = HAS[1] if kind == "rows of groups" else groups % 3 > 0
    rows = pd.DataFrame({"features": list(X), "label": np.where(has, PRICE[:, 0], np.nan)})
    options = {"group_col": "group"}
    rows["group"] = groups
    if kind == "arrays of tokens":
        parts = [part for _, part in rows.groupby("group")]
        labels = [None if x["label"].isna().all() else x["label"].to_numpy() for x in parts]
        rows = pd.DataFrame({"features": [np.stack(x["features"]) for x in parts], "label": labels})
        options = {}
    est = estimator(one_output("mse", 1, None, lambda: ["mae"], (None, 3)), 3, **IGNORING)
    errors = (np.array(est.get_model()(X[None]))[0] - PRICE)[has]
    scores = est.evaluate(rows, len(sizes), verbose=0, **options)
    assert scores["loss"] == pytest.approx((errors**2).sum() / len(X), 1e-5)
    assert scores["mae"] == pytest.approx(abs(errors).mean(), 1e-5)


def test_windows_whose_future_has_gaps():
    def creator(config):
        model = keras.Sequential(
            [keras.Input((3, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
        )
        model.compile("sgd", "mse", metrics=["mae"])
        return model

    examples = windows(ROWS.assign(time=ROWS.index), 3, 2, time_col="time")
    est = estimator(creator, 2, **IGNORING)
    scores = est.evaluate(examples, feature_cols="weight", label_cols="price", verbose=0)
    past = sliding_window_view(WEIGHT[:-2], 3)[..., None]
    errors = np.array(est.get_model()(past)) - sliding_window_view(ROWS["price"][3:], 2)
    assert scores["loss"] == pytest.approx(np.nansum(errors**2) / errors.size, 1e-5)
    assert scores["mae"] == pytest.approx(np.nanmean(abs(errors)), 1e-5)


def test_a_metric_that_ignores_weights_does_not_get_those_rows():
    class Labels(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(keras.ops.ones_like(y_true))

    def largest(y, p):
        return keras.ops.min(keras.ops.abs(y))

    creator = one_output("mse", 1, None, lambda: [Labels(name="labels"), largest])
    scores = estimator(creator, 2, **IGNORING).evaluate(ROWS, len(X), label_cols="price", verbose=0)
    assert scores["labels"] == HAS[1].sum()
    assert scores["largest"] == pytest.approx(abs(PRICE[HAS[1]]).min())


class Unweighted(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean((y - y_pred) ** 2)


@pytest.mark.parametrize(
    ("creator", "message"),
    [
        (one_output(lambda y, p: keras.ops.mean((y - p) ** 2), 1), "a value for each row"),
        (one_output(lambda y, p: (y - keras.ops.mean(y) - p) ** 2, 1), "that row's label alone"),
        (one_output(None, 1, kind=Unweighted), "a step that weights its loss"),
    ],
)
def test_a_loss_that_would_learn_the_stand_ins_is_refused(creator, message):
    with pytest.raises(orcalike.ModelError, match=message):
        estimator(creator, 0, **IGNORING).fit(ROWS, label_cols="price", verbose=0)


def test_a_part_of_a_one_hot_label_is_refused():
    rows = ROWS.assign(a=1.0, b=0.0, c=np.where(np.arange(len(X)) == 5, np.nan, 0.0))
    est = estimator(one_output("categorical_crossentropy", 3, "softmax"), 0, **IGNORING)
    with pytest.raises(orcalike.DataError, match=r"(?s)only some of its labels.*row 5 of `data`"):
        est.fit(rows, label_cols=["a", "b", "c"], verbose=0)


@pytest.mark.parametrize("complete", ["topic", "price"])
def test_by_default_the_error_advises_this_and_not_filling(complete):
    rows = ROWS.fillna({complete: {"topic": "art", "price": 0}[complete]})
    with pytest.raises(orcalike.DataError, match='missing_labels="ignore"') as caught:
        estimator(two_tasks, 0, classes={"topic": TOPICS}).fit(rows, verbose=0)
    assert "fill_nulls" not in str(caught.value)


def test_a_loaded_model_goes_on_ignoring(tmp_path):
    est = ignoring(two_tasks, 0)
    est.save(tmp_path / "m.keras")
    loaded = orcalike.Estimator.load(tmp_path / "m.keras", num_workers=0)
    assert_same_logs(loaded.evaluate(ROWS, verbose=0), est.evaluate(ROWS, verbose=0))
