"""Embedding tables in real processes, and on Spark's executors."""

import os
import signal

import mlflow
import numpy as np
import pytest
from recommenders import Recommender, as_table, assert_same_tables, clicks, vectors_of
from support import assert_same_logs, estimator, struck_together

DATA = clicks(25)
TABLE = as_table(DATA)
OPTIONS = {"epochs": 2, "batch_size": 8, "shuffle": False, "verbose": 0}


@pytest.fixture
def plain():
    return Recommender(is_dynamic=False)()


def test_a_dynamic_table_from_a_dataframe_to_each_way_of_scoring(spark, plain, registry):
    df = spark.createDataFrame(TABLE.assign(history=TABLE["history"].map(list))).coalesce(1)
    est = estimator(Recommender())
    assert_same_logs(est.fit(df, **OPTIONS), plain.fit(*DATA, **OPTIONS).history)
    assert_same_tables(est, plain, DATA)

    served = mlflow.pyfunc.load_model(est.register("recommender").uri)
    scored = est.predict(df).select("prediction", est.as_udf()(*DATA[0]).alias("sql")).toPandas()
    for answers in (scored["prediction"], scored["sql"], served.predict(TABLE)["prediction"]):
        np.testing.assert_allclose(answers, plain.predict(DATA[0], verbose=0)[:, 0], atol=1e-5)
    in_spark = est.embeddings("items").to_spark().collect()
    assert {row.id: row.vector for row in in_spark} == vectors_of(est, "items")


@pytest.mark.soak
@pytest.mark.parametrize("communication", ["auto", "strategy"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_killed_worker_takes_no_row_along(is_dynamic, communication, plain, tmp_path, capsys):
    """`lazy_embeddings` changes nothing for Adagrad, but lets a small plain table go by rows."""
    killer = struck_together([1], 6, tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL))
    est = estimator(Recommender(is_dynamic), communication=communication, lazy_embeddings=True)
    history = est.fit(TABLE if is_dynamic else DATA, callbacks=[killer], **OPTIONS)
    assert "Lost worker 1" in "".join(capsys.readouterr())
    assert_same_logs(history, plain.fit(*DATA, **OPTIONS).history)
    assert_same_tables(est, plain, DATA, is_dynamic=is_dynamic)
