"""A program in which real TensorFlow workers, forked and without Ray, train one model."""

import json
import multiprocessing
import os
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same_logs, assert_same_weights, batches_of, embedder

import orcalike
from orcalike.cluster.serialization import serialize
from orcalike.data.batches.creator_feed import creator_feed
from orcalike.distributed.fit_plan import FitOptions, TrainingPosition
from orcalike.distributed.messages import CallbackSetup, Commit, Fit
from orcalike.distributed.strategy import StrategyCommunicator
from orcalike.model.factory import ModelFactory
from orcalike.model.state import ModelState
from orcalike.worker.fit_loop import FitLoop
from orcalike.worker.replica import Replica

WORKERS, BATCH_SIZE, EPOCHS = 12, 32, 2  # shares of 2 and 3 rows, and in the last batch of 0 and 1
X = np.random.default_rng(0).integers(32, size=(71, 2))
Y = np.random.default_rng(1).normal(size=(71, 1)).astype("float32")
FACTORY = ModelFactory(embedder, {}, seed=7)


def work(rank, addresses, results, have_given_up):
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    group = StrategyCommunicator(rank, WORKERS, "127.0.0.1", has_gpu=rank != 5)
    assert group.device == "/CPU:0", "one worker lacks a GPU, so none may use its own"
    if rank == 0:  # its history of tracing now differs from the others'
        tf.function(group.all_reduce).get_concrete_function(tf.TensorSpec([3]))

    events = []
    driver = SimpleNamespace(rank=rank, post=events.append, report=events.append)
    fit = Fit(
        train=creator_feed(batches_of(X, Y), {}, BATCH_SIZE, "data"),
        validation=None,
        options=FitOptions(epochs=EPOCHS),
        callbacks=CallbackSetup(serialize(([], []), {}), [], None),
        first_pass=0,
        start=TrainingPosition(epoch=0, pass_number=0),
    )
    replica = Replica(FACTORY, ModelState(), group)
    with replica.running("fit"):
        FitLoop(fit, replica, driver).run()

    if rank == 0:
        results.put([event for event in events if isinstance(event, Commit)][-1])
    else:  # rank 0 never comes
        group.timeout = 2
        with pytest.raises(orcalike.ClusterError) as caught:
            group.barrier("meet")
        results.put(str(caught.value))
    have_given_up.wait(60)


def free_addresses():
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(WORKERS)]
    return [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]


def main():
    os.environ["TF_NUM_INTEROP_THREADS"] = "2"
    forking = multiprocessing.get_context("fork")  # before TensorFlow's first operation
    arguments = free_addresses(), (results := forking.Queue()), (done := forking.Event())
    for rank in range(WORKERS):
        forking.Process(target=work, args=(rank, *arguments), daemon=True).start()
    reports = [results.get(timeout=150) for _ in range(WORKERS)]
    done.set()

    (commit,) = [report for report in reports if isinstance(report, Commit)]
    plain = FACTORY.create()
    expected = plain.fit(X, Y, BATCH_SIZE, EPOCHS, shuffle=False, verbose=0)
    assert_same_weights(FACTORY.recreate(commit.state), plain)
    assert_same_logs(orcalike.History(commit.position.history), expected.history)
    assert "gave up after 2 s of waiting for the other workers to meet" in str(reports)
