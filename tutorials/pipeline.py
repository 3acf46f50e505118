"""Tunes a Spark ML Pipeline that ends in a Keras classifier, and scores with it in plain Spark.

Usage: python tutorials/pipeline.py train DIRECTORY    # starts Ray
       python tutorials/pipeline.py score DIRECTORY    # does not
"""

import os
import sys

from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import SparkSession

import orcalike
from orcalike.ml import KerasClassifier


def model_creator(config):
    import keras

    model = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Normalization(),
            keras.layers.Dense(16, activation="relu"),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(config["lr"]), "sparse_categorical_crossentropy")
    return model


def readings(spark, first, last):
    """Made-up sensors. A pump wears out sooner than a fan."""
    df = spark.range(first, last, numPartitions=2).selectExpr(
        "id", "if(id % 3 = 0, 'pump', 'fan') kind", "60 + 30 * sin(id) heat", "cos(7 * id) load"
    )
    limit = "if(kind = 'pump', 50, 75)"
    return df.selectExpr("*", f"if(heat + 20 * load > {limit}, 'worn', 'fine') state")


def train(directory):
    df = readings(orcalike.init().spark, 0, 3000)
    indexer = StringIndexer(inputCols=["kind", "state"], outputCols=["kind_number", "label"])
    assembler = VectorAssembler(inputCols=["kind_number", "heat", "load"], outputCol="features")
    classifier = KerasClassifier(
        model_creator=model_creator, epochs=5, batch_size=64, num_workers=2, seed=0
    )
    grid = ParamGridBuilder().addGrid(classifier.config, [{"lr": 1e-5}, {"lr": 0.02}]).build()
    search = CrossValidator(
        estimator=Pipeline(stages=[indexer, assembler, classifier]),
        estimatorParamMaps=grid,
        evaluator=BinaryClassificationEvaluator(),
        numFolds=2,
        parallelism=2,
        seed=0,
    ).fit(df)
    for params, area in zip(grid, search.avgMetrics, strict=True):
        print(f"{params[classifier.config]}: area under the ROC curve {area:.3f}")
    search.bestModel.write().overwrite().save(directory)
    return search


def score(directory):
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # the Python that has orcalike
    spark = SparkSession.builder.getOrCreate()
    scored = PipelineModel.load(directory).transform(readings(spark, 3000, 3500)).cache()
    scored.select("id", "state", "probability", "prediction").show(5)
    accuracy = MulticlassClassificationEvaluator(metricName="accuracy").evaluate(scored)
    print(f"Accuracy on new rows: {accuracy:.1%}")
    return scored


if __name__ == "__main__":
    {"train": train, "score": score}[sys.argv[1]](sys.argv[2])
