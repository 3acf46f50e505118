"""Trains a spam filter on the SMS Spam Collection: once from a DataFrame, once from a creator.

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
    text = keras.Input((1,), dtype="string", name="text")
    words = keras.layers.TextVectorization(
        vocabulary=config["vocabulary"], output_mode="multi_hot"
    )(text)
    hidden = keras.layers.Dense(16, activation="relu")(words)
    model = keras.Model(text, keras.layers.Dense(1, activation="sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    return model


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


def common_words(df, most=3000):
    cleaned = F.regexp_replace(F.lower("text"), r"\p{Punct}", "")
    words = df.select(F.explode(F.split(cleaned, r"\s+")).alias("word")).where("word != ''")
    counts = words.groupBy("word").count().orderBy(F.desc("count"), "word")
    return [row.word for row in counts.take(most)]


def main(path):
    path = os.path.abspath(path)
    spark = orcalike.init().spark
    raw = spark.read.csv(path, header=True, encoding=ENCODING, escape='"')
    df = raw.select(F.col("v2").alias("text"), (F.col("v1") == "spam").cast("int").alias("label"))
    held_out = F.crc32("text") % FOLDS == 0
    train, test = df.where(~held_out), df.where(held_out)
    config = {"vocabulary": common_words(train), "path": path}

    print("From a DataFrame")
    est = orcalike.Estimator.from_keras(model_creator, config=config, num_workers=2, seed=0)
    est.fit(train, epochs=3, batch_size=64)
    from_dataframe = est.evaluate(test)["accuracy"]
    est.predict(test).show(5, truncate=60)

    print("From a data creator")
    est = orcalike.Estimator.from_keras(model_creator, config=config, num_workers=2, seed=0)
    est.fit(data_creator, epochs=3, batch_size=64, data_config={"held_out": False})
    from_creator = est.evaluate(data_creator, data_config={"held_out": True})["accuracy"]

    print(f"Held-out accuracy: {from_dataframe:.1%} (DataFrame), {from_creator:.1%} (creator)")
    return from_dataframe, from_creator


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
