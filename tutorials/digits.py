"""Trains a digit classifier from a Spark DataFrame on two workers, and saves it.

Usage: python tutorials/digits.py [OUTPUT.keras]
"""

import sys

import pandas as pd
from pyspark.sql import functions as F
from sklearn.datasets import load_digits

import orcalike


def model_creator(config):
    import keras  # here, so that orcalike loads TensorFlow first, without its start-up notices

    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),  # the column's 64 values are reshaped to fit
            keras.layers.Rescaling(1 / 16),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(config["learning_rate"]),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def main(output="outputs/digits.keras"):
    spark = orcalike.init().spark
    digits = load_digits()
    df = spark.createDataFrame(
        pd.DataFrame(
            {"id": range(len(digits.data)), "pixels": list(digits.data), "digit": digits.target}
        )
    )
    train, test = df.where("id % 5 != 0"), df.where("id % 5 = 0")

    est = orcalike.Estimator.from_keras(
        model_creator, config={"learning_rate": 0.01}, num_workers=2, seed=0
    )
    est.fit(train, epochs=10, batch_size=64, feature_cols="pixels", label_cols="digit")
    accuracy = est.evaluate(test)["accuracy"]
    print(f"Accuracy on held-out rows: {accuracy:.1%}")

    est.predict(test).select(
        "id",
        "digit",
        F.expr("array_position(prediction, array_max(prediction)) - 1").alias("predicted"),
        F.round(F.array_max("prediction"), 3).alias("confidence"),
    ).show(8)

    est.save(output)
    import keras

    model = keras.models.load_model(output)
    guess = model.predict(digits.images[:1, ..., None], verbose=0).argmax()
    print(f"Saved {output}. Plain Keras opens it, and reads the first image as {guess}.")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
