"""A new estimator goes on from a `model_dir` as if nothing had happened."""

import shutil
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    with_dropout,
)

import orcalike

X, Y = classified_rows(60)
FIXTURES = Path(__file__).parents[1] / "fixtures"


class FailAt(keras.callbacks.Callback):
    """Waits before step `slow`, so that a checkpoint falls due there, and fails at `step`."""

    def __init__(self, step, slow=None):
        super().__init__()
        self.steps = lambda: (step, slow)  # not plain data, so not part of a checkpoint

    def on_train_batch_begin(self, batch, logs=None):
        step, slow = self.steps()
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
    (tmp_path / "checkpoint-000099.npz").write_bytes(next(tmp_path.iterdir()).read_bytes()[:-9])

    est = estimator(with_dropout, model_dir=tmp_path)
    with pytest.warns(orcalike.OrcalikeWarning) as caught:
        history = est.fit((X, np.r_[Y[:-1], 2 - Y[-1] // 2]), 2, 10, resume=True, verbose=0)
    skipped, changed = (str(w.message) for w in caught if w.category is orcalike.OrcalikeWarning)
    assert "checkpoint-000099.npz is damaged" in skipped
    assert "has changed since the last checkpoint, so epoch 2 starts from its beginning" in changed
    assert history.epoch == [0, 1]
    assert int(est.get_model().optimizer.iterations) == 6 + 3 + 6

    other = estimator(classifier, model_dir=tmp_path)
    with pytest.raises(orcalike.ModelError, match="from a different model"):
        other.fit((X, Y), resume=True)
    with pytest.warns(orcalike.OrcalikeWarning, match="checkpoints of an earlier run"):
        other.fit((X, Y), verbose=0)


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
