"""Programs in which real TensorFlow workers, forked and without Ray, exchange values and train."""

import os
import signal
import socket
import subprocess
from types import SimpleNamespace

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from contracts.communicators import check_communicator
from forked import ForkedWorkers
from support import assert_same_logs, assert_same_weights, batches_of, embedder

import orcalike
from orcalike.collectives import rendezvous, shared_memory
from orcalike.collectives.communicator import PeerLost
from orcalike.data.batches.creators.feed import creator_feed
from orcalike.model.building.factory import ModelFactory
from orcalike.patches import tensorflow
from orcalike.protocol.commands import CallbackSetup, Fit, FitOptions
from orcalike.shipping.serialization import serialize
from orcalike.state.model_state import ModelState
from orcalike.state.position import TrainingPosition
from orcalike.state.snapshots import Snapshots
from orcalike.state.transport import Commit
from orcalike.worker.loops.fit_loop import FitLoop
from orcalike.worker.replica import Replica

BATCH_SIZE, EPOCHS = 32, 2  # for 12 workers, shares of 2 and 3 rows, and at the end of 0 and 1
X = np.random.default_rng(0).integers(32, size=(71, 2))
Y = np.random.default_rng(1).normal(size=(71, 1)).astype("float32")

worker = SimpleNamespace()


def in_buckets(config):
    """Its gradients fill two buckets, and one of them is too large for doubling."""
    layers = [keras.layers.Dense(width, "tanh") for width in (1100, 1000, 1)]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(1 / 32), *layers])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def connect(compression=None, *, claims_gpu=False):
    has_gpu = claims_gpu and rendezvous.this_worker.seat.rank != 5
    worker.group = group = rendezvous.connect(
        rendezvous.this_worker.seat, "node", has_gpu=has_gpu, compression=compression
    )
    assert group.device == "/CPU:0", "one worker lacks a GPU, so none may use its own"
    if group.rank == 0:  # its history of tracing now differs from the others'
        tf.function(group.all_reduce).get_concrete_function(tf.TensorSpec([3]))
    states = {one.status for one in psutil.Process().net_connections()}
    assert "LISTEN" not in states
    return SimpleNamespace(rank=group.rank, is_linked="ESTABLISHED" in states)


def fit(creator):
    events = []
    driver = SimpleNamespace(
        rank=worker.group.rank,
        post=events.append,
        report=events.append if worker.group.rank == 0 else lambda event: None,
        wish=None,
        check_wanted=lambda: None,
        is_beside_driver=True,
    )
    task = Fit(
        train=creator_feed(batches_of(X, Y), {}, BATCH_SIZE, "data"),
        validation=None,
        options=FitOptions(epochs=EPOCHS),
        callbacks=CallbackSetup(serialize(([], []), {}), [], None),
        first_pass=0,
        start=TrainingPosition(epoch=0, pass_number=0),
    )
    replica = Replica(ModelFactory(creator, {}, seed=7), ModelState(), worker.group)
    replica.check = "raise"
    with replica.running("fit"):
        FitLoop(task, replica, driver, Snapshots()).run()
    return [event for event in events if isinstance(event, Commit)]


def trained(workers, creator):
    (commits,) = filter(None, workers.run(fit, creator))
    states = [commit.state for commit in commits if commit.state is not None]
    return Commit(states[-1], commits[-1].position)


def assert_as_in_keras(commit, creator, tolerance=1e-5):
    factory = ModelFactory(creator, {}, seed=7)
    plain = factory.create()
    expected = plain.fit(X, Y, BATCH_SIZE, EPOCHS, shuffle=False, verbose=0)
    assert_same_weights(commit.state.model_from(factory), plain, tolerance)
    return expected.history


def assert_trained_as_in_keras(commit, creator):
    expected = assert_as_in_keras(commit, creator)
    assert_same_logs(orcalike.History(commit.position.history), expected)


def exchange():
    group = worker.group
    for length in (1, 5, 700_000):
        rows = np.arange(length) - np.arange(group.size)[:, None]
        own = tf.constant(rows[group.rank])
        for shape in ([length], [None]):
            both = tf.function(
                lambda x: (group.all_reduce(x), group.all_reduce(x, "max"), group.all_gather(x)),
                input_signature=[tf.TensorSpec(shape, tf.int64)],
                autograph=False,
            )
            for results in (both(own), both.python_function(own)):
                found = [result.numpy() for result in results]
                np.testing.assert_equal(found, [rows.sum(0), rows.max(0), rows])


def keep_the_contract():
    check_communicator(worker.group)


def wait_for_rank_0():
    if worker.group.rank == 0:
        return ""
    worker.group.timeout = 2
    with pytest.raises(orcalike.ClusterError) as caught:
        worker.group.barrier("meet")
    return str(caught.value)


def twelve_through_the_strategy():
    with ForkedWorkers("a" * 12, share_memory=False) as workers:
        workers.run(connect_with_gpus)
        commit, reports = trained(workers, embedder), workers.run(wait_for_rank_0)
    assert_trained_as_in_keras(commit, embedder)
    assert "gave up after 2 s of waiting for the other workers to meet" in str(reports)


def connect_with_gpus():
    return connect(claims_gpu=True)


def six_on_three_nodes():
    with ForkedWorkers("abbccc") as workers:
        seats = [(seat.rank, seat.is_linked) for seat in workers.run(connect)]
        workers.run(exchange)
        workers.run(keep_the_contract)
        commits = {creator: trained(workers, creator) for creator in (embedder, in_buckets)}
    assert seats == [(5, True), (3, True), (4, False), (0, True), (1, False), (2, False)]
    for creator, commit in commits.items():
        assert_trained_as_in_keras(commit, creator)


def leave():
    worker.group.abort()
    tensorflow.renew()
    return rendezvous.reserve_address("127.0.0.1"), psutil.Process().num_threads()


def sum_of_ranks():
    return int(worker.group.sum([worker.group.rank], "add up")[0])


def formed_again_and_again_behind_a_proxy():
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        os.environ["http_proxy"] = f"http://127.0.0.1:{silent_proxy.getsockname()[1]}"
        os.environ.update(no_proxy="", NO_PROXY="")
        with ForkedWorkers("ab", enter=lambda _: silent_proxy.close() or "127.0.0.1") as workers:
            threads, addresses = [], ()
            for _ in range(tensorflow._MOST_RETIRED):
                if addresses:
                    places = list(zip("ab", addresses, strict=True))
                    rendezvous.arrange(places, workers.call, share_memory=True)
                workers.run(connect)
                assert workers.run(sum_of_ranks) == [1, 1]
                addresses, (count, _) = zip(*workers.run(leave), strict=True)
                threads.append(count)
    assert addresses == (None, None), "which makes the driver replace them"
    assert max(np.diff(threads)) < 60


def bytes_on_loopback():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def compressed():
    sent, commits = {}, {}
    for compression in (None, "bfloat16"):
        with ForkedWorkers("abcc") as workers:
            workers.run(connect, compression)
            before = bytes_on_loopback()
            workers.run(sum_gradients)
            sent[compression] = bytes_on_loopback() - before
            commits[compression] = compression and trained(workers, in_buckets)
    assert 0.45 < sent["bfloat16"] / sent[None] < 0.55
    assert_as_in_keras(commits["bfloat16"], in_buckets, 1e-3)


def sum_gradients():
    for length in (100_000, 2_000_000):  # by doubling, and in a ring
        total = worker.group.sum_gradients(tf.fill([length], worker.group.rank + 0.5))
        np.testing.assert_array_equal(total, 8)


def lose_rank_2():
    group = worker.group
    if group.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLost), group.running_collectives("summing"):
        tf.function(group.all_reduce, autograph=False)(tf.ones(5))
    return "noticed"


def own_shared_memory(size):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", "/dev/shm"], check=True)


def killed_on_one_node():
    own_shared_memory("64m")
    with ForkedWorkers("aaaaa") as workers:
        assert not any(seat.is_linked for seat in workers.run(connect))
        assert psutil.disk_usage("/dev/shm").used > 0
        assert workers.run(lose_rank_2) == ["noticed", "noticed", None, "noticed", "noticed"]
    assert psutil.disk_usage("/dev/shm").used == 0
    assert os.listdir("/dev/shm") == []


def notice():
    return rendezvous.this_worker.seat.layout.notice


def with_room_for_one_node():
    def with_room_on_b(worker):
        if worker >= 2:
            shared_memory.DIRECTORY = "."
        return "127.0.0.1"

    own_shared_memory("3m")
    with ForkedWorkers("aabb", enter=with_room_on_b) as workers:
        assert sum(seat.is_linked for seat in workers.run(connect)) == 3
        workers.run(exchange)
        workers.run(keep_the_contract)
        assert "No space left on device" in workers.run(notice)[0]
        assert "4.0 MiB free in /dev/shm" in workers.run(notice)[0]
