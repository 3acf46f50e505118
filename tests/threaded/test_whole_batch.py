"""Losses and metrics that are no mean over rows give one process's result on any shares."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    batches_of,
    estimator,
    on_every_rank,
    plain_twin,
)

import orcalike
from orcalike.model.running.rows import slice_rows
from orcalike.step.gathering import gather_rows

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

# With batches of 8, three workers have uneven shares, and the last batch leaves one without a row.
X = np.stack([np.sin(np.arange(18)), np.cos(np.arange(18))], 1).astype("f4")
Y = (np.arange(18) % 8 < 2).astype("f4")[:, None]


def f1(t, p):
    hit = tf.cast(p > 0.5, tf.float32)
    return 2 * tf.reduce_sum(t * hit) / (tf.reduce_sum(t) + tf.reduce_sum(hit) + 1e-7)


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(tf.abs(y_true - y_pred))))

    def result(self):
        return self.value


def linear(loss, metrics=list, **options):
    def creator(config):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.SGD(0.3), loss, metrics=metrics(), **options)
        return model

    return creator


LOSSES = {
    "dice": "dice",
    "sum_over_batch": lambda t, p: tf.reduce_sum(tf.abs(t - p)) / 8,
    "compute_average_loss": lambda t, p: tf.nn.compute_average_loss(
        (t - p) ** 2, global_batch_size=8
    ),
}


@pytest.mark.parametrize(
    ("name", "workers"), list(zip([*LOSSES, "dice"], [2, 3, 2, 3], strict=True))
)
def test_losses_and_metrics_of_the_whole_batch(name, workers):
    creator = linear(LOSSES[name], lambda: [f1, Largest(), keras.metrics.TruePositives(name="tp")])
    assert_like_keras(creator, (X, Y), workers, check="off")


def test_a_function_as_a_metric_beside_a_plain_loss():
    assert_like_keras(linear("binary_crossentropy", lambda: [f1, "mae"]), (X, Y), 3)


def test_a_plain_mean_gathers_nothing(monkeypatch):
    monkeypatch.setattr("orcalike.step.whole_batch.gather_rows", None)
    loss = lambda t, p: 2 * tf.reduce_mean(tf.square(t - p))  # noqa: E731
    assert_like_keras(linear(loss, lambda: ["accuracy", keras.metrics.AUC(name="auc")]), (X, Y), 2)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", None])
def test_a_masked_loss_gathers_no_output_as_wide_as_the_vocabulary(monkeypatch, reduction):
    def creator(config):
        layers = keras.layers.Embedding(50, 3, mask_zero=True), keras.layers.Dense(50, "softmax")
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
        loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=4, reduction=reduction)
        model.compile("sgd", loss, metrics=["accuracy"])
        return model

    def gather(tensors, *args, **kwargs):
        shapes.update(tuple(tensor.shape[1:]) for tensor in tensors)
        return gather_rows(tensors, *args, **kwargs)

    monkeypatch.setattr("orcalike.step.whole_batch.gather_rows", gather)
    tokens, shapes = (
        np.arange(90).reshape(18, 5) % 7 * (np.arange(90).reshape(18, 5) % 4 > 0),
        set(),
    )
    assert_like_keras(creator, (tokens, tokens[:, ::-1].copy()), 3)
    assert shapes == {(5,)}


def tagger(config):
    tokens = keras.Input((5,), dtype="int32")
    values = keras.layers.Embedding(9, 3, mask_zero=config["masked"])(tokens)
    if config["layer"] == "recurrent":
        values = keras.layers.SimpleRNN(3, return_sequences=True)(values)
    elif config["layer"] == "normalized":
        values = keras.layers.BatchNormalization()(values)
    tags = keras.layers.Dense(3, "softmax", name="tags")(values)
    score = keras.layers.Dense(1, "sigmoid", name="score")(values)
    ignored, reduction = config["ignored"], config["reduction"]
    losses = [
        keras.losses.SparseCategoricalCrossentropy(ignore_class=ignored, reduction=reduction),
        {"mse": "mse", "tversky": keras.losses.Tversky(), "root": root_mean_square}[config["loss"]],
    ]
    model = keras.Model(tokens, [tags, score])
    metrics = [["accuracy"], [f1] if config["f1"] else ["mae"]]
    optimizer = keras.optimizers.SGD(0.02, momentum=0.5)
    model.compile(optimizer, losses, [1, 0.5], metrics, run_eagerly=config["eager"])
    return model


def root_mean_square(t, p):
    return tf.sqrt(tf.reduce_mean(tf.square(t - p)))


CONFIGS = st.fixed_dictionaries(
    {
        "masked": st.booleans(),
        "layer": st.sampled_from(["recurrent", "normalized", None]),
        "ignored": st.sampled_from([None, 2]),
        "reduction": st.sampled_from(["sum_over_batch_size", "sum", "mean_with_sample_weight"]),
        "loss": st.sampled_from(["mse", "tversky", "root"]),
        "f1": st.booleans(),
        "eager": st.sampled_from([True, True, True, False]),  # tracing takes a second a rank
    }
)


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])  # shrinking would take minutes
@given(
    CONFIGS,
    st.integers(2, 5),
    st.integers(2, 9),
    st.integers(1, 9),
    st.booleans(),
    st.integers(0, 99),
)
def test_drawn_models_losses_masks_weights_and_shares(config, workers, batch, rest, weighted, seed):
    # Keras itself cannot apply a mask to a loss or a metric that is one number.
    config = {**config, **({"loss": "mse", "f1": False} if config["masked"] else {})}
    generator, rows = np.random.default_rng(seed), batch + min(rest, batch)
    tokens = generator.integers(1, 9, (rows, 5)) * (
        np.arange(5) < generator.integers(1, 6, (rows, 1))
    )
    labels = [generator.integers(3, size=(rows, 5)), generator.integers(2, size=(rows, 5, 1))]
    labels[1] = labels[1].astype("f4")
    weights = generator.uniform(0.1, 2, (rows, 5)).astype("f4") if weighted else None
    options = {"batch_size": batch, "epochs": 2, "shuffle": False, "verbose": 0}
    with estimator(tagger, workers, config=config, seed=seed) as est:
        plain = plain_twin(est, tagger, config)
        data = batches_of(tokens, tuple(labels), *[weights] * weighted)
        history = est.fit(data, **options)
        expected = plain.fit(data({}, batch), epochs=2, verbose=0).history
        # Keras averages an output's own loss over batches of any size alike.
        names = [name for name in expected if rest >= batch or not name.endswith("_loss")]
        assert_same_logs(*({name: logs[name] for name in names} for logs in (history, expected)))
        assert_same_weights(est, plain)


class Contrastive(keras.Model):
    """Each worker scores its own queries against the candidates of all."""

    def __init__(self):
        super().__init__()
        self.query, self.candidate = keras.layers.Dense(3), keras.layers.Dense(3)

    def call(self, x):
        return self.query(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        own = self.candidate(x)
        scores = tf.matmul(y_pred, self.candidates(own), transpose_b=True)
        return tf.reduce_mean(tf.reduce_logsumexp(scores, 1) - tf.reduce_sum(y_pred * own, 1))

    def candidates(self, own):
        return orcalike.worker_context().all_gather(own)


class Unaware(Contrastive):
    def candidates(self, own):
        return own


@pytest.mark.parametrize(("kind", "workers"), [(Contrastive, 3), (Unaware, 2), (Unaware, 3)])
def test_in_batch_negatives_by_all_gather_or_by_the_self_checks_choice(kind, workers):
    def creator(config):
        model = kind()
        model(X), model.candidate(X)
        model.compile(keras.optimizers.SGD(0.3))
        return model

    assert_like_keras(creator, (X, Y), workers)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=6).filter(any), st.integers(0, 99))
def test_rows_of_any_kind_are_gathered_in_order(counts, seed):
    generator, total, starts = np.random.default_rng(seed), sum(counts), np.cumsum([0, *counts])
    lengths = generator.integers(4, size=total)
    whole = {
        "id": tf.constant(generator.integers(2**62, size=(total, 2))),
        "flag": tf.constant(lengths > 1),
        "half": tf.constant(generator.normal(size=total), tf.bfloat16),
        "text": tf.constant([b"\xff\0a"[:n] for n in lengths]),
        "ragged": tf.RaggedTensor.from_row_lengths(generator.normal(size=lengths.sum()), lengths),
    }

    places = [[row, 10**9 - 1 - n] for row in range(total) for n in range(lengths[row])][::-1]
    sparse = tf.SparseTensor(np.reshape(places, (-1, 2)), np.arange(len(places)), (total, 10**9))
    whole["sparse"] = sparse = tf.sparse.reorder(sparse)

    def gather(group):
        rows = starts[group.rank : group.rank + 2].tolist() if counts[group.rank] else (0, 1)
        own = slice_rows(whole, *rows)
        return gather_rows(own, group, tf.constant(counts[group.rank] / total))

    for result in on_every_rank(len(counts), gather):
        assert result.pop("ragged").to_list() == whole["ragged"].to_list()
        found = result.pop("sparse")
        for part in ("indices", "values", "dense_shape"):
            np.testing.assert_array_equal(getattr(found, part), getattr(sparse, part))
        for name, tensor in result.items():
            assert tensor.dtype == whole[name].dtype
            np.testing.assert_array_equal(tensor, whole[name])
