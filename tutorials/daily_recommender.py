"""A recommender's daily job: it trains yesterday's model on today's clicks, and recommends.

Usage: python tutorials/daily_recommender.py [OUTPUT_DIRECTORY]
It needs `keras-rs`.
"""

import sys
from pathlib import Path

import keras
import keras_rs
import numpy as np
import tensorflow as tf

import orcalike
from orcalike.layers import DynamicEmbedding

GENRES = 10
FIRST_ITEM = 9_000_000_000
COLUMNS = {"user": "user", "item": "item"}


@keras.saving.register_keras_serializable()
class TwoTowers(keras.Model):
    """Users have string ids, and items have int64 ones. Neither needs a vocabulary."""

    def __init__(self, **options):
        super().__init__(**options)
        self.users = DynamicEmbedding(16, name="users")
        self.items = DynamicEmbedding(16, min_count=2, name="items")
        self.without_copies = keras_rs.layers.RemoveAccidentalHits()

    def call(self, clicks):
        return tf.stack([self.users(clicks["user"]), self.items(clicks["item"])], axis=1)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        # The other items of the batch are the negatives, whichever worker they are on.
        pairs, items = orcalike.worker_context().all_gather([y_pred, x["item"]])
        scores = tf.matmul(pairs[:, 0], pairs[:, 1], transpose_b=True)
        clicked = tf.eye(tf.shape(scores)[0])
        scores = self.without_copies(scores, clicked, items)
        return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(clicked, scores))


def model_creator(config):
    model = TwoTowers()
    # Adagrad changes only the rows that a batch uses, so a step's cost ignores the tables' size.
    model.compile(keras.optimizers.Adagrad(2.0, initial_accumulator_value=1e-3))
    return model


def clicks_of(spark, day):
    """Made up. The last digit of an id is its genre, and each day brings new users and items."""
    user = f"int(rand({day}) * {300 * day})"
    clicks = spark.range(0, 12_000, 1, 2).selectExpr(f"{user} number")
    item = f"{FIRST_ITEM} + number % {GENRES} + {GENRES} * int(rand({-day}) * {15 * day})"
    return clicks.selectExpr("concat('user-', number) user", f"{item} item")


def top_ten(est):
    """Returns a function for `using`, which scores every item for each user."""
    items = est.embeddings("items").to_pandas()
    ids = items["id"].to_numpy()
    vectors = np.stack(items["vector"])

    def recommender(model):
        # It would keep ids as int32, so it returns positions.
        retrieval = keras_rs.layers.BruteForceRetrieval(vectors, k=10, return_scores=False)
        return lambda users: tf.gather(ids, retrieval(model.users(users)))

    return recommender


def daily_job(spark, folder, day):
    yesterday = folder / f"model-{day - 1}.keras"
    if yesterday.exists():
        est = orcalike.Estimator.load(yesterday, num_workers=2)
    else:
        est = orcalike.Estimator.from_keras(model_creator, num_workers=2, seed=0)

    clicks = clicks_of(spark, day)
    train, test = clicks.randomSplit([0.9, 0.1], seed=0)
    est.fit(train, epochs=2, batch_size=256, feature_cols=COLUMNS)
    print(f"Day {day}: the loss on held-out clicks is {est.evaluate(test)['loss']:.2f}")
    est.save(folder / f"model-{day}.keras")
    return est


def main(output="outputs/daily_recommender"):
    spark = orcalike.init().spark
    folder = Path(output)
    for day in (1, 2):
        est = daily_job(spark, folder, day)

    users = est.embeddings("users").to_spark().selectExpr("id user")
    best = est.predict(users, feature_cols="user", output_cols="items", using=top_ten(est))
    best.write.parquet(str(folder / "top_ten"), mode="overwrite")

    written = spark.read.parquet(str(folder / "top_ten")).toPandas()
    genres = written["user"].str[-1].astype(int).to_numpy()
    hits = np.mean(np.stack(written["items"]) % GENRES == genres[:, None])
    print(f"Wrote ten items for {len(written)} users. {hits:.0%} are of the user's own genre.")
    return hits


if __name__ == "__main__":
    main(*sys.argv[1:2])
