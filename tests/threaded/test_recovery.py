"""A lost worker or node changes no result, and a wait that cannot end is an error."""

import itertools
import re
import time

import keras
import numpy as np
import pandas as pd
import pytest
import sequences
import tensorflow as tf
from local.test_resume_creators import Job, shuffled
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    regressor,
    with_dropout,
)

import orcalike
from orcalike.data.batches import materialize
from orcalike.utils import phases
from orcalike.worker.loops import eval_loop
from orcalike.worker.loops.eval_loop import reread
from threaded.cluster import die
from threaded.faults import fault, once

X, Y = classified_rows(60)


def test_workers_killed_in_a_step_in_validation_and_before_a_commit(tmp_path, capsys):
    def callbacks(name):
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=100)
        return [plateau, keras.callbacks.CSVLogger(tmp_path / name)]

    options = {"epochs": 5, "batch_size": 10, "validation_data": (X, Y), "verbose": 0}
    calm, disturbed = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit((X, Y), callbacks=callbacks("calm.csv"), **options)
    faults = [
        fault("on_train_batch_begin", 15, tmp_path / "step"),
        fault("on_test_batch_end", 24, tmp_path / "validation"),
        fault("on_epoch_end", 30, tmp_path / "logged", rank=0),
    ]
    history = disturbed.fit((X, Y), callbacks=callbacks("log.csv") + faults, **options)

    lines = capsys.readouterr().out.splitlines()
    for number, (line, rank) in enumerate(zip(lines, (1, 1, 0), strict=True), 1):
        place = rf"resuming from the end of epoch {number + 1} \(failure {number} of 3\)"
        assert re.fullmatch(rf"Lost worker {rank} on .*; {place}", line)
    assert_same_weights(disturbed, calm, 0)
    assert_same_logs(history, expected)
    assert pd.read_csv(tmp_path / "log.csv")["epoch"].tolist() == [0, 1, 2, 3, 4]


def test_a_worker_killed_in_evaluate_in_predict_and_while_idle(cluster, tmp_path, capsys):
    def deadly_creator(config, batch_size):
        once(tmp_path / "predict", 0, die)
        return batches_of(X)(config, batch_size)

    est, calm = estimator(regressor, 1), estimator(regressor, 1)
    scores, outputs = est.evaluate((X, Y), 10, verbose=0), est.predict(X)
    killer = fault("on_test_batch_end", 0, tmp_path / "evaluate", rank=0)
    assert_same_logs(est.evaluate((X, Y), 10, callbacks=[killer], verbose=0), scores)
    np.testing.assert_allclose(est.predict(deadly_creator, 10), outputs, atol=1e-6)
    assert capsys.readouterr().out.count("; retrying (failure 1 of 3)\n") == 2

    calm.fit((X, Y), 2, 10, verbose=0)
    est.fit((X, Y), 1, 10, verbose=0)
    for worker in [worker for group in cluster.groups for worker in group.workers]:
        worker.kill("killed")
    est.fit((X, Y), 1, 10, verbose=0)
    assert_same_weights(est, calm, 0)
    assert capsys.readouterr().out == ""


def test_when_retries_run_out_the_last_good_state_is_still_there(tmp_path):
    calm, est = estimator(regressor, 1), estimator(regressor, 1, max_failures=0)
    calm.fit((X, Y), 1, 10, verbose=0)
    killer = fault("on_train_batch_begin", 8, tmp_path / "mark", rank=0)
    with pytest.raises(orcalike.ClusterError, match=r"Lost worker 0 on .* than max_failures=0"):
        est.fit((X, Y), 3, 10, callbacks=[killer], verbose=0)
    assert_same_weights(est, calm, 0)


def test_running_out_of_memory_twice_ends_the_retries(tmp_path, capsys):
    def greedy(epoch, logs):
        if epoch == 1 and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            np.ones(2**50)
        elif epoch == 1:  # as TensorFlow does, after it has tried for ten seconds
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    est = estimator(regressor, 1, max_failures=10)
    hog = keras.callbacks.LambdaCallback(on_epoch_begin=greedy)
    message = "second time, after the end of epoch 1. Lower `batch_size`.*`memory_per_worker`"
    with pytest.raises(orcalike.ClusterError, match=message):
        est.fit(batches_of(X, Y), 2, callbacks=[hog], verbose=0)
    assert capsys.readouterr().out.count("ran out of memory; resuming") == 1


def test_a_wait_for_other_work_is_explained_and_ends(cluster, monkeypatch, capsys):
    monkeypatch.setenv("ORCALIKE_START_TIMEOUT_S", "1.5")
    monkeypatch.setattr(cluster, "starts_workers", False)
    est = estimator(regressor, 1, cores_per_worker=1)
    with pytest.raises(orcalike.ClusterError, match=r"only 0 came up in 2 s.*Free some resources"):
        est.evaluate((X, Y))
    assert capsys.readouterr().out.count("for other work to free resources for 1 worker") == 1

    monkeypatch.undo()
    assert est.evaluate((X, Y), verbose=0)["loss"] > 0


def test_a_collective_has_a_deadline_and_the_log_says_who_waited_for_what(
    monkeypatch, tmp_path, caplog
):
    est = estimator(regressor)
    est.fit((X, Y), verbose=0)
    monkeypatch.setenv("ORCALIKE_COLLECTIVE_TIMEOUT_S", "1")
    monkeypatch.setattr(phases, "_REPORT_EVERY_S", 0.5)
    hang = fault("on_epoch_begin", 2, tmp_path / "mark", action=lambda: time.sleep(2))
    with pytest.raises(orcalike.ClusterError, match="Worker 0 gave up after 1 s of waiting for"):
        est.fit((X, Y), callbacks=[hang], verbose=0)

    assert re.search("Worker 0 on .* waiting for the other workers to compare their", caplog.text)
    assert re.search("Worker 1 on .* running the callbacks' `on_epoch_begin`", caplog.text)
    monkeypatch.undo()
    assert est.fit((X, Y), verbose=0).epoch == [0]


def test_rows_that_come_back_changed_are_never_mixed_with_the_old(monkeypatch, tmp_path, capsys):
    def fetch(reference, what):
        digest, block = reference.get()
        is_rebuilt = (tmp_path / "mark").exists() and next(readings_since_loss) < 2
        return digest + is_rebuilt, block

    readings_since_loss = itertools.count()
    monkeypatch.setattr(materialize, "fetch", fetch)
    killer = fault("on_train_batch_begin", 8, tmp_path / "mark")
    estimator(regressor).fit((X, Y), 2, 10, callbacks=[killer], verbose=0)
    assert "for which their source now gives others; resuming" in capsys.readouterr().out


def test_a_finished_fit_is_known_again_by_other_workers_though_one_dies_while_it_reads(
    tmp_path, monkeypatch, capsys
):
    def dying_once(*arguments):
        once(tmp_path / "mark", 1, die)
        return reread(*arguments)

    history = Job(tmp_path).start().fit(shuffled)
    monkeypatch.setattr(eval_loop, "reread", dying_once)
    assert Job(tmp_path).start(workers=3).fit(shuffled) == history
    assert "retrying (failure 1 of 3)" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [3, 9])
def test_buckets_give_one_workers_result_also_after_a_failure(tmp_path, workers):
    table = sequences.texts(61, 30)
    options = {"epochs": 2, "batch_size": 6, "bucket_by_length": True, "verbose": 0}
    one, several = estimator(sequences.masked, 1), estimator(sequences.masked, workers)
    expected = one.fit(table, **options)
    strike = fault("on_train_batch_begin", 15, tmp_path / "mark")
    assert_same_logs(several.fit(table, callbacks=[strike], **options), expected)
    assert_same_weights(several, one)
    assert (tmp_path / "mark").exists()
