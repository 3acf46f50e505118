"""Padding changes no answer, and is never scored. Plain Keras gets the same batches."""

import keras
import numpy as np
import pandas as pd
import pytest
import sequences
import tensorflow as tf
from keras import layers
from sequences import MEAN, dense, embedding, fit_plainly, in_batches, padded, stack, texts
from support import SEED, assert_same_logs, assert_same_weights, estimator, plain_twin

import orcalike
from orcalike import Padding
from orcalike.data.batches.plans.bucketed import Bucketed, buckets_of
from orcalike.step.function import StepFunction

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

TEXTS = texts()
IN_ORDER = {"batch_size": 7, "shuffle": False, "verbose": 0}


def sparse(**options):
    return lambda: keras.losses.SparseCategoricalCrossentropy(**options)


def tagger(mask_zero=False, **options):
    return stack(
        embedding(mask_zero=mask_zero), dense(3, "softmax"), **{"loss": sparse()} | options
    )


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("creator", [sequences.masked, sequences.unmasked])
def test_a_masked_model_gets_each_batchs_length_and_another_the_tables(creator, workers):
    est = estimator(creator, workers)
    plain = plain_twin(est, creator)
    length = None if creator is sequences.masked else 9
    batches = in_batches(7, TEXTS.features, TEXTS.label)
    expected = fit_plainly(plain, [(padded(x, 0, length), np.array(y)) for x, y in batches])
    assert_same_logs(est.fit(TEXTS, **IN_ORDER), expected)
    assert_same_weights(est, plain)


def test_a_long_row_widens_only_its_own_batch_and_is_not_traced_again(monkeypatch):
    class Width(layers.Layer):
        def call(self, x):
            return tf.cast(tf.fill(tf.shape(x)[:1], tf.shape(x)[1]), "float32")

    class Noting(keras.Sequential):
        def compute_loss(self, x=None, *args, **kwargs):
            self.add_loss(tf.reduce_mean(Width().call(x)))
            return super().compute_loss(x, *args, **kwargs)

    def creator(config):
        model = Noting([keras.Input((None,), dtype="int32"), embedding(mask_zero=True)(), MEAN()])
        model.compile("sgd", lambda y, p: 0 * p[:, 0])
        return model

    traces = []
    trace = StepFunction._trace_step
    monkeypatch.setattr(StepFunction, "_trace_step", lambda self: traces.append(1) or trace(self))
    table = pd.DataFrame({"features": [[1], [1, 2], [1] * 500, [1], [1] * 3, [2]], "label": 0.0})
    est = estimator(creator)
    assert est.evaluate(table, 2, verbose=0)["loss"] == pytest.approx((2 + 500 + 3) / 3)
    assert est.evaluate(table[:2], 2, verbose=0)["loss"] == pytest.approx(2)
    assert len(traces) == 2  # one for each worker


@pytest.mark.parametrize("workers", [1, 3])
def test_rows_longer_than_in_training_are_scored_as_they_are_predicted(workers):
    est = estimator(sequences.unmasked, workers)
    later = texts(40, 14, seed=1)
    history = est.fit(TEXTS, validation_data=later, verbose=0)
    model = est.get_model()
    alone = [model(padded([x], 0, max(len(x), 9)))[0, 0] for x in later.features]
    np.testing.assert_allclose(est.predict(later).prediction, alone, atol=1e-6)
    expected = np.mean(np.square(alone - later.label))
    assert est.evaluate(later, 5, verbose=0)["loss"] == pytest.approx(expected)
    assert history["val_loss"] == pytest.approx([expected])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_transforms_uneven_rows_are_padded_like_a_columns(workers):
    def tokens(batch):
        return {"features": [np.array(text.split(), int) for text in batch["text"]]}

    raw = pd.DataFrame(
        {"text": [" ".join(map(str, x)) for x in TEXTS.features], "label": TEXTS.label}
    )
    for creator in (sequences.unmasked, sequences.masked):
        ours, twin = estimator(creator, workers, transform=tokens), estimator(creator, 1)
        assert_same_logs(ours.fit(raw, 2, 5, verbose=0), twin.fit(TEXTS, 2, 5, verbose=0))
        np.testing.assert_allclose(
            ours.predict(raw[:1]).prediction, twin.predict(TEXTS[:1]).prediction, atol=1e-6
        )


def by_hand(est, table, labels):
    """The model's outputs and the labels, for all real tokens."""
    model = est.get_model()
    outputs = np.concatenate([model(np.array([x]))[0] for x in table.features])
    return np.concatenate(list(table[labels])), outputs


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"jit_compile": True}])
def test_padded_labels_train_as_ignored_ones_do_in_keras(workers, options):
    est = estimator(tagger(**options), workers)
    plain = plain_twin(est, tagger(loss=sparse(ignore_class=-1)))
    batches = in_batches(7, TEXTS.features, TEXTS.tags)
    expected = fit_plainly(plain, [(padded(x), padded(y, -1)) for x, y in batches])
    assert_same_logs(est.fit(TEXTS, label_cols="tags", **IN_ORDER), expected)
    assert_same_weights(est, plain)


@pytest.mark.parametrize("has_last_axis", [False, True])
@pytest.mark.parametrize("mask_zero", [False, True])
def test_no_metric_counts_padding(has_last_axis, mask_zero):
    def metrics():
        return [keras.metrics.AUC(name="auc"), keras.metrics.Recall(name="recall"), "mae"]

    parts = [embedding(mask_zero=mask_zero), dense(1, "sigmoid")]
    parts += [] if has_last_axis else [sequences.flat_scores]
    est = estimator(stack(*parts, loss=lambda: "binary_crossentropy", metrics=metrics))
    scores = est.evaluate(TEXTS, 99, label_cols="flags", verbose=0)
    y, p = (np.reshape(x, (-1, 1)) for x in by_hand(est, TEXTS, "flags"))
    auc, recall, _ = metrics()
    loss = keras.losses.BinaryCrossentropy()(y, p)
    expected = {"loss": loss, "auc": auc(y, p), "recall": recall(y, p), "mae": abs(y - p).mean()}
    assert_same_logs(scores, expected)


def test_keras_2_scores_no_padding_either():
    import tf_keras

    def creator(config):
        own = tf_keras.layers
        model = tf_keras.Sequential([own.Embedding(12, 3), own.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    est = estimator(creator)
    scores = est.evaluate(TEXTS, 99, label_cols="tags", verbose=0)
    y, p = by_hand(est, TEXTS, "tags")
    loss = -np.log(p[np.arange(len(y)), y]).mean()
    assert_same_logs(scores, {"loss": loss, "accuracy": np.mean(p.argmax(1) == y)})


def mean_of_all(y, p):
    return keras.ops.mean(keras.losses.sparse_categorical_crossentropy(y, p))


def skipping(value):
    def loss(y, p):
        counted = keras.ops.cast(y != value, "float32")
        each = keras.losses.sparse_categorical_crossentropy(y * counted, p)
        return keras.ops.sum(each * counted) / keras.ops.sum(counted)

    return lambda: loss


def test_a_loss_that_averages_the_tokens_itself_must_skip_the_padding():
    def loss_with(loss, **options):
        est = estimator(tagger(loss=loss), **options)
        return est.evaluate(TEXTS, 99, label_cols="tags", verbose=0)["loss"]

    expected = loss_with(sparse())
    assert loss_with(skipping(-1)) == pytest.approx(expected)
    assert loss_with(skipping(-100), padding={"tags": Padding(value=-100)}) == pytest.approx(
        expected
    )
    for loss in (lambda: mean_of_all, skipping(-100)):
        with pytest.raises(orcalike.ModelError, match=r"would count the padding.*Padding\(value"):
            loss_with(loss)


def test_a_loss_may_read_the_outputs_mask_itself():
    def by_mask(y, p):
        counted = keras.ops.cast(p._keras_mask, "float32")
        each = keras.losses.sparse_categorical_crossentropy(y, p)
        return keras.ops.sum(each * counted) / keras.ops.sum(counted)

    ours = estimator(tagger(True, loss=lambda: by_mask), padding={"tags": Padding(value=0)})
    options = {"batch_size": 7, "label_cols": "tags", "verbose": 0}
    expected = estimator(tagger(True)).evaluate(TEXTS, **options)
    assert_same_logs(ours.evaluate(TEXTS, **options), expected)


def test_a_step_of_ones_own_gets_the_label_that_it_names():
    class Own(keras.Sequential):
        def test_step(self, data):
            return {"padded": tf.reduce_sum(tf.cast(data[1] == -7, "float32"))}

        train_step = test_step

    def creator(config):
        model = Own([keras.Input((None,), dtype="int32"), embedding()()])
        model.compile()
        return model

    table = pd.DataFrame({"features": [[1], [2, 3, 4]], "label": [[0], [0, 1, 2]]})
    est = estimator(creator, 1, padding={"label": Padding(value=-7)})
    assert est.evaluate(table, verbose=0) == {"padded": 2}
    with pytest.raises(orcalike.ModelError, match="own step does not hand them"):
        estimator(creator, 1).evaluate(table, verbose=0)
    with pytest.raises(orcalike.DataError, match="not as long as an input"):
        estimator(creator, 1).evaluate(table.assign(label=[[0, 1], [2]]), verbose=0)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("column", [None, "weight", "weights"])
def test_weights_of_rows_tokens_and_classes_multiply(workers, column):
    creator = tagger(mask_zero=True, weighted_metrics=["accuracy"])
    est = estimator(creator, workers)
    plain = plain_twin(est, creator)
    own = [
        np.ones(len(x)) * w for x, w in zip(TEXTS.tags, TEXTS.get(column, [1] * 23), strict=True)
    ]
    weights = [w * np.array([1, 5, 0.5])[tags] for w, tags in zip(own, TEXTS.tags, strict=True)]
    batches = in_batches(7, TEXTS.features, TEXTS.tags, weights)
    expected = fit_plainly(plain, [list(map(padded, batch)) for batch in batches])
    options = {"label_cols": "tags", "sample_weight_col": column, "class_weight": {1: 5, 2: 0.5}}
    assert_same_logs(est.fit(TEXTS, **options, **IN_ORDER), expected)
    assert_same_weights(est, plain)


@pytest.mark.parametrize("shape", [(None,), (4,)])
def test_a_rows_weight_covers_its_tokens_where_rows_and_tokens_are_equally_many(shape):
    creator = stack(embedding(), dense(3, "softmax"), shape=shape, loss=sparse())
    est = estimator(creator)
    x, weights = np.arange(16).reshape(4, 4) % 11, np.array([9.0, 0, 1, 0])
    each = np.tile(weights[:, None], 4)
    expected = plain_twin(est, creator).evaluate(x, x % 3, sample_weight=each, verbose=0)
    for given in (weights, weights[:, None], each):
        assert est.evaluate((x, x % 3, given), verbose=0)["loss"] == pytest.approx(expected)


def two_heads(config):
    tokens = keras.Input((None,), dtype="int32", name="features")
    values = embedding(mask_zero=True)()(tokens)
    tags = layers.Dense(3, "softmax", name="tags")(values)
    model = keras.Model(tokens, [tags, layers.Dense(1, name="label")(MEAN()(values))])
    model.compile(keras.optimizers.SGD(0.1), [sparse()(), "mse"])
    return model


@pytest.mark.parametrize("chosen", [{"tags": "weights", "label": "weight"}, {"label": "weight"}])
def test_each_output_has_its_own_weights(chosen):
    est = estimator(two_heads, 3)
    plain = plain_twin(est, two_heads)
    weights = TEXTS.weights if "tags" in chosen else [np.ones(len(x)) for x in TEXTS.tags]
    columns = TEXTS.features, TEXTS.tags, TEXTS.label, weights, TEXTS.weight
    batches = [
        (padded(x), (padded(tags), np.array(y)), (padded(of_tokens), np.array(of_rows)))
        for x, tags, y, of_tokens, of_rows in in_batches(7, *columns)
    ]
    fit_plainly(plain, batches)
    est.fit(TEXTS, sample_weight_col=chosen, **IN_ORDER)
    assert_same_weights(est, plain)
    named = est.evaluate(TEXTS, sample_weight_col=chosen, verbose=0)
    assert est.evaluate(TEXTS, verbose=0) == named
    with pytest.raises(orcalike.ArgumentError, match="keys 'tag', but the model's outputs"):
        est.evaluate(TEXTS, sample_weight_col={"tag": "weight"})
    with pytest.raises(orcalike.DataError, match="Column 'weights'"):
        est.evaluate(TEXTS, sample_weight_col="weights")


@pytest.mark.parametrize("shape", [(None,), (9,)])
def test_adapt_counts_no_padding(shape):
    creator = stack(lambda: layers.Normalization(axis=None), shape=shape, dtype="float32")
    est = estimator(creator, padding={"features": Padding(max_length=9)})
    est.adapt(TEXTS)
    values = np.concatenate(list(TEXTS.features))
    mean, variance, _ = est.get_model().get_weights()
    assert [mean, variance] == pytest.approx([values.mean(), values.var()])


def test_a_text_vectorization_that_pads_for_an_unmasked_model_is_named():
    def vectorizer(mask_zero):
        words = lambda: layers.TextVectorization(vocabulary=["a", "b"])  # noqa: E731
        parts = words, embedding(mask_zero=mask_zero), MEAN, dense()
        return stack(*parts, shape=(1,), dtype="string")

    table = pd.DataFrame({"features": ["a", "b a b b a b a b"], "label": 0.0})
    estimator(vectorizer(True)).evaluate(table, verbose=0)
    est = estimator(vectorizer(False))
    with pytest.warns(orcalike.OrcalikeWarning, match="depends on the rows beside it"):
        loss = est.evaluate(table, verbose=0)["loss"]
    x = tf.constant(table[["features"]].to_numpy())
    assert loss == pytest.approx(np.square(est.get_model()(x)).mean())


def test_empty_rows_named_tags_and_outputs_in_a_dict():
    def creator(config):
        tokens = keras.Input((None,), dtype="string", name="words")
        numbers = layers.StringLookup(mask_token="")(tokens)
        values = layers.Embedding(9, 3, mask_zero=True)(numbers)
        model = keras.Model(tokens, {"tags": layers.Dense(2, "softmax")(values)})
        model.compile("sgd", {"tags": "categorical_crossentropy"})
        return model

    words = [[], ["a", "b"], ["b"], [], ["c", "a", "a"]]
    tags = [["y" if word == "a" else "n" for word in row] for row in words]
    table = pd.DataFrame({"words": words, "tags": tags, "weight": 2.0})
    est = estimator(creator, 3, classes=["n", "y"])
    est.fit(table, sample_weight_col={"tags": "weight"}, verbose=0)
    scored = est.predict(table)
    assert list(map(len, scored.predicted_label)) == list(map(len, words))
    chances = np.stack(np.concatenate(list(scored.prediction)))
    losses = -np.log(chances[range(6), (np.concatenate(tags) == "y") * 1])
    assert est.evaluate(table, verbose=0)["loss"] == pytest.approx(2 * losses.mean())


def test_a_metric_that_picks_among_the_places_is_refused():
    parts = embedding(), dense(1, "sigmoid"), sequences.flat_scores
    est = estimator(stack(*parts, metrics=lambda: ["categorical_accuracy"]))
    with pytest.raises(orcalike.ModelError, match="metric 'categorical_accuracy' would count"):
        est.evaluate(TEXTS, label_cols="flags", verbose=0)


@pytest.mark.slow
def test_a_transformer_with_a_mask_input_is_bucketed():
    def creator(config):
        import keras_hub

        backbone = keras_hub.models.DistilBertBackbone(20, 2, 2, 8, 8, 0.1, max_sequence_length=16)
        model = keras_hub.models.DistilBertTextClassifier(backbone, 2, None)
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    masks = [np.ones(len(row), int) for row in TEXTS.features]
    table = pd.DataFrame({"token_ids": TEXTS.features, "padding_mask": masks, "label": 1})
    one, two = estimator(creator, 1), estimator(creator, 2)
    options = {"batch_size": 4, "bucket_by_length": True, "verbose": 0}
    assert_same_logs(two.fit(table, **options), one.fit(table, **options))
    np.testing.assert_allclose(
        two.predict(table).prediction[3], two.predict(table[3:4]).prediction[3], atol=1e-5
    )


def test_buckets_train_as_keras_does_on_the_same_batches():
    table = texts(60, 30)
    buckets = buckets_of(table.features.map(len).to_numpy())
    plan = Bucketed(
        rows=60,
        batch_size=6,
        seed=SEED,
        read_buckets=lambda part: buckets[part.row_numbers(np.arange(part.rows))],
    )
    ordered = table.iloc[plan.part.row_numbers(plan.positions(0, range(10)))]
    est = estimator(sequences.masked, 3)
    plain = plain_twin(est, sequences.masked)
    batches = in_batches(6, ordered.features, ordered.label)
    expected = fit_plainly(plain, [(padded(x), np.array(y)) for x, y in batches])
    assert_same_logs(est.fit(table, 1, 6, bucket_by_length=True, verbose=0), expected)
    assert_same_weights(est, plain)
