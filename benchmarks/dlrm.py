"""A click model in the shape of DLRM, and made-up rows for it: 13 numbers and 26 ids."""

import numpy as np

NUMBERS, COLUMNS, WIDTH, BATCH = 13, 26, 32, 4096
BELOW, ABOVE = (64,), (128, 64)  # the hidden layers on each side of the interaction
_SCATTERING = 1_000_003  # a prime, so that frequent ids are no neighbours in a table


def clicks(steps, table_rows, seed=0):
    """The frequency of a column's n-th most common id is proportional to 1 / n."""
    generator = np.random.default_rng(seed)
    rows, ids = steps * BATCH, table_rows // COLUMNS
    x = {"numbers": generator.standard_normal((rows, NUMBERS), dtype="float32")}
    for column in range(COLUMNS):
        ranks = np.exp(generator.uniform(0, np.log(ids + 1), rows)).astype("int64") - 1
        x[f"id_{column}"] = (ranks * _SCATTERING + column) % ids
    odds = x["numbers"][:, 0] + x["id_0"] % 2 - x["id_1"] % 2
    return x, (generator.logistic(size=rows) < odds).astype("float32")[:, None]


def model(keras, table_rows, *, is_dynamic=False, optimizer=None, **compiling):
    import tensorflow as tf

    def table(column):
        if is_dynamic:
            from orcalike.layers import DynamicEmbedding

            return DynamicEmbedding(WIDTH, name=f"table_{column}")
        return keras.layers.Embedding(table_rows // COLUMNS, WIDTH, name=f"table_{column}")

    def dense(x, sizes):
        for size in sizes:
            x = keras.layers.Dense(size, "relu")(x)
        return x

    class Interaction(keras.layers.Layer):
        """The dot product of each pair of vectors. Each pair comes twice, which is no slower."""

        def call(self, vectors):
            stacked = tf.stack(vectors, axis=1)
            products = tf.matmul(stacked, stacked, transpose_b=True)
            return tf.reshape(products, [-1, len(vectors) ** 2])

    inputs = {"numbers": keras.Input((NUMBERS,), name="numbers")}
    vectors = [dense(inputs["numbers"], [*BELOW, WIDTH])]
    for column in range(COLUMNS):
        ids = inputs[f"id_{column}"] = keras.Input((), dtype="int64", name=f"id_{column}")
        vectors.append(table(column)(ids))
    joined = keras.layers.Concatenate()([vectors[0], Interaction()(vectors)])
    result = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(dense(joined, ABOVE)))
    result.compile(optimizer or keras.optimizers.Adagrad(0.05), "binary_crossentropy", **compiling)
    return result
