"""A large state moves once. The limits are lowered here, so that any state is large."""

import collections
import gc
import threading
import weakref

import keras
import numpy as np
import pytest
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    classifier,
    embedder,
    estimator,
    plain_twin,
    small_regressor,
    table,
    with_dropout,
)

import orcalike
from orcalike.data.blocks import fetch
from orcalike.errors import DataLost
from orcalike.runtime.ray import execution
from orcalike.state import parcels, snapshots, transport
from orcalike.worker import scans
from threaded.faults import fault, snapshot_each_step

X, Y = classified_rows(60)
OPTIONS = {"epochs": 3, "batch_size": 10, "verbose": 0}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the sendings of the variables, the commits that carry them, and the scans."""
    monkeypatch.setattr(transport, "LARGE_BYTES", 1)
    monkeypatch.setattr(parcels, "CHUNK_BYTES", 50)
    counts = collections.Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, **k: (counts.update([name]), function(*a, **k))[1]
        )

    count(execution, "stored_arrays")
    count(transport.ThroughStore, "commit")
    count(scans, "scan")
    return counts


def test_it_trains_as_in_keras_and_warm_workers_are_not_sent_it_again(calls):
    est, plain = assert_like_keras(classifier, (X, Y), 3)
    np.testing.assert_allclose(est.predict(X), plain(X), atol=1e-5)
    assert calls["stored_arrays"] == 1
    assert calls["commit"] == 3 * 3  # by each worker: of no epoch, and of each of two


def test_sparse_updates_are_not_taken_for_no_change():
    assert_like_keras(embedder, (np.abs(X[:, :2] * 8).astype("int64"), X[:, 3]), 2)


def test_an_epoch_scans_each_variable_once_whatever_hooks_it_has(calls):
    def scans_of(epochs):
        calls.clear()
        hooks = [keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: None)]
        est.fit((X, Y), epochs, 30, validation_data=(X, Y), callbacks=hooks, verbose=0)
        return calls["scan"]

    model = (est := estimator(classifier)).get_model()
    variables = len(model.weights + model.optimizer.variables)
    assert scans_of(5) - scans_of(2) == 3 * 2 * variables


def test_what_hooks_change_after_the_scan_is_committed_and_checkpointed(tmp_path):
    def best():
        return [keras.callbacks.EarlyStopping("loss", mode="max", patience=9, **restoring)]

    restoring = {"restore_best_weights": True}
    first, est = estimator(classifier), estimator(classifier, model_dir=tmp_path)
    first.fit((X, Y), 1, 10, verbose=0)
    est.fit((X, Y), callbacks=(hooks := best()), **OPTIONS)
    assert_same_weights(est, first, 0)
    np.testing.assert_equal(hooks[0].best_weights, first.get_model().get_weights())
    resumed = estimator(classifier, model_dir=tmp_path)
    resumed.fit((X, Y), callbacks=best(), resume=True, **OPTIONS)
    assert_same_weights(resumed, first, 0)


def test_a_hook_that_changes_a_large_slot_on_rank_0_changes_it_everywhere():
    class Forget(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            for slot in self.model.optimizer.momentums * (orcalike.worker_context().rank == 0):
                slot.assign(slot * 0)

    def creator(config):
        layers = keras.layers.Dense(300), keras.layers.Dense(300)
        return small_regressor(*layers, optimizer=keras.optimizers.SGD(0.001, momentum=0.9))

    plain = plain_twin(est := estimator(creator), creator)
    for model, data in ((est, [(X, Y)]), (plain, [X, Y])):
        model.fit(*data, callbacks=[Forget()], shuffle=False, **OPTIONS)
    assert_same_weights(est, plain)
    assert not any(np.any(slot) for slot in est.get_model().optimizer.momentums)


def test_a_loss_before_the_first_commit_starts_the_optimizer_afresh(monkeypatch, tmp_path):
    monkeypatch.setattr(snapshots, "MAX_BYTES", 0)
    calm, est = estimator(classifier), estimator(classifier)
    calm.fit((X, Y), **OPTIONS)
    est.fit((X, Y), callbacks=[fault("on_train_batch_begin", 3, tmp_path / "mark")], **OPTIONS)
    assert_same_weights(est, calm, 0)


def test_weights_of_a_type_that_numpy_does_not_know(monkeypatch):
    def creator(config):
        return small_regressor(keras.layers.Dense(8, dtype="bfloat16"))

    (est := estimator(creator)).fit((X, Y), **OPTIONS)
    monkeypatch.undo()
    (small := estimator(creator)).fit((X, Y), **OPTIONS)
    np.testing.assert_equal(est.get_model().get_weights(), small.get_model().get_weights())


def test_the_driver_keeps_no_live_model_and_builds_one_only_when_asked():
    def creator(config):
        model = classifier(config)
        if threading.current_thread() is threading.main_thread():
            vars(threading.current_thread()).setdefault("models", []).append(weakref.ref(model))
        return model

    est, rows = estimator(creator), table(features=X, label=Y)
    for _ in range(2):
        est.fit(rows, callbacks=[keras.callbacks.EarlyStopping("loss")], verbose=0)
        est.evaluate(rows, verbose=0)
    gc.collect()
    models = vars(threading.current_thread()).pop("models")
    assert [model() for model in models] == [None]


@pytest.mark.parametrize("fits_a_snapshot", [True, False])
def test_a_replacement_gets_the_state_from_a_peer_that_has_one(
    fits_a_snapshot, calls, monkeypatch, tmp_path, capsys
):
    calm, est = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit((X, Y), **OPTIONS)
    snapshot_each_step(monkeypatch)
    monkeypatch.setattr(snapshots, "MAX_BYTES", 2**20 * fits_a_snapshot)
    calls.clear()
    killer = fault("on_train_batch_begin", 9, tmp_path / "mark", 0)
    assert_same_logs(est.fit((X, Y), callbacks=[killer], **OPTIONS), expected)
    assert_same_weights(est, calm, 0)
    assert calls["stored_arrays"] == 2 - fits_a_snapshot
    place = "step 3 of epoch 2" if fits_a_snapshot else "the end of epoch 1"
    assert f"resuming from {place}" in capsys.readouterr().out


def test_a_commit_that_has_lost_a_part_counts_for_nothing(monkeypatch, capsys):
    def lose_one(epoch, logs):
        if epoch == 0:
            monkeypatch.setattr(transport, "fetch", fail_once)

    def fail_once(*_):
        monkeypatch.setattr(transport, "fetch", fetch)
        raise DataLost("a commit")

    calm, est = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit((X, Y), **OPTIONS)
    assert_same_logs(est.fit((X, Y), on_epoch=lose_one, **OPTIONS), expected)
    assert_same_weights(est, calm, 0)
    assert "had committed; resuming from the end of epoch 1" in capsys.readouterr().out


def test_a_full_disk_is_named_and_the_last_state_stays(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = (est := estimator(classifier)).get_model()
    monkeypatch.setattr(parcels.os, "pwrite", full)
    with pytest.raises(orcalike.StorageError, match=r"No space left.*scratch_dir"):
        est.fit((X, Y), **OPTIONS)
    assert_same_weights(est, before, 0)
