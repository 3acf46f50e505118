"""Uneven rows, groups, windows, mixtures and slices, from Spark and Ray Data on real workers."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import sequences
from pyspark.ml.feature import VectorAssembler
from support import assert_same_logs, assert_same_weights, estimator

import orcalike
from orcalike.data.sources.ray import sorting
from orcalike.datasets import mix, windows

SEARCHES, SALES = sequences.searches(30), sequences.sales((30, 9, 21))
GROUPS = {"feature_cols": ["a", "b"], "label_cols": "grade", "group_col": "query", "verbose": 0}
SERIES = {"time_col": "day", "series_col": "shop"}


def in_spark(spark, table):
    lists = {
        x: table[x].map(np.ndarray.tolist)
        for x in table
        if isinstance(table[x].iloc[0], np.ndarray)
    }
    return spark.createDataFrame(table.assign(**lists))


def in_ray(table):
    whole = pa.Table.from_pandas(table, preserve_index=False)
    return ray.data.from_arrow([whole[first : first + 9] for first in range(0, len(whole), 9)])


def test_a_row_has_one_answer_in_any_partitioning(spark):
    est, here = estimator(sequences.unmasked), estimator(sequences.unmasked, 0)
    rows = sequences.texts()[["features", "label"]]
    later = sequences.texts(60, 40, seed=1)[["features", "label"]].assign(row=range(60))
    df = in_spark(spark, later)
    history = est.fit(in_spark(spark, rows), validation_data=df, verbose=0)
    assert_same_logs(history, here.fit(rows, validation_data=later, verbose=0))
    model = est.get_model()
    alone = [model(sequences.padded([x], 0, max(len(x), 9)))[0, 0] for x in later.features]
    results = [est.predict(parts).toPandas() for parts in (df.coalesce(1), df.repartition(3))]
    results.append(df.select("row", est.as_udf()("features").alias("prediction")).toPandas())
    results.append(est.predict(in_ray(later)).to_pandas())
    for result in results:
        np.testing.assert_allclose(result.sort_values("row").prediction, alone, atol=1e-6)


def test_groups_from_spark_are_those_from_pandas(spark):
    options = {"epochs": 2, "batch_size": 4, "validation_split": 0.2, "bucket_by_length": True}
    here, est = estimator(sequences.ranker(), 0), estimator(sequences.ranker())
    df = VectorAssembler(inputCols=["a", "b"], outputCol="vector").transform(
        in_spark(spark, SEARCHES)
    )
    expected = here.fit(SEARCHES, **options, **GROUPS)
    assert_same_logs(est.fit(df, **options, **GROUPS | {"feature_cols": "vector"}), expected)
    assert_same_weights(est, here)

    scores = here.predict(SEARCHES).prediction
    scored = est.predict(df.selectExpr("*", "map('row', row) `a map`").repartition(3))
    assert scored.columns == [*df.columns, "a map", "prediction"]
    for rows, count in ((scored.collect(), len(SEARCHES)), (scored.limit(3).collect(), 3)):
        assert len(rows) == count
        for row in rows:
            assert row.prediction == pytest.approx(scores[row["a map"]["row"]], abs=1e-5)


def test_windows_from_spark_are_those_from_pandas(spark):
    columns = {"feature_cols": ["sold", "price"], "label_cols": "sold", "verbose": 0}
    here, est = estimator(sequences.forecaster(), 0), estimator(sequences.forecaster())
    ours, theirs = (windows(x, 4, 2, **SERIES) for x in (in_spark(spark, SALES), SALES))
    expected = here.fit(theirs, 2, 8, validation_split=0.2, **columns)
    assert_same_logs(est.fit(ours, 2, 8, validation_split=0.2, **columns), expected)
    forecasts = est.predict(ours.last()).toPandas(), here.predict(theirs.last())
    np.testing.assert_allclose(
        *(np.stack(x.sort_values("shop").prediction) for x in forecasts), atol=1e-5
    )

    one = SALES[SALES.shop == "s1"]
    for table in (in_spark(spark, one), in_ray(one)):
        assert est.predict(windows(table, 4, 2, time_col="day")).count() == 6
    with pytest.raises(orcalike.DataError, match="more than once in the series 's1'"):
        est.fit(windows(in_spark(spark, pd.concat([SALES, one[:1]])), 4, 2, **SERIES), **columns)


@pytest.mark.slow
def test_ray_data_sorts_what_is_too_large_for_one_task(monkeypatch):
    monkeypatch.setattr(sorting, "_ONE_TASK_BYTES", 0)
    here, est = estimator(sequences.ranker(), 0), estimator(sequences.ranker())
    table = SEARCHES.assign(query="q" + SEARCHES["query"].astype(str), part=SEARCHES["query"] % 3)
    assert_same_logs(est.fit(in_ray(table), 2, 4, **GROUPS), here.fit(table, 2, 4, **GROUPS))
    ours, theirs = est.evaluate(in_ray(table), by="part"), here.evaluate(table, by="part")
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)
    scored = est.predict(in_ray(table)).to_pandas().sort_values("row")
    assert list(scored) == [*table, "prediction"]
    np.testing.assert_allclose(scored.prediction, here.predict(table).prediction, atol=1e-5)

    columns = {"feature_cols": ["sold", "price"], "label_cols": "sold", "verbose": 0}
    here, est = estimator(sequences.forecaster(), 0), estimator(sequences.forecaster())
    expected = here.fit(windows(SALES, 4, 2, **SERIES), 2, 8, **columns)
    assert_same_logs(est.fit(windows(in_ray(SALES), 4, 2, **SERIES), 2, 8, **columns), expected)


def test_a_mixture_of_spark_and_pandas(spark):
    first, second = (sequences.texts(n, seed=n)[["features", "label"]] for n in (40, 6))
    here, est = estimator(sequences.masked, 0), estimator(sequences.masked)
    expected = here.fit(mix([first, second], [2, 1], rows=30), 2, 8, verbose=0)
    history = est.fit(mix([in_spark(spark, first), second], [2, 1], rows=30), 2, 8, verbose=0)
    assert_same_logs(history, expected)
