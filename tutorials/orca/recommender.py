"""A recommender in BigDL Orca's style, from XShards and then from a Spark DataFrame.

Usage: python tutorials/orca/recommender.py [FOLDER]

The ratings are synthetic: each user likes the films of one genre.
"""

import os
import sys

import numpy as np
import pandas as pd
import tensorflow as tf

import orcalike.compat.data.pandas
from orcalike.compat import init_orca_context, stop_orca_context
from orcalike.compat.data.transformer import StringIndexer
from orcalike.compat.learn.tf2 import Estimator

COLUMNS = {"feature_cols": ["user", "item"], "label_cols": ["label"]}


def write_ratings(folder, rows=4000):
    os.makedirs(folder, exist_ok=True)
    for part in range(2):
        user, item = np.random.default_rng(part).integers(40, size=(2, rows))
        names = {"user": [f"u{n}" for n in user], "item": [f"film {n}" for n in item]}
        ratings = pd.DataFrame({**names, "label": (user % 3 == item % 3).astype(int)})
        ratings.to_csv(os.path.join(folder, f"ratings-{part}.csv"), index=False)


def model_creator(config):
    layers = tf.keras.layers
    user, item = (tf.keras.Input(shape=(), dtype="int32") for _ in range(2))
    users = layers.Embedding(config["users"] + 1, 8)(user)
    items = layers.Embedding(config["items"] + 1, 8)(item)
    hidden = layers.Dense(16, activation="relu")(tf.concat([users * items, users, items], axis=1))
    model = tf.keras.Model([user, item], layers.Dense(1, activation="sigmoid")(hidden))
    model.compile(tf.keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    return model


def split(frame):
    return frame[frame.index % 5 != 0], frame[frame.index % 5 == 0]


def main(folder="outputs/ratings"):
    write_ratings(folder)
    indexer = StringIndexer(["user", "item"])
    ratings = indexer.fit_transform(orcalike.compat.data.pandas.read_csv(folder))
    users, items = (len(index.to_dict()) for index in indexer.indices)
    train, test = ratings.transform_shard(split).split()

    accuracies = []
    for data, held_out in ((train, test), (train.to_spark_df(), test.to_spark_df())):
        est = Estimator.from_keras(
            model_creator=model_creator, config={"users": users, "items": items}, workers_per_node=2
        )
        est.fit(data, epochs=4, batch_size=128, steps_per_epoch=len(train) // 128, **COLUMNS)
        accuracies.append(est.evaluate(held_out, batch_size=128, **COLUMNS)["validation_accuracy"])
    est.predict(held_out, feature_cols=COLUMNS["feature_cols"]).show(5)
    return accuracies


if __name__ == "__main__":
    init_orca_context(cluster_mode="local", cores=2, memory="2g")
    main(*sys.argv[1:2])
    stop_orca_context()
