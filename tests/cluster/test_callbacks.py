"""Keras callbacks behave as in one process."""

import keras
import numpy as np
import pandas as pd
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    plain_twin,
    regressor,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import orcalike

X, _ = classified_rows(40)
TARGET = X[:, :1]
DATA = batches_of(X, TARGET)


class Steps(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.losses, self.numbers = [], []

    def on_train_batch_end(self, batch, logs=None):
        self.numbers.append(batch)
        self.losses.append(logs["loss"])


def test_early_stopping_and_learning_rate_callbacks_match_plain_keras(capsys):
    def callbacks():
        return [
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True, verbose=1),
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
        ]

    est = estimator(regressor)
    plain = plain_twin(est, regressor)
    ours, theirs = callbacks(), callbacks()
    # The better the fit, the worse the score on negated targets.
    history = est.fit(DATA, 30, 10, validation_data=batches_of(X, -TARGET), callbacks=ours)
    assert capsys.readouterr().out.count("early stopping") == 1
    expected = plain.fit(
        X, TARGET, 10, 30, 0, theirs, validation_data=(X, -TARGET), shuffle=False
    ).history

    assert len(history["loss"]) < 30
    assert_same_logs(history, expected)
    assert_same_weights(est, plain)
    assert ours[0].stopped_epoch == theirs[0].stopped_epoch > 0
    assert float(est.get_model().optimizer.learning_rate) == float(plain.optimizer.learning_rate)


def test_files_are_written_once_and_relative_to_the_drivers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    est = estimator(regressor)
    callbacks = [
        keras.callbacks.ModelCheckpoint("models/{epoch}.keras"),
        keras.callbacks.ModelCheckpoint(
            "steps/{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=3
        ),
        keras.callbacks.CSVLogger("log.csv", append=True),
        keras.callbacks.TensorBoard("board"),
    ]
    history = est.fit(DATA, 2, 10, validation_data=DATA, callbacks=callbacks, verbose=0)

    log = pd.read_csv("log.csv")
    assert log["epoch"].tolist() == [0, 1]
    np.testing.assert_allclose(log["val_loss"], history["val_loss"])
    assert_same_weights(est, keras.models.load_model("models/2.keras"), 0)
    assert sorted(p.name for p in tmp_path.glob("steps/*")) == ["1-3.weights.h5", "2-2.weights.h5"]
    (events,) = tmp_path.glob("board/train/events*")
    assert [e.step for e in EventAccumulator(str(events)).Reload().Tensors("epoch_loss")] == [0, 1]


def test_a_batch_hook_sees_every_step_with_the_loss_of_the_whole_batch():
    est = estimator(regressor)
    plain = plain_twin(est, regressor)
    ours, theirs = Steps(), Steps()
    est.fit(DATA, 2, 7, callbacks=[ours], verbose=0)
    plain.fit(X, TARGET, 7, 2, 0, [theirs], shuffle=False)

    assert ours.numbers == theirs.numbers == [*range(6), *range(6)]
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-5)


def test_steps_per_execution_spaces_out_a_batch_hook():
    def creator(config):
        model = regressor(config)
        model.compile("sgd", "mse", steps_per_execution=4)
        return model

    steps = Steps()
    estimator(creator).fit(DATA, 2, 4, callbacks=[steps], verbose=0)
    assert steps.numbers == [3, 7, 9, 3, 7, 9]


def test_a_stop_on_one_worker_stops_all_at_that_step():
    class StopOnWorkerOne(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = orcalike.worker_context().rank == 1 and batch == 2

    est = estimator(regressor)
    history = est.fit(DATA, 5, 4, callbacks=[StopOnWorkerOne()], verbose=0)
    assert history.epoch == [0]
    assert int(est.get_model().optimizer.iterations) == 3


def test_what_a_callback_changes_on_rank_zero_alone_reaches_all_workers():
    class HalveOnRankZero(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if orcalike.worker_context().rank == 0:
                self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2

    est = estimator(regressor)
    plain = plain_twin(est, regressor)
    est.fit(DATA, 3, 10, callbacks=[HalveOnRankZero()], verbose=0)
    plain.fit(X, TARGET, 10, 3, 0, [HalveOnRankZero()], shuffle=False)
    assert_same_weights(est, plain)


def test_validation_frequency_initial_epoch_and_the_plan(capsys):
    est = estimator(regressor)
    with pytest.warns(orcalike.OrcalikeWarning, match="metric `missing` which is not available"):
        history = est.fit(
            DATA,
            epochs=4,
            batch_size=16,
            initial_epoch=1,
            validation_data=DATA,
            validation_freq=2,
            validation_steps=1,
            callbacks=[keras.callbacks.EarlyStopping("missing", mode="min")],
        )

    table = history.to_pandas()
    assert table.index.tolist() == [1, 2, 3]
    assert table["val_loss"].notna().tolist() == [True, False, True]
    first_batch = est.get_model().evaluate(X[:16], TARGET[:16], verbose=0)
    assert history["val_loss"][-1] == pytest.approx(first_batch, rel=1e-5)
    plan, *lines = capsys.readouterr().out.splitlines()
    assert plan == "Training on a creator's data with 2 workers: batch 16, 3 steps an epoch"
    assert [line.split(" - ")[0] for line in lines] == ["Epoch 2/4", "Epoch 3/4", "Epoch 4/4"]
