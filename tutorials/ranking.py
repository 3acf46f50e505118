"""Ranks search results with a listwise loss, and compares that with a pointwise one.

Usage: python tutorials/ranking.py (after `pip install keras-rs`)
"""

import keras
import keras_rs

import orcalike

QUERIES = 3000


def model_creator(config):
    results = keras.Input((None, 2))  # all results of one query, however many there are
    hidden = keras.layers.Dense(16, "relu")(results)
    scores = keras.layers.Reshape((-1,))(keras.layers.Dense(1)(hidden))
    model = keras.Model(results, scores)
    loss = keras_rs.losses.PairwiseLogisticLoss() if config["kind"] == "listwise" else "mse"
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=[keras_rs.metrics.NDCG(name="ndcg")])
    return model


def made_up_searches(spark):
    """Popular products turn up for easy queries, where every result gets a good grade.

    So popularity predicts a grade, but within one query only the match with its words counts.
    """
    queries = spark.range(QUERIES).selectExpr("id query", "randn(0) ease", "4 + id % 17 size")
    results = queries.selectExpr("query", "ease", "explode(sequence(1, size)) position")
    results = results.selectExpr("*", "randn(1) match", "ease + randn(2) popularity")
    grade = "least(greatest(round(2 + ease + 0.6 * match + 0.2 * randn(3)), 0), 4) grade"
    return results.selectExpr("query", "match", "popularity", grade).cache()


def main():
    searches = made_up_searches(orcalike.init().spark)
    train, test = searches.where("query % 5 > 0"), searches.where("query % 5 = 0")
    columns = {"feature_cols": ["match", "popularity"], "label_cols": "grade"}

    ndcg = {}
    for kind in ("pointwise", "listwise"):
        est = orcalike.Estimator.from_keras(
            model_creator, config={"kind": kind}, num_workers=2, seed=0
        )
        est.fit(train, epochs=4, batch_size=64, group_col="query", **columns)
        ndcg[kind] = est.evaluate(test)["ndcg"]

    est.predict(test).where("query = 0").orderBy("prediction", ascending=False).show()
    print(f"NDCG: {ndcg['listwise']:.3f} listwise, and {ndcg['pointwise']:.3f} pointwise.")
    return ndcg


if __name__ == "__main__":
    main()
