"""A new estimator goes on from a `model_dir` as if nothing had happened."""

import os
import signal
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_same_weights,
    classified_rows,
    classifier,
    estimator,
)

import orcalike
from orcalike.io.listing import list_files
from orcalike.io.storage import read_bytes

X, Y = classified_rows(60)


def test_callbacks_write_to_a_uri_that_only_the_driver_reaches():
    est = estimator(classifier)
    for _ in range(2):
        callbacks = [
            keras.callbacks.ModelCheckpoint("memory://run/{epoch}/model.keras"),
            keras.callbacks.CSVLogger("memory://run/log.csv", append=True),
        ]
        est.fit((X, Y), 2, callbacks=callbacks, verbose=0)

    names = [file.name for file in list_files("memory://run")]
    assert names == ["1/model.keras", "2/model.keras", "log.csv"]
    epochs = [line.split(b",")[0] for line in read_bytes("memory://run/log.csv").splitlines()]
    assert epochs == [b"epoch", b"0", b"1", b"0", b"1"]
    assert callbacks[1].filename == "memory://run/log.csv"
    assert_same_weights(orcalike.Estimator.load("memory://run/2/model.keras"), est, 0)


def test_an_interrupt_leaves_a_usable_estimator():
    est = estimator(classifier)
    est.fit((X, Y), verbose=0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        est.fit((X, Y), epochs=10**6, verbose=0)
    steps = int(est.get_model().optimizer.iterations)
    est.fit((X, Y), verbose=0)
    assert int(est.get_model().optimizer.iterations) == steps + 2


def test_a_finished_fit_is_returned_only_while_its_creators_file_is_the_same(tmp_path):
    def from_file(config, batch_size):
        rows = tf.data.Dataset.from_tensor_slices((np.load(config["file"]), Y))
        return rows.shuffle(100).batch(batch_size)

    def run():
        est = estimator(classifier, model_dir=tmp_path / "run")
        return est.fit(from_file, 2, data_config={"file": str(file)}, resume=True, verbose=0)

    file = tmp_path / "features.npy"
    np.save(file, X)
    history = run()
    assert run() == history
    np.save(file, 2 * X)
    with pytest.raises(orcalike.ModelError, match="`data` now gives other rows"):
        run()
