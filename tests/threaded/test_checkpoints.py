"""A new estimator goes on from a `model_dir` as if nothing had happened."""

import contextlib
import dataclasses
import re
import shutil
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from adaptable import TABLE, assert_adapted_like_keras, every_layer
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    regressor,
    visit_counter,
    visits,
    with_dropout,
)

import orcalike
from orcalike.state import model_dir
from orcalike.state.checkpoint import from_bytes, write

X, Y = classified_rows(60)
FIXTURES = Path(__file__).parents[1] / "fixtures"


class FailAt(keras.callbacks.Callback):
    """Waits before step `slow`, so that a checkpoint falls due there, and fails at `step`."""

    def __init__(self, step, slow=None):
        super().__init__()
        self.steps = step, slow

    def on_train_batch_begin(self, batch, logs=None):
        step, slow = self.steps
        if int(self.model.optimizer.iterations) == slow:
            time.sleep(1.5)
        if int(self.model.optimizer.iterations) == step:
            raise ConnectionError("the power went")


def plateau():
    return keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=100)


def shuffled_creator(config, batch_size):
    return batches_of(X, Y)(config, 1).unbatch().shuffle(60).batch(batch_size)


@pytest.mark.parametrize(
    "data",
    [(X, Y), pytest.param(shuffled_creator, marks=pytest.mark.slow)],
    ids=["table", "creator"],
)
def test_resuming_inside_an_epoch_changes_no_result(tmp_path, capsys, data):
    options = {"epochs": 5, "batch_size": 10, "validation_data": (X, Y)}
    calm = estimator(with_dropout)
    expected = calm.fit(data, callbacks=[plateau()], verbose=0, **options)
    first = estimator(with_dropout, model_dir=tmp_path, checkpoint_seconds=1.4)
    with pytest.raises(orcalike.UserCodeError):
        first.fit(data, callbacks=[FailAt(16, slow=14), plateau()], verbose=0, **options)

    second = estimator(with_dropout, model_dir=tmp_path, seed=None)
    history = second.fit(data, callbacks=[plateau()], resume=True, **options)

    assert "Resuming from step 3 of epoch 3" in capsys.readouterr().out
    assert_same_weights(second, calm, 0)
    assert_same_logs(history, expected)
    assert len(list(tmp_path.iterdir())) == 3


def test_changed_data_a_damaged_checkpoint_and_another_model(tmp_path):
    with pytest.raises(orcalike.UserCodeError):
        estimator(with_dropout, model_dir=tmp_path, checkpoint_seconds=1.4).fit(
            (X, Y), 3, 10, callbacks=[FailAt(10, slow=8)], verbose=0
        )
    whole = min(tmp_path.iterdir())
    whole.with_name(whole.name.replace("000001", "000099")).write_bytes(whole.read_bytes()[:-9])

    est = estimator(with_dropout, model_dir=tmp_path)
    with pytest.warns(orcalike.OrcalikeWarning) as caught:
        history = est.fit((X, np.r_[Y[:-1], 2 - Y[-1] // 2]), 2, 10, resume=True, verbose=0)
    skipped, changed = (str(w.message) for w in caught if w.category is orcalike.OrcalikeWarning)
    assert re.search(r"checkpoint-000099-\w+\.npz is damaged", skipped)
    assert "has changed since the last checkpoint, so epoch 2 starts from its beginning" in changed
    assert history.epoch == [0, 1]
    assert int(est.get_model().optimizer.iterations) == 6 + 3 + 6

    other = estimator(classifier, model_dir=tmp_path)
    with pytest.raises(orcalike.ModelError, match="from a different model"):
        other.fit((X, Y), resume=True)


def test_destinations_are_checked_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(orcalike.StorageError, match="`model_dir` is not a directory that can be"):
        estimator(classifier, model_dir=tmp_path / "file" / "run").fit((X, Y))
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "file" / "{epoch}" / "m.keras")
    with pytest.raises(
        orcalike.StorageError, match=r"`callbacks\[0\]\.filepath` is not a directory"
    ):
        estimator(classifier).fit((X, Y), callbacks=[saver])
    with pytest.raises(orcalike.ArgumentError, match="needs a `model_dir`"):
        estimator(classifier).fit((X, Y), resume=True)


def test_what_format_version_1_stored_still_opens(tmp_path):
    """Both files hold `with_dropout` after two epochs of `fit((X, Y), batch_size=10)`."""
    loaded = orcalike.Estimator.load(FIXTURES / "model-v1.keras", num_workers=2)
    shutil.copy(FIXTURES / "checkpoint-v1.npz", tmp_path / "checkpoint-000001.npz")
    resumed = estimator(with_dropout, model_dir=tmp_path, seed=None)

    assert resumed.fit((X, Y), 3, 10, resume=True, verbose=0).epoch == [0, 1, 2]
    loaded.fit((X, Y), 1, 10, verbose=0)
    assert_same_weights(loaded, resumed, 1e-6)
    assert int(loaded.get_model().optimizer.iterations) == 18


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.npz")}


def test_a_run_prunes_only_its_own_checkpoints_and_resume_takes_the_latest_run(tmp_path):
    estimator(regressor, 1, model_dir=tmp_path).fit((X, Y), 4, verbose=0)
    of_first = contents(tmp_path)
    second = estimator(regressor, 1, model_dir=tmp_path, seed=1)
    expected = second.fit((X, Y), 5, verbose=0)
    estimator(regressor, 1, model_dir=tmp_path, seed=2).fit((X, Y), 0, verbose=0)
    assert len(of_first) == 3
    assert of_first.items() <= contents(tmp_path).items()

    again = estimator(regressor, 1, model_dir=tmp_path, seed=None)
    assert again.fit((X, Y), 7, resume=True, verbose=0)["loss"][:5] == expected["loss"]
    assert of_first.items() <= contents(tmp_path).items()
    assert len(contents(tmp_path)) == 6
    with pytest.raises(orcalike.ModelError, match="end of epoch 7"):  # and not the first run's end
        estimator(regressor, 1, model_dir=tmp_path, seed=None).fit((X, Y), 4, resume=True)

    for name in contents(tmp_path).keys() - of_first.keys():
        (tmp_path / name).write_bytes(b"cut short")
    damaged = pytest.raises(orcalike.StorageError, match="Every checkpoint of the latest run")
    with pytest.warns(orcalike.OrcalikeWarning, match="is damaged"), damaged:
        estimator(regressor, 1, model_dir=tmp_path).fit((X, Y), 4, resume=True)


@pytest.fixture
def failing_writes(monkeypatch):
    """How many attempts fail, by the epoch of their checkpoint."""
    failures = {}

    def write_or_fail(checkpoint, *arguments):
        epoch = checkpoint.position.epoch
        if failures.get(epoch):
            failures[epoch] -= 1
            raise OSError("No space left on device")
        return write(checkpoint, *arguments)

    monkeypatch.setattr(model_dir, "write", write_or_fail)
    monkeypatch.setattr(model_dir, "_RETRY_S", 0)
    return failures


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        ({2: 9, 3: 9, 7: 2}, None),
        ({7: 99}, "The last 2 checkpoints were not saved.*No space left"),
        ({2: 9, 3: 9, 4: 9}, r"The last 3 checkpoints were not saved.*`est\.save"),
    ],
)
def test_checkpoints_that_cannot_be_written(tmp_path, failing_writes, failures, message):
    failing_writes.update(failures)
    est, calm, epochs = estimator(regressor, 1, model_dir=tmp_path), estimator(regressor, 1), []
    failing = pytest.raises(orcalike.StorageError, match=message)
    with failing if message else contextlib.nullcontext():
        est.fit((X, Y), 7, on_epoch=lambda epoch, logs: epochs.append(epoch), verbose=0)

    trained = int(est.get_model().optimizer.iterations) // 2
    assert trained in ((4, 5) if 4 in failures else (7,))
    calm.fit((X, Y), trained, verbose=0)
    assert_same_weights(est, calm, 0)
    newest = from_bytes(max(tmp_path.iterdir()).read_bytes(), "")
    assert (newest.position.epoch == 7) == (message is None)


def test_a_checkpoint_is_private_and_holds_no_secret(tmp_path):
    class Notify(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.hook, self.sent = "hunter2-given", 0

        def on_train_begin(self, logs=None):
            self.token = "hunter2-fetched"
            self.headers = {"Authorization": "hunter2-nested"}

        def on_epoch_end(self, epoch, logs=None):
            self.sent += 1

    est = estimator(regressor, 1, model_dir=tmp_path, config={"api_key": "hunter2-config"})
    est.fit((X, Y), callbacks=[Notify()], verbose=0)
    for path in tmp_path.iterdir():
        assert from_bytes(path.read_bytes(), "").position.callbacks == [{"sent": 1}]
        assert b"hunter2" not in path.read_bytes()
        assert path.stat().st_mode & 0o077 == 0


def test_what_format_version_2_stored_still_opens(tmp_path):
    """Both files hold `every_layer` after one epoch on `TABLE`, with the labels and fills below."""
    table = TABLE.assign(label=np.where(TABLE["label"] > 0.5, "high", "low"))
    loaded = orcalike.Estimator.load(FIXTURES / "model-v2.keras", num_workers=2)
    shutil.copy(FIXTURES / "checkpoint-v2.npz", tmp_path / "checkpoint-000001.npz")
    options = {"classes": ["low", "high"], "fill_nulls": {"site": ""}}
    resumed = estimator(every_layer, model_dir=tmp_path, **options)
    assert resumed.fit(table, 1, 2000, resume=True, verbose=0).epoch == [0]

    gappy = table[:20].assign(site=None)
    pd.testing.assert_frame_equal(loaded.predict(gappy), resumed.predict(gappy))
    assert_adapted_like_keras(loaded.get_model(), TABLE)


def test_a_checkpoint_from_inside_an_old_order_starts_its_epoch_again(tmp_path):
    """It has taken 4 of 12 steps of 50 rows."""
    fixture = Path(__file__).parents[1] / "fixtures" / "checkpoint-v2-inside-an-epoch.npz"
    shutil.copy(fixture, tmp_path / "checkpoint-000001.npz")
    est = estimator(visit_counter, config={"ids": 600}, model_dir=tmp_path)
    with pytest.warns(orcalike.OrcalikeWarning, match="orcalike shuffles.*epoch 1 starts from its"):
        est.fit((np.arange(600), np.zeros(600, "f4")), 2, 50, resume=True, verbose=0)
    assert sorted(visits(est)) == [2] * 400 + [3] * 200
    assert int(est.get_model().optimizer.iterations) == 4 + 2 * 12


@pytest.mark.parametrize("shuffle", [True, False])
def test_row_order_2_matters_only_inside_a_shuffled_pass(tmp_path, shuffle):
    def fit(epochs):
        est = estimator(visit_counter, config={"ids": 60}, model_dir=tmp_path)
        options = {"steps_per_epoch": 2, "shuffle": shuffle, "resume": True, "verbose": 0}
        est.fit((np.arange(60), np.zeros(60, "f4")), epochs, 10, **options)
        return visits(est)

    fit(1)
    newest = max(tmp_path.glob("checkpoint-*"))
    stored = from_bytes(newest.read_bytes(), "")
    position = dataclasses.replace(stored.position, order_version=2)
    data = stored.data.replace("shuffled", "shuffled in 268435456 bytes")
    with newest.open("wb") as file:
        write(dataclasses.replace(stored, position=position, data=data), file)
    warns = pytest.warns(orcalike.OrcalikeWarning, match="orcalike shuffles.*epoch 2 starts")
    with warns if shuffle else contextlib.nullcontext():
        seen = fit(3)
    assert sorted(seen) == ([0] * 20 + [1] * 20 + [2] * 20 if shuffle else [1] * 60)
