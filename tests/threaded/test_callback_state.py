"""What a callback has gathered outlasts a loss and a restart, and its settings are the user's."""

import collections
import dataclasses
import shutil
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from support import (
    assert_same_weights,
    classified_rows,
    estimator,
    in_row_order_2,
    regressor,
    with_dropout,
)

import orcalike
from threaded.cluster import die
from threaded.faults import fault, snapshot_each_step

X, Y = classified_rows(20)
Callback = keras.callbacks.Callback


@dataclasses.dataclass
class Tally:
    count: int = 0


class Stopper(Callback):
    """Stops after its fourth epoch, which `count` must find out."""

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = self.count(epoch) == 4


class InDeque(Stopper):
    def on_train_begin(self, logs=None):
        self.window = collections.deque(maxlen=4)

    def count(self, epoch):
        self.window.append(epoch)
        return len(self.window)


class InObject(Stopper):
    def on_train_begin(self, logs=None):
        self.tally = Tally()

    def count(self, epoch):
        self.tally.count += 1
        return self.tally.count


class InObjects(Stopper):
    def on_train_begin(self, logs=None):
        self.tallies = []
        self.layer = self.model.layers[0]

    def count(self, epoch):
        assert self.layer is self.model.layers[0]
        self.tallies.append(Tally())
        return self.tallies.count(Tally())


def in_closure():
    seen = 0

    class InClosure(Stopper):
        def count(self, epoch):
            nonlocal seen
            seen += 1
            return seen

    return InClosure()


def interrupt(epoch, logs):
    if epoch == 1:
        raise KeyboardInterrupt


@pytest.mark.parametrize("make", [InDeque, InObject, InObjects, in_closure])
def test_state_of_any_kind_outlasts_a_loss(tmp_path, make):
    hooks = [make(), fault("on_epoch_begin", 3, tmp_path / "mark")]
    assert estimator(regressor).fit((X, Y), 9, callbacks=hooks, verbose=0).epoch == [0, 1, 2, 3]
    assert (tmp_path / "mark").exists()


def test_a_commit_does_not_see_what_a_callback_gathers_later(tmp_path):
    def die_after_the_others_hook():
        while not (tmp_path / "gathered").exists():
            time.sleep(0.01)
        die()

    hooks = [
        InDeque(),
        fault("on_epoch_end", 3, tmp_path / "gathered", rank=0, action=lambda: None),
        fault("on_epoch_end", 3, tmp_path / "mark", action=die_after_the_others_hook),
    ]
    assert estimator(regressor).fit((X, Y), 9, callbacks=hooks, verbose=0).epoch == [0, 1, 2, 3]
    assert (tmp_path / "mark").exists()


def fit_in(folder, callback, **options):
    est = estimator(regressor, 1, model_dir=folder)
    return est.fit((X, Y), 9, callbacks=[callback], **{"resume": True, "verbose": 0} | options)


@pytest.mark.parametrize("make", [InDeque, InObject, in_closure])
def test_plain_state_outlasts_a_restart_wherever_it_is(tmp_path, make):
    with pytest.raises(KeyboardInterrupt):
        fit_in(tmp_path, make(), on_epoch=interrupt)
    assert fit_in(tmp_path, make()).epoch == [0, 1, 2, 3]


def test_state_that_a_checkpoint_cannot_hold_is_refused_unless_forced(tmp_path):
    message = "InObjects changes `tallies`, which a checkpoint cannot hold"
    with pytest.warns(orcalike.OrcalikeWarning, match=message), pytest.raises(KeyboardInterrupt):
        fit_in(tmp_path, InObjects(), on_epoch=interrupt)
    with pytest.raises(orcalike.ModelError, match=message):
        fit_in(tmp_path, InObjects())
    with pytest.warns(orcalike.OrcalikeWarning, match=message):
        assert len(fit_in(tmp_path, InObjects(), resume="force").epoch) == 2 + 4


def test_a_value_that_two_hooks_set_back_and_forth_is_state_too(tmp_path, monkeypatch):
    class HalveOnce(Callback):
        def __init__(self):
            super().__init__()
            self.is_due = False

        def on_epoch_begin(self, epoch, logs=None):
            self.is_due = True

        def on_train_batch_end(self, batch, logs=None):
            if self.is_due:
                self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2
            self.is_due = False

    snapshot_each_step(monkeypatch)
    calm, est = estimator(regressor), estimator(regressor)
    calm.fit((X, Y), 1, 4, callbacks=[HalveOnce()], verbose=0)
    hooks = [HalveOnce(), fault("on_train_batch_begin", 3, tmp_path / "mark")]
    est.fit((X, Y), 1, 4, callbacks=hooks, verbose=0)
    assert_same_weights(est, calm, 0)


def never_better(**settings):
    return keras.callbacks.EarlyStopping(**{"monitor": "loss", "min_delta": 1e9} | settings)


@pytest.mark.parametrize(
    ("settings", "epochs"), [({"patience": 5}, 6), ({"patience": 5, "mode": "max"}, 8)]
)
def test_new_settings_hold_and_a_best_score_lasts_only_if_it_means_the_same(
    tmp_path, settings, epochs
):
    with pytest.raises(KeyboardInterrupt):
        fit_in(tmp_path, never_better(patience=2), on_epoch=interrupt)
    patient = never_better(**settings)
    assert len(fit_in(tmp_path, patient).epoch) == epochs
    assert (patient.patience, patient.stopped_epoch) == (5, epochs - 1)


def test_what_format_versions_4_and_5_stored_and_settings_in_version_3(tmp_path, monkeypatch):
    """All hold `with_dropout` after two of nine epochs, under `never_better(patience=2)`."""
    in_row_order_2(monkeypatch, passes=2)
    for name in ("checkpoint-v3-early-stopping.npz", "checkpoint-v4.npz", "checkpoint-v5.npz"):
        (folder := tmp_path / name).mkdir()
        shutil.copy(Path(__file__).parents[1] / "fixtures" / name, folder / "checkpoint-000001.npz")
        est, calm = estimator(with_dropout, 1, model_dir=folder), estimator(with_dropout, 1)
        # The digest of a creator depends on the version of Python.
        options = {"resume": True if "v3" in name else "force", "verbose": 0}
        history = est.fit((X, Y), 9, callbacks=[never_better(patience=4)], **options)
        expected = calm.fit((X, Y), 9, callbacks=[never_better(patience=4)], verbose=0)
        assert history.epoch == [0, 1, 2, 3, 4]
        np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-5)
