"""A lost worker or executor changes no result."""

import os
import re
import signal
import time

import keras
import numpy as np
import pandas as pd
import psutil
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    frame,
    regressor,
    with_dropout,
)

import orcalike
from orcalike.data.sources import spark as spark_source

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


@pytest.mark.slow
def test_workers_killed_in_a_step_in_validation_and_before_a_commit(spark, tmp_path, capsys):
    def callbacks(name):
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=100)
        return [plateau, keras.callbacks.CSVLogger(tmp_path / name)]

    df = frame(spark, features=X, label=Y)
    options = {"epochs": 5, "batch_size": 10, "validation_data": (X, Y), "verbose": 0}
    calm, disturbed = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit(df, callbacks=callbacks("calm.csv"), **options)
    faults = [
        fault("on_train_batch_begin", 15, tmp_path / "step"),
        fault("on_test_batch_end", 24, tmp_path / "validation"),
        fault("on_epoch_end", 30, tmp_path / "logged", rank=0),
    ]
    history = disturbed.fit(df, callbacks=callbacks("log.csv") + faults, **options)

    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3
    for number, (line, rank) in enumerate(zip(lines, (1, 1, 0), strict=True), 1):
        # TensorFlow may end the other worker before the driver has looked.
        place = rf"resuming from the end of epoch {number + 1} \(failure {number} of 3\)"
        assert re.fullmatch(rf"Lost .*worker {rank} on .*; {place}", line)
    assert_same_weights(disturbed, calm, 0)
    assert_same_logs(history, expected)
    assert pd.read_csv(tmp_path / "log.csv")["epoch"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_a_slow_one_waited_for(tmp_path, capsys, monkeypatch):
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
def test_a_worker_killed_in_evaluate_in_predict_and_while_idle(tmp_path, capsys):
    def deadly_creator(config, batch_size):
        for start in range(0, len(X), batch_size):
            if start == 30:
                strike_once(tmp_path / "predict", 0)
            yield X[start : start + batch_size]

    est = estimator(with_dropout, 1)
    scores, outputs = est.evaluate((X, Y), 10, verbose=0), est.predict(X)
    killer = fault("on_test_batch_end", 0, tmp_path / "evaluate", rank=0)
    assert_same_logs(est.evaluate((X, Y), 10, callbacks=[killer], verbose=0), scores)
    np.testing.assert_allclose(est.predict(deadly_creator, 10), outputs, atol=1e-6)
    assert capsys.readouterr().out.count("; retrying (failure 1 of 3)\n") == 2

    pid = tmp_path / "pid"
    note = keras.callbacks.LambdaCallback(on_train_end=lambda _: pid.write_text(str(os.getpid())))
    calm = estimator(with_dropout, 1)
    for model in (calm, calm, est):
        model.fit((X, Y), 1, 10, callbacks=[note], verbose=0)
    os.kill(int(pid.read_text()), signal.SIGKILL)
    psutil.wait_procs([p for p in psutil.process_iter() if p.pid == int(pid.read_text())], 10)
    est.fit((X, Y), 1, 10, verbose=0)
    assert_same_weights(est, calm, 0)


@pytest.mark.slow
def test_when_retries_run_out_the_last_good_state_is_still_there(tmp_path):
    calm, est = estimator(with_dropout, 1), estimator(with_dropout, 1, max_failures=0)
    calm.fit((X, Y), 1, 10, verbose=0)
    killer = fault("on_train_batch_begin", 8, tmp_path / "mark", rank=0)
    with pytest.raises(orcalike.ClusterError, match=r"Lost worker 0 on .* than max_failures=0"):
        est.fit((X, Y), 3, 10, callbacks=[killer], verbose=0)
    assert_same_weights(est, calm, 0)


def test_running_out_of_memory_twice_ends_the_retries(capsys):
    def greedy(epoch, logs):
        import tensorflow as tf

        if epoch == 1:
            tf.ones([2**24, 2**24])

    est = estimator(regressor, 1, max_failures=10)
    hog = keras.callbacks.LambdaCallback(on_epoch_begin=greedy)
    message = "second time, after the end of epoch 1. Lower `batch_size`.*`memory_per_worker`"
    with pytest.raises(orcalike.ClusterError, match=message):
        est.fit(batches_of(X, Y), 2, callbacks=[hog], verbose=0)
    assert capsys.readouterr().out.count("ran out of memory; resuming") == 1


@pytest.mark.slow
def test_an_executor_lost_while_it_computes_and_before_it_hands_over(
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

    def after_another_loss(readers):
        monkeypatch.undo()
        os.kill(int(noted.read_text()), signal.SIGKILL)
        return spark_source.blocks_from(readers)

    df = frame(spark, features=X, label=Y)
    calm, disturbed = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit(df, 2, 10, verbose=0)
    monkeypatch.setattr(spark_source, "blocks_from", after_another_loss)
    history = disturbed.fit(df.mapInArrow(deadly, df.schema), 2, 10, verbose=0)

    assert re.fullmatch(r"Lost .*Spark's.*; retrying \(failure 1 of 3\)\n", capsys.readouterr().out)
    assert_same_weights(disturbed, calm, 0)
    assert_same_logs(history, expected)
