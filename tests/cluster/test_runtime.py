"""The contracts on Ray, and the way of a checkpoint between it and the user's process."""

import time

import pytest
import ray
from contracts.runtimes import RuntimeContract
from contracts.transports import TransportContract
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    table,
)

from orcalike.cluster.ray import tasks

X, Y = classified_rows(50)


class TestRay(RuntimeContract):
    @pytest.fixture
    def workers(self):
        return 2


class TestTransports(TransportContract):
    pass


def test_a_fit_moves_between_the_users_process_and_workers_and_ends_with_the_same_weights(tmp_path):
    rows, options = table(features=X, label=Y), {"batch_size": 8, "verbose": 0}
    calm = estimator(classifier)
    expected = calm.fit(rows, 4, **options)
    for epochs, workers in ((1, 0), (2, 2), (4, 0)):
        est = estimator(classifier, workers, model_dir=tmp_path)
        history = est.fit(rows, epochs, resume=True, **options)
    assert_same_logs(history, expected)
    assert_same_weights(est, calm)


def test_a_creator_may_hold_one_of_rays_object_references():
    arrays = ray.put((X, Y))

    def data_creator(config, batch_size):
        return batches_of(*ray.get(arrays, timeout=20))(config, batch_size)

    est = estimator(classifier)
    assert_same_logs(est.evaluate(data_creator, verbose=0), est.evaluate((X, Y), verbose=0))


def test_tasks_beside_blocks_hold_no_cpu_and_take_turns(context):
    def nap():
        start = time.time()
        time.sleep(0.2)
        return start, time.time(), ray.get_runtime_context().get_assigned_resources().get("CPU")

    naps = [tasks.submit_on(None, nap, queue="naps", at_once=1) for _ in range(4)]
    starts, ends, cpus = zip(*sorted(one.get() for one in naps), strict=True)
    assert all(start >= end for start, end in zip(starts[1:], ends, strict=False))
    assert not any(cpus)
