"""Class names, missing values and a transform, from `fit` to a served model."""

import io
import json
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray.data
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    frame,
    regressor,
)

import orcalike
from orcalike.io.listing import list_files

layers = keras.layers
X, Y = classified_rows(40)
NAMES = ["spam", "ham", "eggs"]
FIT = {"epochs": 2, "batch_size": 16, "verbose": 0}


def clicks(config):
    numbers = keras.Input((4,), name="numbers")
    site = keras.Input((), dtype="string", name="site")
    ids = keras.Input((None,), dtype="int64", name="ids")
    parts = [
        layers.Normalization()(numbers),
        layers.Embedding(9, 2)(layers.StringLookup(max_tokens=9)(site)),
        layers.GlobalAveragePooling1D()(layers.Embedding(9, 2)(ids)),
    ]
    score = layers.Dense(1, "sigmoid")(layers.Concatenate()(parts))
    model = keras.Model([numbers, site, ids], score)
    model.compile("adam", "binary_crossentropy")
    return model


SERVE = """
import json, sys
sys.modules.update(dict.fromkeys(["orcalike", "ray", "pyspark", "raydp"]))
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

# By the names in the file, as TensorFlow Serving does.
saved = SavedModel.FromString(open(sys.argv[1] + "/saved_model.pb", "rb").read())
signature = saved.meta_graphs[0].signature_def["serving_default"]
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1])
    feeds = {signature.inputs[name].name: rows for name, rows in json.load(sys.stdin).items()}
    results = session.run({name: info.name for name, info in signature.outputs.items()}, feeds)
print(json.dumps({name: rows.tolist() for name, rows in results.items()}, default=bytes.decode))
"""


@pytest.mark.slow
def test_nulls_are_filled_alike_in_every_call_and_in_the_served_model(spark, tmp_path):
    schema = "Age long, `page.views` double, pair array<float>, site string, ids array<long>"
    rows = [
        (
            None if n % 3 == 0 else n,
            [None, float("nan"), n / 2, 7.0][n % 4],
            [float(X[n, 0]), None if n % 5 == 0 else 1.0],
            [None, "a", "b"][n % 3],
            list(range(1, 2 + n % 4)),
            ["no", "yes"][n % 2],
        )
        for n in range(40)
    ]
    df = spark.createDataFrame(rows, schema + ", label string")
    fills = {"Age": 30.5, "page.views": -1, "pair": 0, "site": ""}
    by_hand = df.toPandas().fillna({"Age": 30.5, "page.views": -1, "site": ""})
    by_hand["pair"] = [np.nan_to_num(np.array(pair, float)) for pair in by_hand["pair"]]
    columns = [["page.views", "pair", "Age"], "site", "ids"]
    est = estimator(clicks, classes=["no", "yes"], fill_nulls=fills)
    filled = estimator(clicks, classes=["no", "yes"])
    est.fit(df, feature_cols=columns, **FIT)
    filled.fit(by_hand, feature_cols=columns, **FIT)
    assert_same_weights(est, filled, 1e-6)
    assert_same_logs(est.evaluate(df, verbose=0), filled.evaluate(by_hand, verbose=0))

    est.save(tmp_path / "model.keras")
    loaded = orcalike.Estimator.load(tmp_path / "model.keras", num_workers=2)
    result = loaded.predict(df.select(*(f"`{name}`" for name in df.columns[::-1]))).collect()
    expected = filled.predict(by_hand)
    np.testing.assert_allclose(
        [row.prediction for row in result], expected["prediction"], atol=1e-6
    )
    assert [row.predicted_label for row in result] == expected["predicted_label"].tolist()
    assert repr([row[5::-1] for row in result]) == repr([tuple(row) for row in df.collect()])

    nan = float("nan")
    new = {
        "Age": [nan, 3, 50],
        "page.views": [1, nan, 0],
        "pair": [[nan, 1], [0, 2], [1, 1]],
        "site": ["never seen", "", "b"],
        "ids": [[1, 2], [3, 4], [8, 8]],
    }
    for _ in range(2):  # the second replaces the first
        loaded.export(tmp_path / "served" / "1")
    command = [sys.executable, "-c", SERVE, tmp_path / "served" / "1"]
    output = subprocess.check_output(command, input=json.dumps(new), text=True, timeout=120)
    served, expected = json.loads(output), est.predict(pd.DataFrame(new))
    assert set(served) == {"prediction", "predicted_label"}
    np.testing.assert_allclose(served["prediction"], expected["prediction"], atol=1e-5)
    assert served["predicted_label"] == expected["predicted_label"].tolist()
    assert [path.name for path in (tmp_path / "served").iterdir()] == ["1"]
    with pytest.raises(orcalike.StorageError, match="holds '1', and an export would replace"):
        loaded.export(tmp_path / "served")


def encode(row):
    np.save(buffer := io.BytesIO(), row)
    return buffer.getvalue()


def decode(batch):
    return {"features": np.stack([np.load(io.BytesIO(content)) for content in batch["file"]])}


def test_a_transform_runs_as_the_rows_are_read(spark, tmp_path):
    def strict_decode(batch):
        assert len(batch["file"]) <= 7 or "unused" not in dict.keys(batch)
        return decode(batch)

    table = pd.DataFrame({"file": list(map(encode, X)), "unused": "x", "label": Y})
    df = frame(spark, **table)
    est, decoded = estimator(regressor, transform=strict_decode), estimator(regressor)
    assert_same_logs(
        est.fit(df, validation_data=table, **FIT),
        decoded.fit((X, Y), validation_data=(X, Y), **FIT),
    )
    assert_same_weights(est, decoded, 0)

    est.save(tmp_path / "model.keras")
    with pytest.raises(orcalike.ArgumentError, match=r"load\(path, transform=strict_decode\)"):
        orcalike.Estimator.load(tmp_path / "model.keras")
    loaded = orcalike.Estimator.load(tmp_path / "model.keras", transform=decode)
    for result in (
        loaded.predict(df).toPandas(),
        loaded.predict(table),
        loaded.predict(ray.data.from_arrow(pa.table(table))).to_pandas(),
    ):
        assert list(result) == ["file", "unused", "label", "prediction"]
        np.testing.assert_allclose(result["prediction"], decoded.predict(X)[:, 0], atol=1e-6)
    with pytest.warns(orcalike.OrcalikeWarning, match="`decode` is Python.*send 'features'"):
        loaded.export("memory://served/1")
    assert any(str(file).endswith("1/saved_model.pb") for file in list_files("memory://served/1"))


def test_a_transform_that_drops_rows_or_fails_on_a_late_one():
    table = pd.DataFrame({"file": [*map(encode, X[:-1]), b"broken"], "label": Y})
    with pytest.raises(orcalike.DataError, match="got 7 rows, and returned 6 for 'features'"):
        estimator(regressor, transform=lambda batch: {"features": batch["label"][1:]}).fit(table)
    with pytest.raises(orcalike.UserCodeError, match=r"(?s)Worker \d raised ValueError.*in decode"):
        estimator(regressor, transform=decode).fit(table, **FIT)
