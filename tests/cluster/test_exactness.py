"""Real workers compute what plain Keras computes in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    frame,
    plain_twin,
    predictions,
    small_regressor,
)

# With batches of 5, no batch divides between 2 workers and the last has one row.
X, Y = classified_rows(41)
TARGET = X[:, :1] - 2 * X[:, 1:2]
PLAIN = {"batch_size": 5, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.fixture(scope="module")
def df(spark):
    return frame(spark, features=X, label=Y, target=TARGET[:, 0], weight=np.linspace(0, 2, 41))


@pytest.mark.parametrize("workers", [1, 2])
def test_fit_evaluate_and_predict_match_plain_keras(df, workers):
    est = estimator(classifier, workers)
    plain = plain_twin(est, classifier)
    class_weight = {0: 0.5, 2: 3.0}

    history = est.fit(df, class_weight=class_weight, validation_data=df, **PLAIN)
    expected = plain.fit(X, Y, class_weight=class_weight, validation_data=(X, Y), **PLAIN)

    assert_same_weights(est, plain)
    assert_same_logs(history, expected.history)
    assert_same_logs(est.evaluate(df, 7), plain.evaluate(X, Y, return_dict=True, verbose=0))
    for predicted in (predictions(est.predict(df)), est.predict(batches_of(X))):
        np.testing.assert_allclose(predicted, plain(X), atol=1e-5)


def test_several_inputs_and_outputs_with_embeddings(spark):
    def creator(config):
        item = keras.Input((2,), dtype="int64", name="item")
        numbers = keras.Input((4,), name="numbers")
        embedded = keras.layers.Flatten()(keras.layers.Embedding(5, 3)(item))
        both = keras.layers.Concatenate()([embedded, numbers])
        kind = keras.layers.Dense(3, "softmax", name="kind")(both)
        size = keras.layers.Dense(1, name="size")(both)
        model = keras.Model([item, numbers], [kind, size])
        losses = ["sparse_categorical_crossentropy", "mse"]
        model.compile(keras.optimizers.Adam(0.02, clipnorm=0.2), losses, loss_weights=[1.0, 0.3])
        return model

    items = np.random.default_rng(1).integers(5, size=(41, 2))
    df = frame(spark, size=TARGET[:, 0], numbers=X, kind=Y, item=items)
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit(df, **PLAIN)
    plain.fit([items, X], [Y, TARGET], **PLAIN)

    assert_same_weights(est, plain)
    # In one batch, because Keras averages each output's loss over batches, not over rows.
    expected = plain.evaluate([items, X], [Y, TARGET], batch_size=41, return_dict=True, verbose=0)
    assert_same_logs(est.evaluate(df), expected)
    result = est.predict(df)
    assert result.columns == [*df.columns, "kind_prediction", "size_prediction"]
    np.testing.assert_allclose(
        predictions(result, "size_prediction"), plain([items, X])[1][:, 0], atol=1e-5
    )


def test_synchronized_batch_normalization_is_exact():
    def creator(config):
        return small_regressor(
            keras.layers.Dense(3), keras.layers.BatchNormalization(synchronized=True)
        )

    x, target = X[:31], TARGET[:31]  # the last batch has one row, for two workers
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit(batches_of(x, target), **PLAIN)
    plain.fit(x, target, **PLAIN)
    assert_same_weights(est, plain)


@pytest.mark.parametrize(
    ("workers", "option"), [(2, {"run_eagerly": True}), (1, {"jit_compile": True})]
)
def test_eager_and_compiled_models(workers, option):
    def creator(config):
        return small_regressor(metrics=["mae"], **option)

    est = estimator(creator, workers)
    plain = plain_twin(est, creator)
    history = est.fit(batches_of(X, TARGET), **PLAIN)
    assert_same_logs(history, plain.fit(X, TARGET, **PLAIN).history)
    assert_same_weights(est, plain)


def test_a_vocabulary_in_hash_order_is_the_drivers_on_every_worker():
    def creator(config):
        words = list({f"word{number}" for number in range(30)})
        text = keras.Input((1,), dtype="string")
        hot = keras.layers.TextVectorization(vocabulary=words, output_mode="multi_hot")(text)
        model = keras.Model(text, keras.layers.Dense(1)(hot))
        model.compile("sgd", "mse")
        return model

    texts = np.array([[f"word{i % 30} word{i % 7}"] for i in range(41)], dtype=object)
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit(batches_of(texts, TARGET), **PLAIN)
    plain.fit(tf.constant(texts), TARGET, **PLAIN)
    assert_same_weights(est, plain)


def test_a_kerashub_model_builds_in_a_creator_and_trains_as_in_keras():
    def creator(config):
        import keras_hub

        backbone = keras_hub.models.DistilBertBackbone(20, 1, 2, 4, 8, 0.0, max_sequence_length=4)
        model = keras_hub.models.DistilBertTextClassifier(backbone, 3, None, dropout=0.0)
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    tokens = np.random.default_rng(0).integers(20, size=(9, 4))
    x, y = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, tokens[:, 0] % 3
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit((x, y), 1, 5, shuffle=False, verbose=0)
    plain.fit(x, y, 5, shuffle=False, verbose=0)
    assert_same_weights(est, plain)
