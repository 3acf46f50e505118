"""The tables and models of the benchmarks. Each model starts alike in Keras 2 and Keras 3."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FEATURES = 69
USERS, ITEMS, FACTORS = 500_000, 100_000, 32
WORDS, WORDS_A_ROW = 10_000, 24
PIXELS = 32


@dataclass(frozen=True)
class Workload:
    features: list[str]
    rows: Callable[[np.random.Generator, int], dict]
    build: Callable  # takes the Keras module, and options for the optimizer

    def write(self, folder, rows, files=8):
        generator = np.random.default_rng(0)
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number in range(files):
            table = pa.table(self.rows(generator, rows // files))
            pq.write_table(table, Path(folder, f"{number}.parquet"))

    def model(self, keras, steps_per_execution=1, **optimizer_options):
        model, optimizer, loss = self.build(keras, **optimizer_options)
        generator = np.random.default_rng(0)
        for weight in model.trainable_weights:
            if len(shape := tuple(weight.shape)) > 1:
                is_table = shape[0] >= WORDS
                limit = 0.05 if is_table else (6 / (np.prod(shape[:-1]) + shape[-1])) ** 0.5
                weight.assign(generator.uniform(-limit, limit, shape).astype("float32"))
        model.compile(optimizer, loss, steps_per_execution=steps_per_execution)
        return model


def as_arrays(table):
    """Each column as a NumPy array, without Python work for each row."""

    def array(column):
        if pa.types.is_list(column.type):
            return column.flatten().to_numpy().reshape(len(column), -1)
        return column.to_numpy(zero_copy_only=False)

    return {name: array(table[name].combine_chunks()) for name in table.column_names}


def _wide_rows(generator, count):
    slopes = np.random.default_rng(1).normal(size=FEATURES).astype("float32") / FEATURES**0.5
    x = generator.standard_normal((count, FEATURES), dtype="float32")
    features = pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES).cast(pa.list_(pa.float32()))
    noise = generator.standard_normal(count, dtype="float32") / 10
    return {"features": features, "label": x @ slopes + noise}


def _wide_model(keras, **options):
    hidden = [keras.layers.Dense(100, activation="relu") for _ in range(3)]
    first = keras.Input((FEATURES,), name="features")
    model = keras.Sequential([first, *hidden, keras.layers.Dense(1)])
    return model, keras.optimizers.SGD(0.01, momentum=0.9, **options), "mse"


def _rating_rows(generator, count):
    user, item = (generator.zipf(1.1, count) % size for size in (USERS, ITEMS))
    return {"user": user, "item": item, "label": (user % 3 + item % 2).astype("float32")}


def _recommender(keras):
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
    tables = [keras.layers.Embedding(size, FACTORS) for size in (USERS, ITEMS)]
    joined = keras.layers.Concatenate()([tables[0](inputs["user"]), tables[1](inputs["item"])])
    rating = keras.layers.Dense(1)(keras.layers.Dense(64, activation="relu")(joined))
    # Plain SGD, whose update touches only the rows of a batch in both versions of Keras.
    return keras.Model(inputs, rating), keras.optimizers.SGD(0.2), "mse"


def _text_rows(generator, count):
    words = generator.zipf(1.3, (count, WORDS_A_ROW)) % WORDS
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    return {"text": texts, "label": ((words % 2).mean(axis=1) > 0.58).astype("float32")}


def _text_model(keras):
    layers = keras.layers
    vocabulary = [f"w{word}" for word in range(WORDS)]
    model = keras.Sequential(
        [
            keras.Input((), dtype="string", name="text"),
            layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=WORDS_A_ROW),
            layers.Embedding(WORDS + 2, 16),
            layers.GlobalAveragePooling1D(),
            layers.Dense(16, activation="relu"),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    return model, keras.optimizers.SGD(0.1, momentum=0.9), "binary_crossentropy"


def _image_rows(generator, count):
    from PIL import Image

    labels, images = generator.integers(3, size=count), []
    for label in labels:
        pixels = generator.integers(200, size=(PIXELS, PIXELS, 3), dtype="uint8")
        pixels[..., label] += generator.integers(40, dtype="uint8")
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
        images.append(encoded.getvalue())
    return {"image": images, "label": labels}


def _image_model(keras):
    import tensorflow as tf

    def decode(files):
        pixels = tf.map_fn(
            lambda file: tf.io.decode_jpeg(file, channels=3), files, fn_output_signature=tf.uint8
        )
        return tf.cast(tf.reshape(pixels, (-1, PIXELS, PIXELS, 3)), tf.float32) / 128 - 1

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((), dtype="string", name="image"),
            layers.Lambda(decode, output_shape=(PIXELS, PIXELS, 3)),
            layers.Conv2D(8, 3, strides=2, activation="relu"),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    return model, keras.optimizers.SGD(0.02, momentum=0.9), "sparse_categorical_crossentropy"


WIDE = Workload(["features"], _wide_rows, _wide_model)
RECOMMENDER = Workload(["user", "item"], _rating_rows, _recommender)
TEXT = Workload(["text"], _text_rows, _text_model)
IMAGES = Workload(["image"], _image_rows, _image_model)
