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


@pytest.mark.slow
def test_mlflows_callback_and_ones_own_log_to_the_drivers_run(tmp_path, monkeypatch):
    import mlflow
    from mlflow.keras.callback import MlflowCallback

    def log(epoch, logs):
        mlflow.log_metric(f"rank_{orcalike.worker_context().rank}", epoch)

    monkeypatch.chdir(tmp_path)
    client = mlflow.MlflowClient(uri := f"sqlite:///{tmp_path}/runs.db")
    experiment, est = client.create_experiment("e", str(tmp_path / "files")), estimator(regressor)
    mlflow.set_tracking_uri(uri)
    try:
        with mlflow.start_run(experiment_id=experiment) as run:
            history = est.fit(DATA, 2, callbacks=[MlflowCallback()], verbose=0)
            est.fit(DATA, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=log)], verbose=0)
            assert client.get_run(run.info.run_id).info.status == "RUNNING"
    finally:
        mlflow.set_tracking_uri(None)

    (found,) = client.search_runs([experiment, "0"])
    assert (found.info.status, set(found.data.metrics)) == (
        "FINISHED",
        {"loss", "rank_0", "rank_1"},
    )
    logged = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, "loss"))
    assert logged == list(enumerate(history["loss"]))
    assert not (tmp_path / "mlflow.db").exists()


def test_a_callbacks_warning_reaches_the_user():
    with pytest.warns(orcalike.OrcalikeWarning, match="metric `missing` which is not available"):
        stopping = keras.callbacks.EarlyStopping("missing", mode="min")
        estimator(regressor).fit(DATA, 1, 10, callbacks=[stopping], verbose=0)
