"""Trains a spam filter on the SMS Spam Collection, from the raw file to `predicted_label`.

Usage: python tutorials/spam.py PATH

PATH is the collection as a CSV file with the label in column `v1` and the text in `v2`. Tiago A.
Almeida and José María Gómez Hidalgo gathered and labelled it (UCI Machine Learning Repository).
"""

import csv
import os
import sys
import zlib

import keras
import tensorflow as tf
from pyspark.sql import functions as F

import orcalike

ENCODING = "ISO-8859-1"
FOLDS = 5  # a fifth is held out, chosen by the text's checksum so that copies stay together


def model_creator(config):
    """`fit` learns the vocabulary, which is then saved with the model."""
    model = keras.Sequential(
        [
            keras.Input((1,), dtype="string"),
            keras.layers.TextVectorization(3000, output_mode="multi_hot", pad_to_max_tokens=True),
            keras.layers.Dense(16, activation="relu"),
            keras.layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    return model


def from_dataframe(path):
    df = orcalike.init().spark.read.csv(
        path, header=True, encoding=ENCODING, escape='"', multiLine=True
    )
    held_out = F.crc32("v2") % FOLDS == 0
    train, test = df.where(~held_out), df.where(held_out)

    est = orcalike.Estimator.from_keras(
        model_creator, classes=["ham", "spam"], num_workers=2, seed=0
    )
    est.fit(train, epochs=3, batch_size=64, feature_cols="v2", label_cols="v1")
    scored = est.predict(test).select("v1", "predicted_label", "prediction", "v2").cache()
    scored.show(5, truncate=60)
    accuracy = scored.where("v1 = predicted_label").count() / scored.count()
    scored.unpersist()
    return accuracy


def data_creator(config, batch_size):
    """Runs on the workers, and returns the whole dataset; orcalike splits each batch."""
    with open(config["path"], encoding=ENCODING, newline="") as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if (zlib.crc32(row["v2"].encode()) % FOLDS == 0) == config["held_out"]
        ]
    texts = [[row["v2"]] for row in rows]
    labels = [int(row["v1"] == "spam") for row in rows]
    return tf.data.Dataset.from_tensor_slices((texts, labels)).shuffle(len(rows)).batch(batch_size)


def from_creator(path):
    """The same model without Spark."""
    est = orcalike.Estimator.from_keras(model_creator, config={"path": path}, num_workers=2, seed=0)
    est.fit(data_creator, epochs=3, batch_size=64, data_config={"held_out": False})
    return est.evaluate(data_creator, data_config={"held_out": True})["accuracy"]


def main(path):
    path = os.path.abspath(path)
    scores = from_dataframe(path), from_creator(path)
    print("Held-out accuracy: {:.1%} from a DataFrame, {:.1%} from a creator".format(*scores))
    return scores


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
