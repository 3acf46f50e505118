"""Workers stay warm, are shared, and give their resources back."""

import gc
import os

import keras
import psutil
import pytest
import ray
from support import await_free_slots, batches_of, classified_rows, estimator, regressor

from orcalike.cluster.budget import WORKER_SLOT
from orcalike.driver.pool import pool_of
from orcalike.errors import ClusterError

DATA = batches_of(*classified_rows(8))


class ProcessId(keras.callbacks.Callback):
    def on_test_begin(self, logs=None):
        self.pid = os.getpid()


def worker_pid(est):
    est.evaluate(DATA, callbacks=[callback := ProcessId()], verbose=0)
    return callback.pid


def test_estimators_share_warm_workers_until_the_last_shuts_down():
    first, second = estimator(regressor, 1), estimator(regressor, 1)
    pid = worker_pid(first)
    assert worker_pid(second) == pid != os.getpid()
    first.shutdown()
    assert worker_pid(second) == pid

    gc.collect()  # estimators of earlier tests
    free = ray.available_resources().get(WORKER_SLOT, 0)
    second.shutdown()
    psutil.Process(pid).wait(timeout=60)
    await_free_slots(free + 1)
    assert second.get_model().built


@pytest.mark.slow
def test_a_wait_for_other_work_is_explained_and_ends(context, monkeypatch, capsys):
    pool_of(context).close_and_wait()
    slots = ray.cluster_resources()[WORKER_SLOT]
    other_work = ray.util.placement_group([{WORKER_SLOT: slots}])
    try:
        assert other_work.wait(60)
        with monkeypatch.context() as patch:
            patch.setenv("ORCALIKE_START_TIMEOUT_S", "30")
            est = estimator(regressor, 1)
            with pytest.raises(ClusterError, match=r"only 0 came up in 30 s.*Free some resources"):
                worker_pid(est)
    finally:
        ray.util.remove_placement_group(other_work)
    assert capsys.readouterr().out.count("for other work to free resources for 1 worker") == 1
    assert worker_pid(est) != os.getpid()
