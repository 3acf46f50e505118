"""A model on raw columns with missing values, and what plain Keras makes of new rows."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from support import estimator

SCHEMA = "id long, site string, visits long, amount double"
# Missing values in each column, and a site and a number of visits that training has not seen.
NEW_ROWS = [
    (0, "a", 1, 2.5),
    (1, None, 2, 30.0),
    (2, "never seen", None, 0.5),
    (3, "b", 999, None),
    (4, None, None, None),
    (5, "c", 0, float("nan")),
]
NEW = pd.DataFrame(NEW_ROWS, columns=["id", "site", "visits", "amount"])
FILLS = {"site": "", "visits": -1, "amount": 1.0}
ARGUMENTS = ["site", "visits", "amount"]


def training_table(rows=120):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": range(rows),
            "amount": generator.lognormal(1, 1, rows),
            "visits": generator.integers(4, size=rows),
            "site": generator.choice(["a", "b", "c", None], rows),
        }
    )
    return table.assign(sale=(table["amount"] > 3) | (table["site"] == "a"))


def creator(config):
    class Doubling(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def softsign(x):
        return x / (1 + keras.ops.abs(x))

    kinds = {"log_amount": "float32", "visits": "int64", "site": "string"}
    inputs = {name: keras.Input((1,), dtype=kind, name=name) for name, kind in kinds.items()}
    one_hot = {"max_tokens": 6, "output_mode": "one_hot", "pad_to_max_tokens": True}
    parts = [
        Doubling()(keras.layers.Normalization()(inputs["log_amount"])),
        keras.layers.IntegerLookup(**one_hot)(inputs["visits"]),
        keras.layers.StringLookup(**one_hot)(inputs["site"]),
    ]
    hidden = keras.layers.Dense(4, softsign)(keras.layers.concatenate(parts))
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    return model


def transform(batch):
    made = {"log_amount": np.log(batch["amount"])}
    return made | ({"label": np.where(batch["sale"], "yes", "no")} if "sale" in batch else {})


def trained(**options):
    est = estimator(
        creator, classes=["no", "yes"], fill_nulls=FILLS, transform=transform, **options
    )
    est.fit(training_table(), 3, 20, feature_cols=["site", "visits", "log_amount"], verbose=0)
    return est


def by_plain_keras(est):
    rows = NEW.fillna(FILLS)
    x = {
        "site": rows[["site"]].to_numpy().tolist(),
        "visits": rows[["visits"]].to_numpy("int64"),
        "log_amount": np.log(rows[["amount"]].to_numpy()).astype("float32"),
    }
    return est.get_model()({name: tf.constant(x[name]) for name in x}).numpy()[:, 0]


def assert_scored(result, expected):
    result = pd.DataFrame(result)
    np.testing.assert_allclose(result["prediction"], expected, atol=1e-5, rtol=0)
    assert list(result["predicted_label"]) == ["yes" if p > 0.5 else "no" for p in expected]
