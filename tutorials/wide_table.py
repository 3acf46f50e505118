"""Regression on a table of 69 numeric columns of very different scales.

Usage: python tutorials/wide_table.py [ROWS]

The table is synthetic, and noise alone gives an error of 0.1.
"""

import sys

import keras
from pyspark.sql import functions as F

import orcalike

FEATURES = [f"f{number}" for number in range(69)]


def wide_table(spark, rows):
    columns = [(F.randn(n) * 10 ** (n % 4)).cast("float").alias(x) for n, x in enumerate(FEATURES)]
    df = spark.range(rows, numPartitions=4).select("id", *columns)
    return df.withColumn("y", F.expr("f0 + abs(f1) / 10 - f2 / 100") + 0.1 * F.randn(99))


def model_creator(config):
    model = keras.Sequential(
        [
            keras.Input((len(FEATURES),)),  # the columns are joined in the order given
            keras.layers.Normalization(),  # `fit` adapts it
            keras.layers.Dense(100, activation="relu"),
            keras.layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(0.005), "mse", metrics=["root_mean_squared_error"])
    return model


def main(rows=200_000):
    est = orcalike.Estimator.from_keras(model_creator, num_workers=2, seed=0)
    df = wide_table(orcalike.init().spark, int(rows))
    history = est.fit(
        df.where("id % 10 != 0"),
        epochs=20,
        batch_size=1024,
        feature_cols=FEATURES,
        label_cols="y",
        validation_data=df.where("id % 10 = 0"),
        callbacks=[keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)],
    )
    return min(history["val_root_mean_squared_error"])


if __name__ == "__main__":
    main(*sys.argv[1:2])
