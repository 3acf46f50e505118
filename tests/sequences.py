"""Models and tables with uneven rows, and plain Keras on the batches that they should give."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

WORDS = 12


def stack(*makers, shape=(None,), dtype="int32", loss=lambda: "mse", metrics=list, **options):
    """A creator. Each of its parts is a function, so that every copy gets its own."""

    def creator(config):
        model = keras.Sequential([keras.Input(shape, dtype=dtype), *(make() for make in makers)])
        model.compile(keras.optimizers.SGD(0.1), loss(), metrics=metrics(), **options)
        return model

    return creator


def embedding(width=3, **options):
    return lambda: layers.Embedding(WORDS, width, embeddings_initializer="glorot_normal", **options)


def dense(units=1, activation=None):
    return lambda: layers.Dense(units, activation)


def flat_scores():
    return layers.Reshape((-1,))


MEAN = layers.GlobalAveragePooling1D
unmasked = stack(embedding(), MEAN, dense())
masked = stack(embedding(mask_zero=True), lambda: layers.Dropout(0.3), MEAN, dense())


def texts(rows=23, longest=9, seed=0):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, longest + 1, rows)
    tokens = [generator.integers(1, WORDS, length) for length in lengths]
    return pd.DataFrame(
        {
            "features": tokens,
            "label": generator.normal(size=rows),
            "tags": [row % 3 for row in tokens],
            "flags": [(row % 2).astype("float32") for row in tokens],
            "weight": generator.uniform(0, 2, rows),
            "weights": [generator.uniform(0, 2, length) for length in lengths],
        }
    )


def searches(queries=11, seed=0):
    """The results of each query are scattered over the table."""
    generator = np.random.default_rng(seed)
    query = np.repeat(np.arange(queries), generator.integers(1, 7, queries))
    query = generator.permutation(query)
    columns = {name: generator.normal(size=len(query)).astype("float32") for name in "ab"}
    grade = generator.integers(3, size=len(query))
    return pd.DataFrame({"query": query, **columns, "grade": grade, "row": range(len(query))})


class MinusMean(layers.Layer):
    """Makes each score depend on the whole list."""

    supports_masking = True

    def call(self, scores, mask=None):
        counted = keras.ops.cast(mask, "float32")[..., None]
        total = keras.ops.sum(scores * counted, axis=1, keepdims=True)
        return scores - total / keras.ops.sum(counted, axis=1, keepdims=True)

    def compute_mask(self, scores, mask=None):
        return mask


def ranker(loss=lambda: "mse", metrics=list):
    parts = layers.Masking, dense(4, "tanh"), MinusMean, dense(), flat_scores
    return stack(*parts, shape=(None, 2), dtype="float32", loss=loss, metrics=metrics)


def lists_of(table, columns, key="query"):
    return [rows[columns].to_numpy("float32") for _, rows in table.groupby(key)]


def sales(sizes=(14, 9, 11), seed=0):
    generator = np.random.default_rng(seed)
    parts = [
        pd.DataFrame({"shop": f"s{n}", "day": pd.date_range("2026-03-01", periods=size)})
        for n, size in enumerate(sizes)
    ]
    table = pd.concat(parts, ignore_index=True)
    table["sold"], table["price"] = generator.normal(size=(2, len(table))).astype("float32")
    return table.sample(frac=1, random_state=seed)


def windows_of(table, length, horizon, stride=1):
    """As `(x, y)`, for each series."""
    for _, rows in table.sort_values("day").groupby("shop"):
        values = rows[["sold", "price"]].to_numpy()
        starts = range(0, len(rows) - length - horizon + 1, stride)
        x = np.array([values[n : n + length] for n in starts])
        yield x, np.array([values[n + length : n + length + horizon, 0] for n in starts])


def forecaster(length=4, horizon=2):
    return stack(layers.Flatten, dense(horizon), shape=(length, 2), dtype="float32")


def padded(rows, value=0, length=None):
    rows = list(map(np.asarray, rows))
    return keras.utils.pad_sequences(rows, length, rows[0].dtype, "post", value=value)


def in_batches(batch_size, *columns):
    for first in range(0, len(columns[0]), batch_size):
        yield [list(column)[first : first + batch_size] for column in columns]


def fit_plainly(model, batches):
    """One epoch of Keras's own `fit`, on batches of any shapes."""
    batches = list(map(tuple, batches))

    def open_spec(array):
        return tf.TensorSpec([None, None, *array.shape[2:]][: array.ndim], array.dtype)

    specs = tf.nest.map_structure(open_spec, batches[0])
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    data = data.apply(tf.data.experimental.assert_cardinality(len(batches)))
    return model.fit(data, shuffle=False, verbose=0).history
