"""The survivors of a loss stay up, and go on from a state that is a moment old."""

import re
import signal
import threading
import time

import keras
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    regressor,
    small_regressor,
    struck_together,
    with_dropout,
    with_trackers,
)

import orcalike
from orcalike.runtime.ray import execution
from orcalike.runtime.ray.members import Members
from orcalike.worker.loops import fit_loop, step_loop
from threaded.cluster import die
from threaded.faults import StepLog, fault, slow_steps, snapshot_each_step

X, Y = classified_rows(60)
OPTIONS = {"epochs": 3, "batch_size": 10, "verbose": 0}


def with_all_kinds_of_state(config):
    layers = keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    return small_regressor(*layers, optimizer=keras.optimizers.Adam(0.01), metrics=["mae"])


def hooks_that_must_not_run_twice():
    class Halving(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.epochs, self.steps = 0, []
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2

        def on_epoch_begin(self, epoch, logs=None):
            self.epochs += 1

        def on_train_batch_end(self, batch, logs=None):
            self.steps.append(batch)

    return [Halving(), keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7)]


@pytest.mark.slow
@pytest.mark.parametrize("check", ["warn", "off"])
def test_a_new_worker_merges_an_eager_steps_metrics_as_the_survivor_does(check, tmp_path):
    calm, est = (estimator(with_trackers("eager"), check=check) for _ in range(2))
    data = X, (Y[:, None] == 0).astype("f4")
    killer = fault("on_epoch_begin", 6, tmp_path / "mark")
    assert_same_logs(est.fit(data, callbacks=[killer], **OPTIONS), calm.fit(data, **OPTIONS))
    assert (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("workers", "victims", "mode"),
    [(3, [0], "global"), (3, [1, 2], "local"), (2, [0, 1], "local"), (1, [0], "global")],
)
def test_a_fit_goes_on_from_its_last_snapshot_bit_for_bit(
    workers, victims, mode, monkeypatch, tmp_path, capsys
):
    calm, est = (estimator(with_all_kinds_of_state, workers, batch_norm=mode) for _ in range(2))
    expected = calm.fit((X, Y), callbacks=hooks_that_must_not_run_twice(), **OPTIONS)
    snapshot_each_step(monkeypatch)
    hooks, log = hooks_that_must_not_run_twice(), StepLog(tmp_path)
    faults = [struck_together(victims, 9, tmp_path, die)]
    history = est.fit((X, Y), callbacks=[*hooks, log.callback(), *faults], **OPTIONS)

    line = r"Lost worker .*; resuming from step 3 of epoch 2 \(failure 1 of 3\)\n"
    assert re.fullmatch(line, capsys.readouterr().out)
    assert_same_weights(est, calm, 0)
    assert dict(history) == dict(expected)
    assert (hooks[0].epochs, hooks[0].steps) == (3, [*range(6)] * 3)
    for rank in range(workers):
        assert log.steps(rank) == list(range(1, 19))
        assert len(log.workers(rank)) == 1 + (rank in victims)


def test_a_snapshot_waits_for_accumulated_gradients_and_never_forgets_a_stop(monkeypatch, tmp_path):
    def accumulating(config):
        return small_regressor(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 3

    calm, est = estimator(accumulating), estimator(accumulating)
    expected = calm.fit((X, Y), callbacks=[Stop()], **OPTIONS)
    snapshot_each_step(monkeypatch)
    faults = [
        fault("on_train_batch_end", 2, tmp_path / "inside"),
        fault("on_epoch_end", 2, tmp_path / "stopped"),
    ]
    history = est.fit((X, Y), callbacks=[Stop(), *faults], **OPTIONS)
    assert (tmp_path / "stopped").exists()
    assert_same_weights(est, calm, 0)
    assert dict(history) == dict(expected)


def test_an_epoch_is_repeated_for_a_batch_hook_whose_state_cannot_be_kept(monkeypatch, tmp_path):
    class Distinct(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.seen = set()

        def on_train_batch_end(self, batch, logs=None):
            self.seen.add(batch)

        def on_epoch_end(self, epoch, logs=None):
            logs["steps"] = len(self.seen)

    snapshot_each_step(monkeypatch)
    hooks = [Distinct(), fault("on_train_batch_begin", 9, tmp_path / "mark")]
    assert estimator(regressor).fit((X, Y), callbacks=hooks, **OPTIONS)["steps"] == [6, 6, 6]


def test_a_survivor_whose_layer_a_callback_has_frozen_traces_like_a_new_worker(tmp_path):
    class Freeze(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.layers[0].trainable = False  # which Keras ignores until it compiles again

    calm, est = estimator(with_dropout), estimator(with_dropout)
    calm.fit((X, Y), callbacks=[Freeze()], **OPTIONS)
    est.fit((X, Y), callbacks=[Freeze(), fault("on_epoch_begin", 6, tmp_path / "mark")], **OPTIONS)
    assert_same_weights(est, calm, 0)


def test_a_node_lost_before_the_first_call(cluster, nodes):
    nodes(first=1, second=1, third=1)
    with estimator(regressor) as est:
        time.sleep(0.2)
        cluster.remove_node("second")
        assert est.fit((X, Y), verbose=0).epoch == [0]


def test_a_spare_takes_the_seat_and_no_process_is_waited_for(cluster, monkeypatch, tmp_path):
    calm, est = estimator(with_dropout), estimator(with_dropout, spare_workers=1)
    expected = calm.fit((X, Y), **OPTIONS)
    monkeypatch.setattr(cluster, "starts_workers", False)
    monkeypatch.setenv("ORCALIKE_START_TIMEOUT_S", "20")
    killer = fault("on_train_batch_begin", 9, tmp_path / "mark", 0)
    assert_same_logs(est.fit((X, Y), callbacks=[killer], **OPTIONS), expected)
    assert_same_weights(est, calm, 0)
    est.shutdown()


def test_spares_need_room():
    with pytest.raises(orcalike.ClusterError, match=r"num_workers=2, spare_workers=63.*at most 64"):
        estimator(regressor, spare_workers=63)
    with pytest.raises(orcalike.ArgumentError, match="spare_workers"):
        estimator(regressor, spare_workers=-1)


def with_live_layers(config):
    layers = keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    return small_regressor(*layers, optimizer=keras.optimizers.SGD(0.01, momentum=0.5))


def test_a_checkpoint_resumes_on_any_number_of_workers(tmp_path):
    calm = estimator(with_live_layers, 1)
    expected = calm.fit((X, Y), 3, 7, verbose=0)
    for epochs, workers in enumerate((3, 2, 5), 1):
        est = estimator(with_live_layers, workers, model_dir=tmp_path)
        history = est.fit((X, Y), epochs, 7, resume=True, verbose=0)
    assert_same_weights(est, calm)
    assert_same_logs(history, expected)


def test_an_elastic_fit_shrinks_and_grows_around_its_survivors(cluster, nodes, tmp_path, capsys):
    def change_the_nodes(epoch, logs):
        if epoch == 0:
            cluster.remove_node("first")
        if epoch == 2:
            cluster.slots["fourth"] = 1

    calm = estimator(with_live_layers, 1)
    expected = calm.fit((X, Y), 6, 7, verbose=0)
    nodes(first=1, second=1, third=1)
    with estimator(with_live_layers, (2, 3)) as est:
        hooks = [(log := StepLog(tmp_path)).callback(), slow_steps()]
        history = est.fit((X, Y), 6, 7, callbacks=hooks, on_epoch=change_the_nodes, verbose=0)

    lines = re.findall("Going on with (.) worker|^Lost", capsys.readouterr().out, re.M)
    assert lines == ["", "2", "3"]
    assert len({worker for rank in range(3) for worker in log.workers(rank)}) == 4
    assert_same_weights(est, calm)
    assert_same_logs(history, expected)


def test_a_draining_node_is_left_without_losing_a_step(cluster, nodes, tmp_path, capsys):
    expected = (calm := estimator(with_dropout)).fit((X, Y), 6, 10, verbose=0)
    nodes(first=1, second=1, third=1)
    with estimator(with_dropout, max_failures=0) as est:
        hooks = [(log := StepLog(tmp_path)).callback(), slow_steps()]
        drain = lambda *_: cluster.draining.add("second")  # noqa: E731
        history = est.fit((X, Y), 6, 10, callbacks=hooks, on_epoch=drain, verbose=0)

    assert capsys.readouterr().out == "Committing, because second will leave the cluster\n"
    assert log.steps(0) == log.steps(1) == list(range(1, 37))
    assert [len(log.workers(rank)) for rank in range(2)] == [1, 2]
    assert_same_weights(est, calm, 0)
    assert_same_logs(history, expected)


def test_all_restart_when_ray_train_can_replace_no_more(cluster, nodes, tmp_path):
    def lose_a_node(epoch, logs):
        if epoch == 0:
            cluster.remove_node("second")

    expected = (calm := estimator(with_dropout)).fit((X, Y), 6, 10, verbose=0)
    nodes(first=1, second=1, third=1)
    cluster.groups.clear()
    with estimator(with_dropout) as est:
        hooks = [fault("on_train_batch_begin", 30, tmp_path / "mark", 0, die), slow_steps()]
        history = est.fit((X, Y), 6, 10, callbacks=hooks, on_epoch=lose_a_node, verbose=0)
    assert len(cluster.groups) == 2
    assert_same_weights(est, calm, 0)
    assert_same_logs(history, expected)


def test_after_sigterm_a_fit_commits_and_goes_on_if_the_programs_handler_returns(
    monkeypatch, tmp_path
):
    assert threading.current_thread() is threading.main_thread()
    monkeypatch.setattr(fit_loop, "_SNAPSHOT_EVERY_S", 1000)
    calm, est, log, seen = estimator(regressor), estimator(regressor), StepLog(tmp_path), []
    expected = calm.fit((X, Y), 1, 2, verbose=0)

    def handler(*_):
        time.sleep(0.3)
        seen.append((int(est.get_model().optimizer.iterations), log.steps(0)[-1]))

    sigterm = fault("on_train_batch_end", 2, tmp_path / "mark", 0, lambda: signal.raise_signal(15))
    before = signal.signal(signal.SIGTERM, handler)
    try:
        history = est.fit((X, Y), 1, 2, callbacks=[log.callback(), sigterm, slow_steps()])
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)
    ((kept, done),) = seen
    assert 2 <= kept == done < 30
    assert log.steps(0) == list(range(1, 31))
    assert_same_weights(est, calm, 0)
    assert_same_logs(history, expected)


def test_workers_that_report_progress_are_not_asked_if_they_live(monkeypatch):
    asked, check_alive = [], Members.check_alive

    def noting(members, seated=True, **options):
        asked.append(seated)
        return check_alive(members, seated=seated, **options)

    monkeypatch.setattr(Members, "check_alive", noting)
    monkeypatch.setattr(execution, "seconds_between_checks", lambda workers: 0)
    monkeypatch.setattr(step_loop, "_REPORT_EVERY_S", 0)
    estimator(regressor).fit((X, Y), 1, 5, callbacks=[slow_steps()], verbose=0)
    assert asked.count(False) >= 3
