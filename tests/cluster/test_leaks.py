import gc
import time

import keras
import numpy as np
import pytest
import ray
from pyspark.sql import functions as F
from ray._private.internal_api import get_memory_info_reply, get_state_from_address
from support import classified_rows, estimator, frame, predictions, regressor, small_regressor

X, _ = classified_rows(4)

# Small objects come and go in the store; 31 KB have been seen. One table here is 400 KB.
SMALL_OBJECTS_BYTES = 100_000


@pytest.mark.soak
def test_twenty_fits_leave_nothing_behind(context, spark):
    state = get_state_from_address(ray.get_runtime_context().gcs_address)

    def held():
        gc.collect()
        store = get_memory_info_reply(state).store_stats.object_store_bytes_primary_copy
        files = sum(path.is_file() for path in context.scratch.path.rglob("*"))
        return store, spark.sparkContext._jsc.getPersistentRDDs().size(), files

    def fit(seed):
        features = F.array(*[F.rand(seed + n) for n in range(4)]).alias("features")
        df = spark.range(0, 20_000, 1, 1).select(features, F.lit(1.0).alias("label"))
        est.fit(df, batch_size=100, steps_per_epoch=1, verbose=0)

    est = estimator(regressor)
    fit(0)
    time.sleep(1)  # Ray and Spark free things in the background
    store, *counts = held()
    after_first = (store + SMALL_OBJECTS_BYTES, *counts)
    for seed in range(1, 20):
        fit(seed)
    deadline = time.monotonic() + 20
    while any(now > first for now, first in zip(held(), after_first, strict=True)):
        assert time.monotonic() < deadline, (held(), after_first)
        time.sleep(0.2)


@pytest.mark.slow
def test_predictions_free_their_broadcasts_and_one_that_is_held_still_works(context, spark):
    def of_10_megabytes(config):
        return small_regressor(keras.layers.Dense(1600), keras.layers.Dense(1600))

    def on_disk():
        files = (path for path in context.scratch.path.rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files)

    est, df = estimator(of_10_megabytes), frame(spark, features=X).coalesce(1)
    held, before = est.predict(df).selectExpr("prediction + 0 prediction"), on_disk()
    for _ in range(30):
        est.predict(df).collect()
    assert on_disk() - before < 300 * 2**20  # of 600 MiB, on the driver and the executor
    np.testing.assert_allclose(predictions(held), est.predict(X)[:, 0], atol=1e-5)
