"""A model with every layer that can be adapted, its data, and Keras's own result."""

import keras
import numpy as np
import pandas as pd

ROWS = 6000


def raw_table():
    generator = np.random.default_rng(0)
    words = np.array([f"w{n}" for n in range(40)] + ["Éa", "b!"])
    return pd.DataFrame(
        {
            "amount": np.sort(generator.lognormal(3, 1, ROWS)).astype("float32"),
            "pair": list(generator.normal([1e4, 0], [1, 9], (ROWS, 2)).astype("float32")),
            "site": [f"s{n}" for n in generator.integers(3000, size=ROWS)],  # full of ties
            "code": generator.integers(-5, 50, ROWS),
            "text": [
                " ".join(generator.choice(words, n)) for n in generator.integers(6, size=ROWS)
            ],
            "label": generator.random(ROWS),
        }
    )


TABLE = raw_table()


def preprocessing(keras=keras):
    layers = keras.layers
    return {
        "pair": layers.Normalization(name="scale"),
        "amount": layers.Discretization(num_bins=8, name="bins"),
        "site": layers.StringLookup(max_tokens=1500, name="sites"),
        "code": layers.IntegerLookup(
            max_tokens=30, output_mode="one_hot", pad_to_max_tokens=True, name="codes"
        ),
        "text": layers.TextVectorization(
            max_tokens=60, output_mode="tf_idf", pad_to_max_tokens=True, name="words"
        ),
    }


def every_layer(config, keras=keras):
    layers, own = keras.layers, preprocessing(keras)
    shapes = {"pair": (2,), "text": ()}
    dtypes = {"site": "string", "code": "int64", "text": "string"}
    inputs = {n: keras.Input(shapes.get(n, (1,)), dtype=dtypes.get(n), name=n) for n in own}
    seen = {name: layer(inputs[name]) for name, layer in own.items()}
    parts = [
        seen["pair"],
        layers.Flatten()(layers.Embedding(8, 2)(seen["amount"])),
        layers.Flatten()(layers.Embedding(1500, 2)(seen["site"])),
        seen["code"],
        layers.Normalization(name="chained")(seen["text"]),
    ]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(parts)))
    model.compile("sgd", "mse")
    return model


def assert_adapted_like_keras(model, table, keras=keras):
    plain = preprocessing(keras)
    for column, layer in plain.items():
        layer.adapt(np.stack(table[column]) if column == "pair" else table[[column]].to_numpy())
    chained = keras.layers.Normalization(name="chained")
    chained.adapt(np.array(plain["text"](table[["text"]].to_numpy()), "float64"))
    pairs = np.stack(table["pair"]).astype("float64")  # Keras's own sums are float32

    for name in ("site", "code", "text"):
        assert model.get_layer(plain[name].name).get_vocabulary() == plain[name].get_vocabulary()
    texts = table[["text"]].to_numpy()[:50]
    np.testing.assert_allclose(model.get_layer("words")(texts), plain["text"](texts), rtol=1e-5)
    for name, mean, variance in (
        ("scale", pairs.mean(0), pairs.var(0)),
        ("chained", chained.mean[0], chained.variance[0]),
    ):
        np.testing.assert_allclose(model.get_layer(name).mean[0], mean, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(model.get_layer(name).variance[0], variance, rtol=1e-4)
    np.testing.assert_allclose(model.get_layer("scale").mean, plain["pair"].mean, 1e-5, 1e-5)
    ranks = [
        np.searchsorted(np.sort(table["amount"]), layer.bin_boundaries) / len(table)
        for layer in (model.get_layer("bins"), plain["amount"])
    ]
    np.testing.assert_allclose(*ranks, atol=plain["amount"].epsilon)
