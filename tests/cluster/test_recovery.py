"""A lost worker changes no result."""

import os
import re
import signal

import keras
import pandas as pd
import pytest
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    frame,
    with_dropout,
)

import orcalike

X, Y = classified_rows(60)


class KillOnce(keras.callbacks.Callback):
    def __init__(self, mark, iteration):
        super().__init__()
        self.mark, self.iteration = mark, iteration

    def on_train_batch_begin(self, batch, logs=None):
        due = int(self.model.optimizer.iterations) == self.iteration
        if due and orcalike.worker_context().rank == 1 and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_worker_killed_in_a_step(spark, tmp_path, capsys):
    def callbacks(name):
        plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=100)
        return [plateau, keras.callbacks.CSVLogger(tmp_path / name)]

    df = frame(spark, features=X, label=Y)
    calm, disturbed = estimator(with_dropout), estimator(with_dropout)
    expected = calm.fit(df, 5, 10, callbacks=callbacks("calm.csv"), verbose=0)
    killer = KillOnce(tmp_path / "killed", iteration=15)
    history = disturbed.fit(df, 5, 10, callbacks=[killer, *callbacks("log.csv")], verbose=0)

    # TensorFlow may end the other worker before the driver has looked.
    line = r"Lost (worker 0 .* and )?worker 1 on .*; resuming from the end of epoch 2 \(failure 1 "
    assert re.fullmatch(line + r"of 3\)\n", capsys.readouterr().out)
    assert_same_weights(disturbed, calm, 0)
    assert_same_logs(history, expected)
    assert pd.read_csv(tmp_path / "log.csv")["epoch"].tolist() == [0, 1, 2, 3, 4]
