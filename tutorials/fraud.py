"""Takes raw payments to a served decision, of which 80% or more should be fraud.

Usage: python tutorials/fraud.py [FOLDER]

The table is synthetic. About 1% of its payments are fraud, mostly large ones far from home.
"""

import sys

import keras
import tensorflow as tf
from pyspark.sql import functions as F

import orcalike

NUMBERS = ["log_amount", "distance", "account_age"]
MOST_SHOPS = 50
PRECISION = 0.8


def payments(spark, rows=100_000):
    df = spark.range(rows, numPartitions=2).select(
        "id",
        (3 + F.randn(1)).alias("log_amount"),
        (F.abs(F.randn(2)) * 100).alias("distance"),
        (F.rand(3) * 3000).cast("int").alias("account_age"),
        (F.rand(4) * 20).cast("int").alias("shop"),
    )
    risk = F.expr("2 * log_amount + distance / 40 - account_age / 3000 + if(shop < 3, 2, 0)")
    return df.withColumns(
        {
            "verdict": F.when(risk + F.randn(5) * 0.7 > 14.5, "fraud").otherwise("fine"),
            "account_age": F.when(F.rand(6) > 0.1, F.col("account_age")),
            "shop": F.when(F.rand(7) > 0.02, F.format_string("shop %d", "shop")),
        }
    )


def model_creator(config):
    layers = keras.layers
    numbers = keras.Input((len(NUMBERS),), name="numbers")
    shop = keras.Input((), dtype="string", name="shop")
    shop_vector = layers.Embedding(MOST_SHOPS, 4)(layers.StringLookup(max_tokens=MOST_SHOPS)(shop))
    joined = layers.Concatenate()([layers.Normalization()(numbers), shop_vector])
    hidden = layers.Dense(16, activation="relu")(joined)
    model = keras.Model([numbers, shop], layers.Dense(1, activation="sigmoid", name="risk")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    return model


def precision_and_recall(scored):
    is_flagged = F.col("predicted_label") == "fraud"
    is_fraud = F.col("verdict") == "fraud"
    counts = map(F.count_if, [is_flagged & is_fraud, is_flagged, is_fraud])
    caught, flagged, frauds = scored.select(*counts).first()
    return caught / flagged, caught / frauds


def main(folder="outputs/fraud/1"):
    est = orcalike.Estimator.from_keras(
        model_creator,
        classes=["fine", "fraud"],
        fill_nulls={"account_age": "median", "shop": ""},
        num_workers=2,
        seed=0,
    )
    df = payments(orcalike.init().spark)
    train = df.where("id % 5 < 3")
    validation = df.where("id % 5 = 3")
    test = df.where("id % 5 = 4")
    columns = {"feature_cols": [NUMBERS, "shop"], "label_cols": "verdict"}
    est.fit(train, epochs=4, batch_size=1024, class_weight="balanced", **columns)

    # Balanced classes make the model flag far too much at the usual threshold.
    report = "With a threshold of {:.3f}, the precision is {:.0%} and the recall {:.0%}"
    before = precision_and_recall(est.predict(test))
    print(report.format(est.threshold, *before))
    est.tune_threshold(validation, min_precision=PRECISION)
    after = precision_and_recall(est.predict(test))
    print(report.format(est.threshold, *after))

    est.summary()
    print("The payments that the model gets most wrong:")
    est.losses(validation).orderBy(F.desc("loss")).show(3)

    est.export(folder)
    served = tf.saved_model.load(folder)
    answer = served.signatures["serving_default"](
        log_amount=tf.constant([3.0, 7.0]),
        distance=tf.constant([20.0, 250.0]),
        account_age=tf.constant([900.0, float("nan")]),
        shop=tf.constant(["shop 7", "shop 1"]),
    )
    print("The exported model says:", *answer["predicted_label"].numpy().astype(str))
    return before, after


if __name__ == "__main__":
    main(*sys.argv[1:2])
