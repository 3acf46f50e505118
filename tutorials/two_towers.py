"""Trains a two-tower retrieval model with in-batch negatives, and writes its item embeddings.

Usage: python tutorials/two_towers.py [OUTPUT_DIRECTORY]
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import orcalike

USERS, ITEMS, GENRES = 500, 200, 10


class TwoTowers(keras.Model):
    """It has no `call`: a user and an item meet only in the loss."""

    def __init__(self, width):
        super().__init__()
        self.user_tower = keras.layers.Embedding(USERS, width)
        self.item_tower = keras.layers.Embedding(ITEMS, width)
        self.tracker = keras.metrics.Mean(name="retrieval_loss")

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            own = [self.user_tower(batch["user"]), self.item_tower(batch["item"])]
            # The other items of the batch are the negatives, whichever worker they are on.
            users, items = orcalike.worker_context().all_gather(own)
            scores = tf.matmul(users, items, transpose_b=True)
            loss = -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))
        weights = self.trainable_variables
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.tracker.update_state(loss)
        return {"retrieval_loss": self.tracker.result()}


def model_creator(config):
    model = TwoTowers(config["width"])
    model.compile(optimizer=keras.optimizers.Adam(0.02))
    return model


def main(output="outputs/item_embeddings"):
    spark = orcalike.init().spark
    # Made-up clicks: the last digit of an id is its genre, and each user keeps to one.
    clicks = spark.range(20_000).selectExpr(
        f"id % {USERS} user", f"id % {GENRES} + {GENRES} * int(rand(0) * {ITEMS // GENRES}) item"
    )

    est = orcalike.Estimator.from_keras(model_creator, config={"width": 16}, num_workers=2, seed=0)
    est.fit(clicks, epochs=3, batch_size=256, feature_cols={"user": "user", "item": "item"})

    catalog = spark.range(ITEMS).toDF("item")
    est.predict(
        catalog, feature_cols="item", output_cols="embedding", using=lambda model: model.item_tower
    ).write.parquet(output, mode="overwrite")

    items = spark.read.parquet(output).toPandas()
    users = est.predict(np.arange(USERS), using=lambda model: model.user_tower)
    best = items["item"].to_numpy()[(users @ np.stack(items["embedding"]).T).argmax(axis=1)]
    hits = np.mean(best % GENRES == np.arange(USERS) % GENRES)
    print(f"Wrote {len(items)} embeddings. {hits:.0%} of users get an item of their own genre.")
    return hits


if __name__ == "__main__":
    main(*sys.argv[1:2])
