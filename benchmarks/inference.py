"""`predict` beside Spark's `predict_batch_udf`, and the time of a warm `evaluate`.

Both sides read the wide table from Parquet, add a prediction and write all of it as Parquet.
"""

import argparse
import sys
import tempfile
import time

import keras
import numpy as np
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import FloatType
from reporting import print_race, save, spread
from workloads import FEATURES, WIDE

import orcalike

BATCH = 4096


def spark_udf(path):
    def make_predict_fn():
        import keras

        model = keras.models.load_model(path)
        return lambda x: model.predict_on_batch(x).ravel()

    return predict_batch_udf(
        make_predict_fn, return_type=FloatType(), batch_size=BATCH, input_tensor_shapes=[[FEATURES]]
    )


def timed(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def measure(folder, rows, rounds):
    WIDE.write(f"{folder}/in", rows)
    context = orcalike.init()
    est = orcalike.Estimator.from_keras(lambda config: WIDE.model(keras), num_workers=2)
    spark = context.spark
    df = spark.read.parquet(f"{folder}/in")
    small = df.limit(1000).cache()
    est.fit(small, verbose=0)
    evaluations = [timed(est.evaluate, small, verbose=0) for _ in range(12)][2:]
    epoch = [timed(est.fit, small, 50, 1000, verbose=0) / 50 for _ in range(3)]
    est.save(f"{folder}/model.keras")
    udf = spark_udf(f"{folder}/model.keras")

    def theirs(table):
        # Our session's small Arrow batches would cut the peer's batches short.
        key = "spark.sql.execution.arrow.maxRecordsPerBatch"
        before = spark.conf.get(key)
        spark.conf.set(key, 2 * BATCH)
        write(table.withColumn("prediction", udf("features")))
        spark.conf.set(key, before)

    def write(table):
        table.write.mode("overwrite").parquet(f"{folder}/out")

    sides = {
        "orcalike": lambda table: write(est.predict(table, BATCH)),
        "predict_batch_udf": theirs,
    }
    seconds, totals = {side: [] for side in sides}, {}
    for run in sides.values():
        run(df)  # the JVM compiles its loops, and each Python worker loads the model
    for side in list(sides) * rounds:
        seconds[side].append(timed(sides[side], df))
        written = spark.read.parquet(f"{folder}/out")
        totals[side] = tuple(written.selectExpr("count(*)", "sum(prediction * label)").first())
    if not np.allclose(*totals.values(), rtol=1e-4):
        sys.exit(f"The two sides wrote different predictions: {totals}")
    return {"predict": seconds, "copy": timed(write, df), "evaluate": evaluations, "epoch": epoch}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(scratch, options.rows, options.rounds)
    save("inference", results)
    print_race(results["predict"])
    print(f"Spark copies the table, without a prediction, in {results['copy']:.1f} s")
    print(f"An epoch of one step takes {spread([1000 * s for s in results['epoch']])} ms")
    print(f"A warm evaluate of 1,000 cached rows takes {spread(results['evaluate'], 2)} s")
