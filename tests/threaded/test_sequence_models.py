"""Many kinds of model take uneven rows, groups and windows, alike on any number of workers."""

import keras
import numpy as np
import pandas as pd
import pytest
import sequences
import tensorflow as tf
from keras import layers
from sequences import MEAN, dense, embedding, fit_plainly, in_batches, padded, stack, texts
from support import assert_same_logs, assert_same_weights, batches_of, estimator, plain_twin

from orcalike import Padding
from orcalike.datasets import windows

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

TEXTS = texts()
SPARSE = "sparse_categorical_crossentropy"


def assert_one_answer(creator, table, columns, **options):
    """On one and on three workers, and for a row alone."""
    one, three = estimator(creator, 1, **options), estimator(creator, 3, **options)
    fit = {"epochs": 2, "batch_size": 7, "validation_data": table[::2], "verbose": 0, **columns}
    assert_same_logs(three.fit(table, **fit), one.fit(table, **fit))
    assert_same_weights(three, one)
    together = three.predict(table).prediction
    for row in (0, 1, 2):
        alone = three.predict(table[row : row + 1]).prediction[row]
        np.testing.assert_allclose(
            np.hstack([*np.ravel(alone)]), np.hstack([*np.ravel(together[row])]), atol=1e-5
        )
    return three


def translator(config):
    source = keras.Input((None,), dtype="int32", name="features")
    target = keras.Input((None,), dtype="int32", name="target")
    state = layers.GRU(3)(embedding(mask_zero=True)()(source))
    steps = layers.GRU(3, return_sequences=True)(embedding(mask_zero=True)()(target), state)
    model = keras.Model([source, target], layers.Dense(3, "softmax")(steps))
    model.compile(keras.optimizers.SGD(0.1), SPARSE, metrics=["accuracy"])
    return model


def test_an_encoder_and_a_decoder_have_lengths_of_their_own():
    other = texts(seed=1)
    table = TEXTS.assign(target=other.features, label=other.tags)
    est = estimator(translator, 3)
    plain = plain_twin(est, translator)
    batches = in_batches(7, table.features, table.target, table.label)
    expected = fit_plainly(plain, [((padded(x), padded(z)), padded(y)) for x, z, y in batches])
    assert_same_logs(est.fit(table, 1, 7, shuffle=False, verbose=0), expected)
    assert list(map(len, est.predict(table).prediction)) == list(map(len, table.target))


def test_channels_with_a_mask_and_batch_normalization_are_cut_together():
    parts = lambda: layers.Masking(-1.0), layers.BatchNormalization, MEAN, dense()
    creator = stack(*parts, shape=(None, 2), dtype="float32")
    columns = {"feature_cols": ["features", "weights"], "bucket_by_length": True}
    assert_one_answer(creator, TEXTS, columns, padding={"weights": Padding(5, -1, "last")})


class Total(layers.Layer):
    def call(self, x):
        is_sparse = isinstance(x, tf.SparseTensor)
        return tf.reduce_sum(tf.sparse.to_dense(x) if is_sparse else x, axis=1)[:, None] / 50

    def compute_output_spec(self, x):
        return keras.KerasTensor((None, 1))


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_inputs_that_need_no_padding_are_cut_and_bucketed(kind):
    def creator(config):
        values = keras.Input((None,), **{kind: True})
        model = keras.Model(values, layers.Dense(1)(Total()(values)))
        model.compile("sgd", "mse")
        return model

    padding = {"features": Padding(4, keep="last")}
    est = assert_one_answer(creator, TEXTS, {"bucket_by_length": True}, padding=padding)
    kernel, bias = est.get_model().get_weights()
    expected = [row[-4:].sum() / 50 * kernel.item() + bias.item() for row in TEXTS.features]
    np.testing.assert_allclose(est.predict(TEXTS).prediction, expected, atol=1e-6)


def test_raw_text_is_bucketed_by_its_bytes_and_tagged():
    def reader(*head, **options):
        words = lambda: layers.TextVectorization(vocabulary=list("123456789"))  # noqa: E731
        return stack(words, embedding(mask_zero=True), *head, shape=(1,), dtype="string", **options)

    table = TEXTS.assign(features=[" ".join(map(str, row)) for row in TEXTS.features])
    assert_one_answer(reader(MEAN, dense()), table, {"bucket_by_length": True})
    tagger = reader(dense(3, "softmax"), loss=lambda: SPARSE)
    one, three = (
        estimator(tagger, n).fit(table, 2, 7, label_cols="tags", verbose=0) for n in (1, 3)
    )
    assert_same_logs(three, one)


def test_a_subclassed_model_with_a_step_of_its_own():
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = embedding()()

        def call(self, tokens):
            return self.table(tokens)

        def train_step(self, data):
            x, y, weights = data
            with tf.GradientTape() as tape:
                loss = self.compute_loss(x, y, self(x), weights)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    def creator(config):
        model = Tagger()
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    assert_one_answer(creator, TEXTS, {"label_cols": "tags", "sample_weight_col": "weight"})


def test_a_transform_that_crops_at_random():
    def crop(batch, training, seeds):
        rows = zip(batch["features"], seeds, strict=True)
        return {"features": [row[: 1 + seed % 4] if training else row for row, seed in rows]}

    for creator in (sequences.masked, sequences.unmasked):
        assert_one_answer(creator, TEXTS, {}, transform=crop)


def test_keras_2_with_a_mask_and_weights():
    import tf_keras

    def creator(config):
        own = tf_keras.layers
        model = tf_keras.Sequential([own.Embedding(12, 3, mask_zero=True), own.Dense(3, "softmax")])
        model.compile("sgd", SPARSE, weighted_metrics=["accuracy"])
        return model

    est = assert_one_answer(creator, TEXTS, {"label_cols": "tags", "sample_weight_col": "weight"})
    weights = [np.full(len(x), w) for x, w in zip(TEXTS.tags, TEXTS.weight, strict=True)]
    x, y, each = map(padded, (TEXTS.features, TEXTS.tags, weights))
    expected = est.get_model().evaluate(x, y, 7, 0, each, return_dict=True)
    assert_same_logs(est.evaluate(TEXTS, verbose=0), expected)


def test_a_creators_tokens_get_class_weights_and_their_rows_weights():
    creator = stack(embedding(), dense(3, "softmax"), shape=(4,), loss=lambda: SPARSE)
    x, weights = np.arange(32).reshape(8, 4) % 11, np.arange(8.0)
    est = estimator(creator)
    plain = plain_twin(est, creator)
    est.fit(batches_of(x, x % 3, weights), 1, 4, class_weight={1: 5}, verbose=0)
    each = weights[:, None] * np.where(x % 3 == 1, 5, 1)
    plain.fit(x, x % 3, 4, sample_weight=each, shuffle=False, verbose=0)
    assert_same_weights(est, plain)


def test_a_part_of_the_model_pads_as_the_whole_does():
    est = estimator(sequences.unmasked, padding={"features": Padding(value=11)})
    est.fit(TEXTS, verbose=0)
    means = est.predict(TEXTS[:2], using=lambda model: keras.Sequential(model.layers[:2]))
    table = est.get_model().get_weights()[0]
    expected = table[padded(TEXTS.features[:2], 11, 9)].mean(axis=1)
    np.testing.assert_allclose(list(means.prediction), expected, atol=1e-6)


def test_a_group_has_outputs_for_its_rows_and_for_itself():
    def creator(config):
        items = keras.Input((None, 2))
        hidden = layers.Dense(2)(layers.Masking()(items))
        outputs = [
            layers.Dense(1, name="grade")(hidden),
            layers.Dense(1, name="size")(MEAN()(hidden)),
        ]
        model = keras.Model(items, outputs)
        model.compile("sgd", ["mse", "mse"])
        return model

    table = sequences.searches().assign(size=lambda rows: rows["query"] / 9, weight=2.0)
    est = estimator(creator, 3)
    weights = {"grade": "grade", "size": "weight"}
    est.fit(table, feature_cols=["a", "b"], group_col="query", sample_weight_col=weights, verbose=0)
    scored = est.predict(table)
    errors = np.square(scored.size_prediction - scored["size"]).groupby(table["query"])
    assert (errors.nunique() == 1).all()
    scores = est.evaluate(table, verbose=0)
    assert scores["size_loss"] == pytest.approx(2 * errors.mean().mean(), rel=1e-5)
    by_row = np.square(scored.grade_prediction - table.grade) * table.grade
    assert scores["grade_loss"] == pytest.approx(by_row.mean(), rel=1e-5)


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("loss", ["categorical_crossentropy", "binary_crossentropy"])
def test_groups_of_one_size_need_no_padding_and_weigh_each_row(size, loss):
    parts = dense(1, "sigmoid"), sequences.flat_scores
    creator = stack(*parts, shape=(size, 1), dtype="float32", loss=lambda: loss)
    x, y = np.sin(np.arange(18.0)), np.arange(18) % 5 % 2
    est = estimator(creator)
    plain = plain_twin(est, creator)
    table = pd.DataFrame({"features": x, "label": y, "query": np.arange(18) // 3})
    est.fit(table, group_col="query", class_weight={1: 4}, verbose=0)
    x, y, weights = x.reshape(6, 3, 1), y.reshape(6, 3), np.where(y, 4, 1).reshape(6, 3)
    if loss == "binary_crossentropy":
        plain.compile(keras.optimizers.SGD(0.1), lambda y, p: keras.ops.binary_crossentropy(y, p))
    else:
        weights = weights.mean(axis=1)
    plain.fit(x, y, sample_weight=weights, verbose=0)
    assert_same_weights(est, plain)


SALES = sequences.sales().assign(trend=lambda rows: np.where(rows.sold > 0.5, "up", "down"))
WINDOW = {"shape": (4, 2), "dtype": "float32"}


@pytest.mark.parametrize(
    ("horizon", "shape", "loss", "labels", "options"),
    [
        (1, (2,), SPARSE, "trend", {"class_weight": "balanced"}),
        (1, (1,), "binary_crossentropy", "trend", {}),
        (3, (3, 2), SPARSE, "trend", {"class_weight": {"up": 2}}),
        (3, (3, 2), "mse", ["sold", "price"], {"sample_weight_col": "weight"}),
        (3, (3,), "mae", "sold", {"sample_weight_col": "weight"}),
    ],
)
def test_windows_forecast_classes_and_several_columns(horizon, shape, loss, labels, options):
    parts = layers.Flatten, dense(int(np.prod(shape)), "sigmoid"), lambda: layers.Reshape(shape)
    creator = stack(*parts, loss=lambda: loss, **WINDOW)
    table = SALES.assign(weight=SALES.price.abs())
    columns = {"x": ["sold", "price"], "y": labels, "weight": "weight"}
    examples = {name: [] for name in columns}
    for _, rows in table.sort_values("day").groupby("shop"):
        for start in range(len(rows) - 3 - horizon):
            ahead = rows[start + 4 : start + 4 + horizon]
            for name, column in columns.items():
                own = (
                    (rows[start : start + 4] if name == "x" else ahead)[column].to_numpy().tolist()
                )
                examples[name].append(own[0] if len(own) == 1 else own)
    classes = ["down", "up"] if labels == "trend" else None
    ours, stored = estimator(creator, classes=classes), estimator(creator, classes=classes)
    options = {"epochs": 2, "batch_size": 5, "verbose": 0, **options}
    expected = stored.fit(pd.DataFrame(examples), feature_cols="x", label_cols="y", **options)
    data = windows(table, 4, horizon, time_col="day", series_col="shop")
    assert_same_logs(
        ours.fit(data, feature_cols=columns["x"], label_cols=labels, **options), expected
    )
    assert len(ours.predict(data.last())) == 3
