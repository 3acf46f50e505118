"""A lost worker or executor changes no result."""

import os
import re
import signal
import threading
import time

import keras
import psutil
import pytest
import ray
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    frame,
    regressor,
    small_regressor,
    struck_together,
    with_dropout,
)

import orcalike
from orcalike.collectives import rendezvous
from orcalike.runtime.ray.blocks import RayBlocks

X, Y = classified_rows(60)


def strike_once(mark, rank, how=signal.SIGKILL):
    if orcalike.worker_context().rank == rank and not mark.exists():
        mark.write_text(str(os.getpid()))
        os.kill(os.getpid(), how)


def fault(hook, iteration, mark, rank=1, how=signal.SIGKILL):
    """A callback that strikes in this hook, after so many updates."""

    def strike(self, *_, **__):
        if int(self.model.optimizer.iterations) == iteration:
            strike_once(mark, rank, how)

    return type("Fault", (keras.callbacks.Callback,), {hook: strike})()


def noting_processes(folder):
    def note(logs):
        with open(folder / f"rank {orcalike.worker_context().rank}", "a") as file:
            print(os.getpid(), file=file)

    return keras.callbacks.LambdaCallback(on_train_begin=note)


def processes_of(folder, workers):
    return [len(set((folder / f"rank {n}").read_text().split())) for n in range(workers)]


@pytest.mark.slow
def test_a_worker_killed_in_a_step_is_replaced_alone(communication, spark, tmp_path, capsys):
    df = frame(spark, features=X, label=Y)
    calm, disturbed = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit(df, 4, 10, verbose=0)
    hooks = [fault("on_train_batch_begin", 15, tmp_path / "step", 0), noting_processes(tmp_path)]
    history = disturbed.fit(df, 4, 10, callbacks=hooks, verbose=0)

    line = r"Lost worker 0 on .*; resuming from the end of epoch 2 \(failure 1 of 3\)\n"
    assert re.fullmatch(line, capsys.readouterr().out)
    assert processes_of(tmp_path, 2) == [2, 1]
    assert_same_weights(disturbed, calm, 0)
    assert_same_logs(history, expected)


def with_a_librarys_table(config):
    import tensorflow as tf

    if not hasattr(tf, "kept_table"):
        pairs = tf.lookup.KeyValueTensorInitializer(["scale"], [2.0])
        tf.kept_table = tf.lookup.StaticHashTable(pairs, 0.0)

    class Scale(keras.layers.Layer):
        def call(self, inputs):
            return inputs * tf.kept_table.lookup(tf.constant("scale"))

    return small_regressor(Scale(), optimizer=keras.optimizers.SGD(0.001))


@pytest.mark.slow
def test_all_restart_if_a_library_has_kept_a_part_of_the_old_runtime(
    communication, tmp_path, capsys
):
    calm, disturbed = estimator(with_a_librarys_table), estimator(with_a_librarys_table)
    expected = calm.fit((X, Y), 2, 10, verbose=0)
    killer = fault("on_train_batch_begin", 8, tmp_path / "mark")
    assert_same_logs(disturbed.fit((X, Y), 2, 10, callbacks=[killer], verbose=0), expected)
    assert ("Restarting all workers" in capsys.readouterr().out) == (communication == "strategy")
    assert_same_weights(disturbed, calm, 0)


def of_20_megabytes(config):
    layers = [keras.layers.Dense(1300), keras.layers.Dropout(0.3), keras.layers.Dense(1300)]
    return small_regressor(*layers, optimizer="adam")


@pytest.mark.slow
def test_two_of_three_workers_killed_at_once_with_a_large_state(tmp_path, capsys):
    with estimator(of_20_megabytes, 3) as calm, estimator(of_20_megabytes, 3) as disturbed:
        expected = calm.fit((X, Y), 3, 10, verbose=0)
        faults = [struck_together((0, 2), 15, tmp_path, lambda: os.kill(os.getpid(), 9))]
        hooks = [*faults, noting_processes(tmp_path)]
        assert_same_logs(disturbed.fit((X, Y), 3, 10, callbacks=hooks, verbose=0), expected)
    assert capsys.readouterr().out.count("Lost") == 1
    assert processes_of(tmp_path, 3) == [2, 1, 2]
    assert_same_weights(disturbed, calm, 0)


@pytest.mark.slow
def test_a_killed_controller_frees_its_placement_group_and_is_replaced():
    calm, disturbed = estimator(regressor), estimator(regressor)
    calm.fit((X, Y), 2, verbose=0)
    disturbed.fit((X, Y), verbose=0)
    groups = ray.util.placement_group_table
    reserved = [key for key, group in groups().items() if group["state"] == "CREATED"]
    assert reserved
    actors = ray._private.state.actors().values()
    controllers = [
        a for a in actors if (a["ActorClassName"], a["State"]) == ("TrainController", "ALIVE")
    ]
    for controller in controllers:
        os.kill(controller["Pid"], signal.SIGKILL)

    deadline = time.monotonic() + 30
    while any(groups()[key]["state"] != "REMOVED" for key in reserved):
        assert time.monotonic() < deadline, "the placement group has leaked"
        time.sleep(0.2)
    disturbed.fit((X, Y), verbose=0)
    assert_same_weights(disturbed, calm, 0)


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_a_slow_one_waited_for(
    communication, tmp_path, capsys, monkeypatch
):
    calm, disturbed = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit((X, Y), 3, 10, verbose=0)
    monkeypatch.setenv("ORCALIKE_FREEZE_TIMEOUT_S", "6")
    slow = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: time.sleep(8 * (epoch == 0))
    )
    frozen = fault("on_train_batch_begin", 8, tmp_path / "pid", how=signal.SIGSTOP)
    history = disturbed.fit((X, Y), 3, 10, callbacks=[slow, frozen], verbose=0)

    line = r"Lost worker 1 on .*, silent for \d+ s .*end of epoch 1 \(failure 1 of 3\)\n"
    assert re.fullmatch(line, capsys.readouterr().out)
    assert_same_weights(disturbed, calm, 0)
    assert_same_logs(history, expected)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_an_executor_lost_while_it_computes_before_it_hands_over_and_for_good(
    spark, tmp_path, capsys, monkeypatch
):
    noted, struck = tmp_path / "executor", tmp_path / "struck"

    def deadly(batches):
        executor = next(p for p in psutil.Process().parents() if p.name() == "java")
        noted.write_text(str(executor.pid))
        if not struck.exists():
            struck.touch()
            executor.kill()
        yield from batches

    def after_another_loss(store, readers, exact):
        monkeypatch.undo()
        os.kill(int(noted.read_text()), signal.SIGKILL)
        return store.read(readers, exact=exact)

    df = frame(spark, features=X, label=Y)
    calm, disturbed = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit(df, 2, 10, verbose=0)
    monkeypatch.setattr(RayBlocks, "read", after_another_loss)
    history = disturbed.fit(df.mapInArrow(deadly, df.schema), 2, 10, verbose=0)

    assert re.fullmatch(r"Lost .*Spark's.*; retrying \(failure 1 of 3\)\n", capsys.readouterr().out)
    assert_same_weights(disturbed, calm, 0)
    assert_same_logs(history, expected)

    # Ray itself does this to a restarted executor, at a time that no test can choose.
    monkeypatch.setenv("ORCALIKE_START_TIMEOUT_S", "90")
    (name,) = [name for name in ray.util.list_named_actors() if name.startswith("raydp-executor")]
    ray.kill(ray.get_actor(name))
    assert_same_logs(disturbed.evaluate(df, verbose=0), calm.evaluate((X, Y), verbose=0))


@pytest.mark.slow
def test_workers_that_cannot_reach_each_other_give_up(monkeypatch):
    def unreachable(places, call, **options):  # no TCP connection goes to a multicast address
        places = [(node, f"224.0.0.1:{address.rpartition(':')[2]}") for node, address in places]
        return arrange(places, call, **options)

    arrange = rendezvous.arrange
    monkeypatch.setattr(rendezvous, "arrange", unreachable)
    message = r"cannot connect to the one at 224\.0\.0\.1:\d+ .*firewall"
    with estimator(regressor, 3, communication="strategy") as est:
        with pytest.raises(orcalike.ClusterError, match=message):
            est.fit((X, Y))
        monkeypatch.undo()
        assert est.fit((X, Y), verbose=0).epoch == [0]


@pytest.mark.slow
def test_a_controller_killed_while_it_replaces_a_worker_and_the_next_as_it_starts(tmp_path):
    def controllers():
        actors = (a for a in ray._private.state.actors().values() if a["State"] == "ALIVE")
        return {a["Pid"] for a in actors if a["ActorClassName"] == "TrainController"}

    def kill_the_controllers():
        while not (tmp_path / "mark").exists():
            time.sleep(0.02)
        for _ in range(2):
            while not (new := controllers() - killed):
                time.sleep(0.02)
            for pid in new:
                os.kill(pid, signal.SIGKILL)
            killed.update(new)

    killed = set()
    calm, disturbed = estimator(regressor), estimator(regressor)
    calm.fit((X, Y), 2, 10, verbose=0)
    threading.Thread(target=kill_the_controllers, daemon=True).start()
    killer = fault("on_train_batch_begin", 8, tmp_path / "mark")
    disturbed.fit((X, Y), 2, 10, callbacks=[killer], verbose=0)
    assert_same_weights(disturbed, calm, 0)
    assert len(killed) >= 2
