"""Thresholds, lists of labels, losses and bad rows, on the real Spark and Ray."""

import re

import numpy as np
import pytest
import ray
from decisions import FLAGS, ROWS, TAGGED, TAGS, VERDICTS, X, best_threshold, classifier
from pyspark.sql import functions as F
from support import assert_same_weights, estimator

import orcalike
from orcalike.ml import KerasClassifier, KerasClassifierModel


def frame_of(spark, rows):
    values = [(n, x.tolist(), y) for n, (x, y) in enumerate(rows.to_numpy().tolist())]
    kind = "string" if rows is ROWS else "array<string>"
    return spark.createDataFrame(values, f"id int, features array<float>, label {kind}")


def column(df, name):
    return [row[name] for row in df.collect()]


def test_a_tuned_threshold_holds_in_spark_sql_and_a_saved_stage(spark, tmp_path):
    df = frame_of(spark, ROWS).withColumn("label", (F.col("label") == "fraud").cast("double"))
    model = KerasClassifier(model_creator=classifier, num_workers=2, seed=0, epochs=2).fit(df)
    est = model.estimator
    probabilities = est.predict(X)[:, 0]
    expected = best_threshold(FLAGS[:, 0], probabilities, 0.85)
    assert est.tune_threshold(df, min_precision=0.85) == pytest.approx(expected)

    est.threshold -= 1e-5  # so that no batch's rounding decides the row at the threshold
    flags = (probabilities >= est.threshold).astype(int).tolist()
    assert flags != (probabilities > 0.5).tolist()
    model.save(str(tmp_path / "stage"))
    in_sql = df.select(est.as_udf()("features").alias("new")).select("new.*")
    assert column(in_sql, "predicted_label") == flags
    loaded = KerasClassifierModel.load(str(tmp_path / "stage"))
    assert column(loaded.transform(df), "prediction") == flags


def test_lists_of_labels_that_some_rows_lack_with_their_losses(spark):
    df = frame_of(spark, TAGGED).withColumn("label", F.when(F.col("id") % 4 > 0, F.col("label")))
    est = estimator(classifier, config={"units": 3}, classes=TAGS, missing_labels="ignore")
    est.fit(df, verbose=0)
    est.threshold = 0.4
    probabilities = est.predict(X)
    scored = est.losses(df).toPandas()
    lists = [np.array(TAGS)[row >= 0.4].tolist() for row in probabilities]
    assert list(map(list, scored["predicted_label"])) == lists
    surprise = -np.log(np.where(FLAGS, probabilities, 1 - probabilities)).mean(axis=1)
    np.testing.assert_allclose(scored["loss"], surprise * (scored["id"] % 4 > 0), atol=1e-5)


def from_bytes(batch):
    return {"features": np.stack([np.frombuffer(x, "f4").reshape(3) for x in batch["content"]])}


def test_a_corrupt_file_is_named_or_skipped(spark, tmp_path):
    for number, row in enumerate(X[:20]):
        (tmp_path / f"image {number}").write_bytes(b"corrupt" if number == 13 else row.tobytes())
    df = spark.read.format("binaryFile").load(str(tmp_path)).withColumn("label", F.lit(1.0))
    est, calm = (estimator(classifier, transform=from_bytes) for _ in range(2))
    origin = re.escape(f"from the file {tmp_path}/image 13.")
    with pytest.raises(orcalike.UserCodeError, match=f"(?s)buffer size.*{origin}.*b'corrupt'"):
        est.fit(df, verbose=0)
    assert est.fit(df, 2, 8, on_invalid="skip", verbose=0).skipped_rows == 1
    calm.fit(df.where("length = 12"), 2, 8, verbose=0)
    assert_same_weights(est, calm)


@pytest.mark.parametrize("kind", ["a join in Spark", "a Ray Dataset"])
def test_a_row_that_ruins_the_weights_is_shown(spark, kind):
    rows = ROWS.assign(order=range(len(X)), a=X[:, 0], b=X[:, 1], c=X[:, 2]).drop(
        columns="features"
    )
    rows.loc[::5, "a"] = None
    rows.loc[42, "c"] = 3e38
    if kind == "a Ray Dataset":
        data = ray.data.from_pandas([rows[:30], rows[30:]])
    else:
        data = spark.createDataFrame(rows).join(spark.range(99).toDF("order"), "order")

    def creator(config):
        model = classifier({"activation": None})
        model.compile("sgd", "mse")
        return model

    est = estimator(creator, classes=VERDICTS, fill_nulls={"a": "median"})
    with pytest.raises(orcalike.NonFiniteLossError, match=r"The row at fault is .*order=42,"):
        est.fit(data, 2, 8, feature_cols=["a", "b", "c"], verbose=0)
    assert est._store.rules.fills == {"a": pytest.approx(rows["a"].median())}


def test_workers_learn_the_fill_of_one_process_from_the_same_training_rows(spark):
    rows = ROWS.assign(a=X[:, 0], b=X[:, 1], c=X[:, 2]).drop(columns="features")
    rows.loc[::5, "a"] = None
    options = {"classes": VERDICTS, "fill_nulls": {"a": "mean"}}
    est, alone = estimator(classifier, **options), estimator(classifier, 0, **options)
    arguments = {"feature_cols": ["a", "b", "c"], "validation_split": 0.25, "shuffle": False}
    est.fit(spark.createDataFrame(rows), verbose=0, **arguments)
    alone.fit(rows, verbose=0, **arguments)
    assert est._store.rules.fills == alone._store.rules.fills
    assert est._store.rules.fills != {"a": pytest.approx(rows["a"].mean())}
    assert_same_weights(est, alone)
