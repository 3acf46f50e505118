"""A cached DataFrame is converted once, for as long as Spark holds the same rows."""

import gc
import time

import pytest
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address
from spark_checks import counted_conversions
from support import assert_same_weights, classified_rows, estimator, frame, regressor

from orcalike.cluster.ray.tasks import RayRef
from orcalike.data.batches.kept_tables import kept_tables
from orcalike.runtime.ray.warm_groups import warm_groups_of

X, Y = classified_rows(40)


@pytest.fixture
def conversions(spark, monkeypatch):
    yield counted_conversions(monkeypatch)
    spark.catalog.clearCache()


@pytest.mark.parametrize("transform", [None, lambda batch: {"label": batch["label"] + 1}])
def test_fit_validation_and_evaluate_share_one_conversion(spark, conversions, transform):
    df = frame(spark, features=X, label=Y)
    uncached, cached = (estimator(regressor, transform=transform) for _ in range(2))
    uncached.fit(df, 2, 8, verbose=0)
    expected = uncached.evaluate(df, verbose=0)
    assert len(conversions) == 2

    df.cache()
    cached.fit(df, 1, 8, validation_data=df, verbose=0)
    cached.fit(df, 1, 8, verbose=0)
    assert cached.evaluate(df, verbose=0) == expected
    assert_same_weights(cached, uncached, 0)
    assert len(conversions) == 3


def test_other_columns_names_fills_and_rows_are_converted_anew(spark, conversions, tmp_path):
    def assert_scores(df, y, **columns):
        expected = est.evaluate((X, y), verbose=0)
        assert est.evaluate(df, verbose=0, **columns) == pytest.approx(expected)

    est, path = estimator(regressor), str(tmp_path / "table")
    frame(spark, features=X, label=Y, other=-Y).coalesce(1).write.parquet(path)
    stored = spark.read.parquet(path)
    named = stored.toDF("features", "label", "other").cache()
    assert_scores(named, Y)
    assert_scores(named, -Y, label_cols="other")
    assert_scores(stored.toDF("features", "other", "label"), -Y)

    holes = stored.selectExpr("features", "double(null) label").cache()
    scores = [estimator(regressor, fill_nulls={"label": n}).evaluate(holes) for n in (0, 9)]
    assert scores[0] != scores[1]

    # Spark refreshes its cache when it writes to the files.
    frame(spark, features=X, label=Y + 5, other=Y).coalesce(1).write.parquet(path, "overwrite")
    assert_scores(named, Y + 5)


def test_the_blocks_are_freed_after_unpersist_and_read_again_when_lost(context, spark, conversions):
    state = get_state_from_address(ray.get_runtime_context().gcs_address)

    def stored_bytes():
        gc.collect()
        return get_memory_info_reply(state).store_stats.object_store_bytes_primary_copy

    df = spark.range(0, 200_000, 1, 1).selectExpr("array(sin(id), 1, 2, 3) features", "1.0f label")
    est = estimator(regressor)
    expected = est.evaluate(df.cache(), 50_000, verbose=0)
    blocks = kept_tables(warm_groups_of(context).blocks)._kept[-1].table.entries
    blocks[0].read.reference = RayRef(ray.remote(lambda: 1 / 0).remote())  # as if lost
    del blocks
    assert est.evaluate(df, 50_000, verbose=0) == expected
    assert len(conversions) == 2

    time.sleep(1)  # for what the last call held
    held, deadline = stored_bytes(), time.monotonic() + 20
    df.unpersist()
    while stored_bytes() > held - 3_900_000:
        assert time.monotonic() < deadline
        time.sleep(0.2)
