"""Class names and missing values."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    regressor,
    smooth_classifier,
)
from tensorflow.python.tools.saved_model_utils import get_meta_graph_def

import orcalike

pytestmark = pytest.mark.low_priority

layers = keras.layers
X, Y = classified_rows(40)
NAMES = ["spam", "ham", "eggs"]
FIT = {"epochs": 2, "batch_size": 16, "verbose": 0}


def test_mistakes_with_classes_and_fills_name_the_values():
    table = pd.DataFrame({"features": list(X), "label": np.array(NAMES)[Y]})
    data, argument = orcalike.DataError, orcalike.ArgumentError
    for options, fit_options, kind, message in [
        ({}, {}, data, r"`classes=\[...\]`.* 40 rows hold the values 'eggs', 'ham', 'spam'"),
        ({"classes": ["spam", "Ham", "x"]}, {}, data, "the values 'eggs', 'ham', but `classes`"),
        ({"classes": NAMES[:2]}, {}, orcalike.ModelError, "2 names.*End the model with 2 units"),
        ({"classes": set(NAMES)}, {}, argument, "must be a list of two or more"),
        ({"classes": NAMES}, {"class_weight": {"Ham": 2}}, argument, "has the key 'Ham'"),
        ({"fill_nulls": {"feature": 0}}, {}, data, "`fill_nulls` does not exist. Did you mean"),
        ({"fill_nulls": {"features": ""}}, {}, argument, "Give it a number"),
    ]:
        with pytest.raises(kind, match=message):
            estimator(smooth_classifier, **options).fit(table, **fit_options)


def linear(config):
    model = keras.Sequential([keras.Input((config["inputs"],)), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_an_export_takes_columns_of_any_name(tmp_path):
    names = [
        "sepal length",
        "_c0",
        "größe",
        "class",
        "self",
        "a.b",
        "a_b",
        "Age",
        "age",
        "年",
        "月",
    ]
    table = pd.DataFrame(classified_rows(5, len(names))[0], columns=names)
    est = estimator(linear, config={"inputs": len(names)})
    est.fit(table.assign(label=0.0), 0, feature_cols=names, verbose=0)
    with pytest.warns(orcalike.OrcalikeWarning, match="'größe'.*'class'.* 'gr__e'.*'class_1'"):
        est.export(tmp_path)
    expected = pytest.approx(est.predict(table)["prediction"].tolist(), abs=1e-6)
    columns, loaded = (
        {name: table[name].to_numpy() for name in names},
        tf.saved_model.load(tmp_path),
    )
    assert loaded.serve(columns)["prediction"].numpy().tolist() == expected

    renamed = {
        "größe": "gr__e",
        "class": "class_1",
        "self": "self_1",
        "a.b": "a_b_1",
        "age": "age_1",
    }
    renamed |= {"年": "arg__", "月": "arg___1"}
    keywords = {renamed.get(name, name): tf.constant(x) for name, x in columns.items()}
    assert (
        loaded.signatures["serving_default"](**keywords)["prediction"].numpy().tolist() == expected
    )

    signature = get_meta_graph_def(str(tmp_path), "serve").signature_def["serving_default"]
    with tf.compat.v1.Session(graph=tf.Graph()) as session:  # as TensorFlow Serving runs it
        tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        feed = {signature.inputs[name].name: values for name, values in columns.items()}
        assert session.run(signature.outputs["prediction"].name, feed).tolist() == expected


@pytest.mark.parametrize(
    ("units", "activation", "loss"),
    [
        (1, "sigmoid", "binary_crossentropy"),
        (1, None, keras.losses.BinaryCrossentropy(from_logits=True)),
        (3, None, keras.losses.SparseCategoricalCrossentropy(from_logits=True)),
        (3, "softmax", "categorical_crossentropy"),
    ],
    ids=["sigmoid", "logit", "sparse", "one-hot"],
)
def test_names_train_like_numbers_and_come_back(units, activation, loss):
    def creator(config):
        model = keras.Sequential([keras.Input((4,)), layers.Dense(units, activation)])
        model.compile("sgd", loss, metrics=["accuracy"])
        return model

    names = NAMES[: max(units, 2)]
    numbers = Y % len(names)
    table = pd.DataFrame({"features": list(X), "label": np.array(names)[numbers]})
    est, numbered = estimator(creator, classes=names), estimator(creator)
    labels = np.eye(3)[numbers] if activation == "softmax" else numbers
    history = est.fit(table, class_weight={"ham": 3.0}, **FIT)
    assert_same_logs(history, numbered.fit((X, labels), class_weight={1: 3.0}, **FIT))
    assert_same_weights(est, numbered, 0)

    outputs = numbered.predict(X)
    best = outputs.argmax(1) if units > 1 else outputs[:, 0] > (0.5 if activation else 0)
    assert est.predict(table)["predicted_label"].tolist() == [names[int(n)] for n in best]
    assert len(set(best)) > 1


def test_nulls_are_filled_before_a_transform_that_replaces_the_column():
    def lengths(batch):
        return {"features": [[len(text)] * 4 for text in batch["features"]]}

    est = estimator(regressor, transform=lengths, fill_nulls={"features": "abc"})
    first, second = est.predict(pd.DataFrame({"features": [None, "xyz"]}))["prediction"]
    assert first == second != 0
