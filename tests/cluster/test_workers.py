"""Workers stay warm, are shared, and give their resources back."""

import gc
import json
import os

import keras
import psutil
import pytest
import ray
from support import await_free_slots, batches_of, classified_rows, estimator, regressor

from orcalike.cluster.budget import WORKER_SLOT

DATA = batches_of(*classified_rows(8))


class ProcessId(keras.callbacks.Callback):
    def on_test_begin(self, logs=None):
        self.pid = os.getpid()


def worker_pid(est):
    est.evaluate(DATA, callbacks=[callback := ProcessId()], verbose=0)
    return callback.pid


@pytest.mark.slow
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


def test_a_worker_group_starts_no_helper_that_would_do_nothing():
    worker_pid(estimator(regressor))
    started = {actor["ActorClassName"] for actor in ray._private.state.actors().values()}
    assert "TrainController" in started
    assert not started & {"DatasetManager", "PlacementGroupCleaner"}


def test_only_the_strategy_has_a_port_and_that_is_closed_while_it_trains(communication, tmp_path):
    def note_ports(logs):
        port = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"][1].rpartition(":")[2]
        for one in psutil.Process().net_connections():
            if one.laddr.port == int(port):
                (tmp_path / one.status).touch()

    callback = keras.callbacks.LambdaCallback(on_train_begin=note_ports)
    history = estimator(regressor).fit(classified_rows(8), callbacks=[callback], verbose=0)
    assert os.listdir(tmp_path) == ["ESTABLISHED"] * (communication == "strategy")
    assert history.time_split[0].communicating > 0
