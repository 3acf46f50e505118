"""A Spark that cannot finish gives our own error, and `context.spark` then works again."""

import os
import signal
import threading
import time

import psutil
import pytest
import ray
from support import estimator, regressor

from orcalike import ArgumentError, ClusterError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


def rows_of(session):
    return session.range(0, 8, 1, 1).selectExpr("array_repeat(id / 8, 4) features", "1.0 label")


def stalling(df, mark, then):
    """Returns a DataFrame that never ends. `then` is called once Spark is computing it."""

    def stall(batches):
        mark.touch()
        time.sleep(170)
        yield from batches

    def strike():
        while not mark.exists():
            time.sleep(0.05)
        then()

    threading.Thread(target=strike, daemon=True).start()
    return df.mapInArrow(stall, df.schema)


def assert_trains(est, df):
    assert est.fit(df, batch_size=4, verbose=0).steps == [2]


def test_ctrl_c_during_a_conversion_leaves_the_session_usable(context, tmp_path):
    est, session = estimator(regressor), context.spark
    df, cached = rows_of(session), set(session.sparkContext._jsc.getPersistentRDDs())
    with pytest.raises(KeyboardInterrupt):
        est.fit(stalling(df, tmp_path / "mark", lambda: os.kill(os.getpid(), signal.SIGINT)))

    assert context.spark is session
    assert_trains(est, df)
    assert set(session.sparkContext._jsc.getPersistentRDDs()) <= cached


def test_a_killed_master(context, tmp_path):
    def kill_the_master():
        actors = ray._private.state.actors().values()
        (master,) = [a for a in actors if (a["Name"], a["State"]) == ("RAY_APP_MASTER", "ALIVE")]
        psutil.Process(master["Pid"]).kill()

    est, df = estimator(regressor), rows_of(context.spark)
    for data in (stalling(df, tmp_path / "mark", kill_the_master), df):
        with pytest.raises(ClusterError, match=r"master has died.*`orcalike\.init\(\)\.spark`"):
            est.fit(data)

    assert_trains(est, rows_of(context.spark))
    with pytest.raises(ArgumentError, match="session that has been stopped"):
        est.fit(df)


def test_a_killed_jvm_and_then_a_session_that_gets_no_executor(context, tmp_path):
    est, df = estimator(regressor), rows_of(context.spark)
    jvm = context.spark.sparkContext._gateway.proc
    for data in (stalling(df, tmp_path / "mark", jvm.kill), df):
        with pytest.raises(ClusterError, match="its Java process has ended"):
            est.fit(data)

    greedy = {
        **context.settings.spark_conf,
        "spark.ray.raydp_spark_executor.actor.resource.cpu": 99,
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "1s",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context._spark, "_conf", greedy)
        df = rows_of(context.spark)
        patch.setenv("ORCALIKE_START_TIMEOUT_S", "2")
        with pytest.raises(ClusterError, match="has had no executor to compute `data`"):
            est.fit(df)

    assert_trains(est, rows_of(context.spark))
