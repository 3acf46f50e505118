"""Checks of Spark ML, SQL and streams, which every version of Spark must pass."""

import keras
import numpy as np
import pandas as pd
import raw_model
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit, TrainValidationSplitModel
from raw_model import ARGUMENTS, NEW_ROWS, assert_scored
from support import classified_rows, estimator, regressor

from orcalike.ml import KerasClassifier

X, _ = classified_rows(90)
Y = X[:, :3].argmax(axis=1)


def numbers(spark):
    rows = [(n, *map(float, X[n]), float(Y[n])) for n in range(len(X))]
    return spark.createDataFrame(rows, "id long, a float, b float, c float, d float, label double")


def assembler(**options):
    return VectorAssembler(inputCols=list("abcd"), outputCol="features", **options)


def vectors(df, column):
    return np.array([row[column].toArray() for row in df.orderBy("id").collect()])


def logit_classifier(config):
    class Halving(keras.layers.Layer):
        def call(self, x):
            return x / 2

    model = keras.Sequential([keras.Input((4,)), Halving(), keras.layers.Dense(3)])
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(config["lr"]), loss)
    return model


def assert_a_search_is_saved_and_loaded(spark, folder):
    df = numbers(spark)
    stage = KerasClassifier(model_creator=logit_classifier, epochs=4, num_workers=2, seed=0)
    stage.setParams(class_weight={0: 1.5}, on_invalid="null")
    configs = [{"lr": 0.0}, {"lr": 5.0, "units": (1, 2), "by_class": {0: 1}}]
    search = TrainValidationSplit(
        estimator=Pipeline(stages=[assembler(handleInvalid="keep"), stage]),
        estimatorParamMaps=ParamGridBuilder()
        .addGrid(stage.config, configs)
        .addGrid(stage.model_creator, [logit_classifier])
        .build(),
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        parallelism=2,
        seed=0,
    ).fit(df)
    assert search.validationMetrics[1] < 0.6 * search.validationMetrics[0]

    stage.save(path := str(folder / "search"))
    search.write().overwrite().save(path)
    loaded = TrainValidationSplitModel.load(path)
    again = loaded.getEstimator().getStages()[1]
    assert again.getOrDefault(again.class_weight) == {0: 1.5}
    assert [one[again.config] for one in loaded.getEstimatorParamMaps()] == configs
    assert callable(loaded.getEstimatorParamMaps()[0][again.model_creator])
    assert again.getOrDefault(again.model_creator)({"lr": 1.0}).output_shape == (None, 3)

    expected = keras.ops.softmax(search.bestModel.stages[1].estimator.get_model()(X)).numpy()
    scored = loaded.transform(df).cache()
    np.testing.assert_allclose(vectors(scored, "probability"), expected, atol=1e-5)
    np.testing.assert_allclose(vectors(scored, "rawPrediction"), np.log(expected), atol=1e-5)
    assert [row.prediction for row in scored.orderBy("id").collect()] == list(expected.argmax(1))
    with_null = df.selectExpr("id", "if(id = 3, null, a) a", "b", "c", "d").where("id in (2, 3)")
    good, bad = loaded.transform(with_null).orderBy("id").collect()
    assert (good.prediction, bad.prediction, bad.probability) == (expected[2].argmax(), None, None)
    scored.unpersist()


def new_rows(spark, rows=NEW_ROWS):
    return spark.createDataFrame(rows, raw_model.SCHEMA).coalesce(1)


def in_order(df):
    return pd.DataFrame([row.asDict() for row in df.orderBy("id").collect()])


def assert_sql_agrees(spark, est, expected):
    df = new_rows(spark)
    assert_scored(in_order(est.predict(df)), expected)
    function = est.as_udf()
    assert_scored(
        in_order(df.select("id", function(*ARGUMENTS).alias("s")).select("id", "s.*")), expected
    )
    spark.udf.register("score", function)
    df.createOrReplaceTempView("new_rows")
    query = "SELECT avg(score(site, visits, amount).prediction) FROM new_rows"
    np.testing.assert_allclose(spark.sql(query).first()[0], expected.mean(), atol=1e-5)
    literals = spark.sql("SELECT score('a', 1, 2.5) a, score(null, null, null) b").first()
    assert_scored([one.asDict() for one in literals], expected[[0, 4]])

    # One argument and one result; and the result of one model as the argument of the next.
    line = estimator(regressor)
    wide = estimator(lambda _: keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]))
    rows = numbers(spark).selectExpr("id", "array(a, b, c, d) x").coalesce(1)
    result = in_order(rows.select("id", line.as_udf()(wide.as_udf()("x")).alias("y")))
    np.testing.assert_allclose(result["y"], line.get_model()(wide.get_model()(X))[:, 0], atol=1e-5)


def assert_a_restarted_stream_agrees(spark, estimators, expected, folder):
    """Each estimator takes the stream up where the one before was stopped."""
    source, sink = str(folder / "source"), str(folder / "sink")
    for est, rows in zip(estimators, (NEW_ROWS[:2], NEW_ROWS[2:]), strict=True):
        new_rows(spark, rows).write.mode("append").parquet(source)
        scored = est.predict(spark.readStream.schema(raw_model.SCHEMA).parquet(source))
        assert scored.isStreaming
        writer = scored.writeStream.option("checkpointLocation", str(folder / "progress"))
        query = writer.format("parquet").start(sink)
        try:
            query.processAllAvailable()
        finally:
            query.stop()
    assert_scored(in_order(spark.read.parquet(sink)), expected)
