"""Real workers compute what plain Keras computes in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from pretrained import RESNET, folder_of
from support import (
    assert_like_keras,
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
    with_trackers,
)

# With batches of 5, no batch divides between 2 workers and the last has one row.
X, Y = classified_rows(41)
TARGET = X[:, :1] - 2 * X[:, 1:2]
PLAIN = {"batch_size": 5, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.fixture(scope="module")
def df(spark):
    return frame(spark, features=X, label=Y, target=TARGET[:, 0], weight=np.linspace(0, 2, 41))


def skip_if_redundant(workers, communication):
    if (workers, communication) == (1, "strategy"):
        pytest.skip("a single worker exchanges nothing either way")


@pytest.mark.parametrize("workers", [1, 2])
def test_fit_evaluate_and_predict_match_plain_keras(df, workers, communication):
    skip_if_redundant(workers, communication)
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


@pytest.mark.usefixtures("communication")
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


@pytest.mark.usefixtures("communication")
def test_a_step_that_logs_values_computed_from_its_metrics():
    assert_like_keras(with_trackers(), (X, (Y[:, None] == 0).astype("f4")), 2)


@pytest.mark.usefixtures("communication")
def test_dropout_normalization_and_a_step_that_clips_its_gradient():
    class Clipping(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(y - self(x, training=True)))
            gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 1)
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"norm": norm}

    def creator(config):
        layers = keras.layers
        live = [layers.GaussianNoise(0.3), layers.BatchNormalization(), layers.Dropout(0.3)]
        recurrent = [layers.Reshape((2, 2)), layers.GRU(2, recurrent_dropout=0.3)]
        model = Clipping([keras.Input((4,)), layers.Dense(4), *live, *recurrent, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    est = estimator(creator)
    plain = plain_twin(est, creator)
    history = est.fit(batches_of(X, TARGET), **PLAIN)
    assert_same_logs(history, plain.fit(X, TARGET, **PLAIN).history)
    assert_same_weights(est, plain)


@pytest.mark.parametrize(
    ("workers", "option"), [(2, {"run_eagerly": True}), (1, {"jit_compile": True})]
)
def test_eager_and_compiled_models(workers, option, communication):
    skip_if_redundant(workers, communication)

    def creator(config):
        return small_regressor(metrics=["mae"], **option)

    est = estimator(creator, workers)
    plain = plain_twin(est, creator)
    history = est.fit(batches_of(X, TARGET), **PLAIN)
    assert_same_logs(history, plain.fit(X, TARGET, **PLAIN).history)
    assert_same_weights(est, plain)


@pytest.mark.usefixtures("communication")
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

        backbone = keras_hub.models.DistilBertBackbone(20, 1, 2, 4, 8, 0.1, max_sequence_length=4)
        model = keras_hub.models.DistilBertTextClassifier(backbone, 3, None)
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    tokens = np.random.default_rng(0).integers(20, size=(9, 4))
    x, y = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, tokens[:, 0] % 3
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit((x, y), 1, 5, shuffle=False, verbose=0)
    plain.fit(x, y, 5, shuffle=False, verbose=0)
    assert_same_weights(est, plain)


@pytest.mark.usefixtures("communication")
def test_masked_and_whole_batch_losses_and_metrics():
    def f1(t, p):
        hit = tf.cast(p > 0.5, tf.float32)
        return 2 * tf.reduce_sum(t * hit) / (tf.reduce_sum(t) + tf.reduce_sum(hit) + 1e-7)

    def creator(config):
        tokens = keras.Input((4,), dtype="int64")
        values = keras.layers.Embedding(3, 4, mask_zero=True)(tokens)
        tags = keras.layers.Dense(3, "softmax", name="tags")(values)
        flag = keras.layers.Dense(1, "sigmoid", name="flag")(keras.layers.Flatten()(values))
        model = keras.Model(tokens, [tags, flag])
        losses = ["sparse_categorical_crossentropy", "dice"]
        model.compile(keras.optimizers.SGD(0.3), losses, metrics=[["accuracy"], [f1]])
        return model

    tokens = np.digitize(X[:40], [-0.5, 0.5])
    labels = [tokens[:, ::-1].copy(), (Y[:40, None] > 0).astype("f4")]
    assert_like_keras(creator, (tokens, labels), 2, batch_size=5)


@pytest.mark.slow
def test_batch_normalization_on_a_sorted_table_above_the_shuffle_memory():
    def creator(config):
        layers = [keras.layers.Dense(16), keras.layers.BatchNormalization(), keras.layers.ReLU()]
        model = keras.Sequential([keras.Input((1030,)), *layers, keras.layers.Dense(1, "sigmoid")])
        model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
        return model

    y = np.arange(40_000, dtype="f4") // 20_000
    x = np.random.default_rng(0).standard_normal((40_000, 1030), "f4") + 0.15 * y[:, None]
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit((x, y), 3, 256, verbose=0)
    plain.fit(x, y, 256, 3, verbose=0)
    ours, theirs = est.evaluate((x, y), verbose=0), plain.evaluate(x, y, 256, 0, return_dict=True)
    print(f"{ours['accuracy']:.4f} on two workers, {theirs['accuracy']:.4f} in Keras")
    assert ours["accuracy"] == pytest.approx(theirs["accuracy"], abs=0.01)
    assert ours["accuracy"] > 0.97


@pytest.mark.slow
def test_a_pretrained_resnet_classifies_photos_as_in_keras_hub():
    from sklearn.datasets import load_sample_images

    def creator(config):
        import keras_hub

        return keras_hub.models.ImageClassifier.from_preset(config["preset"])

    config, photos = {"preset": folder_of(RESNET)}, np.stack(load_sample_images().images)
    found = estimator(creator, config=config).predict(photos)
    np.testing.assert_allclose(found, creator(config).predict(photos, verbose=0), atol=1e-5)
    print("Classes:", found.argmax(axis=1))
