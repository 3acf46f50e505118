"""Predicts clicks from a raw table with numbers, categories and nulls, and exports the model.

Usage: python tutorials/clicks.py [FOLDER]

The table is synthetic: a click is likelier for the young, on some sites, and on a phone.
"""

import sys

import keras
import tensorflow as tf
from pyspark.sql import functions as F

import orcalike

NUMBERS, CATEGORIES = ["age", "income"], ["site", "device"]
MOST_TERMS = 100


def impressions(spark, rows=20_000):
    df = spark.range(rows, numPartitions=2).select(
        "id",
        (18 + F.rand(1) * 60).cast("int").alias("age"),
        F.exp(10 + F.randn(2)).alias("income"),
        (F.rand(3) * 40).cast("int").alias("site"),
        F.when(F.rand(4) < 0.6, "phone").otherwise("desktop").alias("device"),
    )
    interest = F.expr("(45 - age) / 10 + 2 * (site % 3 - 1) + if(device = 'phone', 1, -2)")
    return df.withColumns(
        {
            "outcome": F.when(interest + F.randn(5) > 0, "click").otherwise("skip"),
            "age": F.when(F.rand(6) > 0.1, F.col("age")),
            "site": F.when(F.rand(7) > 0.05, F.format_string("site%d.example", "site")),
        }
    )


def model_creator(config):
    layers = keras.layers
    numbers = keras.Input((len(NUMBERS),), name="numbers")
    categories = [keras.Input((), dtype="string", name=name) for name in CATEGORIES]
    parts = [layers.Normalization()(numbers)] + [
        layers.Embedding(MOST_TERMS, 4)(layers.StringLookup(max_tokens=MOST_TERMS)(category))
        for category in categories
    ]
    hidden = layers.Dense(32, activation="relu")(layers.Concatenate()(parts))
    model = keras.Model([numbers, *categories], layers.Dense(1, activation="sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    return model


def main(folder="outputs/clicks/1"):
    est = orcalike.Estimator.from_keras(
        model_creator,
        classes=["skip", "click"],
        fill_nulls={"age": 45, "site": ""},
        num_workers=2,
        seed=0,
    )
    df = impressions(orcalike.init().spark)
    train, test = df.where("id % 5 != 0"), df.where("id % 5 = 0")
    est.fit(
        train, epochs=3, batch_size=512, feature_cols=[NUMBERS, *CATEGORIES], label_cols="outcome"
    )
    accuracy = est.evaluate(test)["accuracy"]
    est.predict(test).show(5)

    est.export(folder)
    served = tf.saved_model.load(folder)
    answer = served.signatures["serving_default"](
        age=tf.constant([float("nan")]),
        income=tf.constant([30_000.0]),
        site=tf.constant(["site2.example"]),
        device=tf.constant(["phone"]),
    )
    print("The exported model says:", answer["predicted_label"][0].numpy().decode())
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
