"""What only `num_workers=0` promises."""

import bdb
import os
import random
import signal
import sys
import threading
import traceback

import keras
import numpy as np
import pyarrow as pa
import pytest
from programs import run_without
from support import (
    assert_same_logs,
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    embedder,
    estimator,
    regressor,
    small_regressor,
    smooth_regressor,
    with_dropout,
)

import orcalike
from orcalike.runtime.local import blocks
from orcalike.state import transport

pytestmark = pytest.mark.low_priority

X, Y = classified_rows(60)
OPTIONS = {"batch_size": 20, "verbose": 0}


def test_it_needs_neither_ray_nor_spark_nor_java(tmp_path):
    run_without(
        ["ray", "raydp", "pyspark", "py4j"],
        f"""
        import os, keras, pandas as pd, orcalike
        from orcalike.datasets import TabularDataset

        os.chdir({str(tmp_path)!r})
        os.environ.update(PATH="", JAVA_HOME="")

        def creator(config):
            layers = [keras.Input((1,)), keras.layers.Normalization(), keras.layers.Dense(1)]
            model = keras.Sequential(layers)
            model.compile("sgd", "mse")
            return model

        rows = pd.DataFrame({{"features": range(9), "label": 1.0}})
        rows.to_csv("rows.csv", index=False)
        files = TabularDataset.from_delimited_files("rows.csv")
        est = orcalike.Estimator.from_keras(creator, num_workers=0, model_dir="run")
        est.fit(files, validation_split=0.3, callbacks=[keras.callbacks.CSVLogger("log")])
        est.save("model.keras")
        loaded = orcalike.Estimator.load("model.keras", num_workers=0)
        assert loaded.evaluate(rows) == est.evaluate(files)
        assert list(loaded.predict(files).to_pandas()) == ["features", "label", "prediction"]
        """,
    )


def with_step(action):
    def creator(config):
        class Model(keras.Sequential):
            def train_step(self, data):
                action(data[0])
                return super().train_step(data)

        model = Model([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    return creator


def test_a_breakpoint_stops_in_the_users_frame_and_print_is_not_diverted(monkeypatch, capsys):
    def look(rows):
        print("rows", len(rows), end=";")
        breakpoint()

    def debugger():
        frame = sys._getframe(1)
        stops.append((frame.f_code.co_filename, threading.current_thread(), frame.f_locals["rows"]))

    stops = []
    monkeypatch.setattr(sys, "breakpointhook", debugger)
    estimator(with_step(look)).fit((X, Y), shuffle=False, **OPTIONS)
    assert {stop[:2] for stop in stops} == {(__file__, threading.current_thread())}
    np.testing.assert_equal(np.concatenate([stop[2] for stop in stops]), X)
    assert capsys.readouterr().out == "rows 20;" * 3


@pytest.mark.parametrize("kind", [ZeroDivisionError, bdb.BdbQuit, KeyboardInterrupt])
def test_an_exception_is_the_users_own_with_its_frames(kind):
    def fail(rows):
        raise kind

    with pytest.raises(kind) as caught:
        estimator(with_step(fail)).fit((X, Y), **OPTIONS)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (type(caught.value), last.filename, last.line) == (kind, __file__, "raise kind")


def test_a_callback_knows_the_models_classes_and_saves_them_under_their_registered_names(tmp_path):
    @keras.saving.register_keras_serializable("own_process")
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    class Count(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.found = sum(isinstance(layer, Twice) for layer in self.model.layers)

    hooks = [Count(), keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")]
    estimator(lambda config: small_regressor(Twice())).fit((X, Y), callbacks=hooks, **OPTIONS)
    assert hooks[0].found == 1
    assert type(keras.models.load_model(tmp_path / "model.keras").layers[0]) is Twice


def test_the_programs_random_streams_and_its_thread_stay_as_they_were():
    def draws():
        return random.random(), np.random.rand(), threading.current_thread().name

    est = estimator(regressor)
    keras.utils.set_random_seed(3)
    expected = draws()
    keras.utils.set_random_seed(3)
    est.fit(batches_of(X, Y), **OPTIONS)
    assert draws() == expected


def test_a_callbacks_draws_go_on_from_fit_to_fit():
    drawn, est = [], estimator(regressor)
    hook = keras.callbacks.LambdaCallback(on_train_end=lambda logs: drawn.append(np.random.rand()))
    for _ in range(2):
        est.fit((X, Y), callbacks=[hook], **OPTIONS)
    assert len(set(drawn)) == 2


@pytest.mark.parametrize("creator", [embedder, smooth_regressor], ids=["sparse", "xla"])
def test_later_steps_never_change_a_commit_that_shares_their_memory(creator):
    def fail_in_the_second(epoch, logs):
        assert epoch == 0

    x, y = classified_rows(400)
    x = np.abs(x[:, :2] * 8).astype("int64") if creator is embedder else x
    calm, est = estimator(creator), estimator(creator)
    calm.fit((x, y), 1, 2, verbose=0)
    with pytest.raises(AssertionError):
        hook = keras.callbacks.LambdaCallback(on_epoch_end=fail_in_the_second)
        est.fit((x, y), 2, 2, callbacks=[hook], verbose=0)
    assert_same_weights(est, calm, 0)


def test_tables_and_states_beyond_the_limits_go_to_files_and_change_no_result(monkeypatch, store):
    calm, est = estimator(classifier), estimator(classifier)
    expected = calm.fit((X, Y), 2, validation_split=0.2, **OPTIONS)
    monkeypatch.setattr(blocks, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(transport, "LARGE_BYTES", 1)
    assert_same_logs(est.fit((X, Y), 2, validation_split=0.2, **OPTIONS), expected)
    assert_same_weights(est, calm, 0)

    table = pa.table({"n": np.arange(10**5)})
    before, files = pa.total_allocated_bytes(), len(os.listdir("/proc/self/fd"))
    kept = store.put((7, table.slice(5))).get()
    assert kept == (7, table.slice(5))
    assert (pa.total_allocated_bytes(), len(os.listdir("/proc/self/fd"))) <= (before, files)
    assert not np.shares_memory(kept[1]["n"].to_numpy(), table["n"].to_numpy())
    monkeypatch.setattr(type(store.scratch), "free", 0)
    with pytest.raises(orcalike.StorageError, match="no room for the rest of the table"):
        store.put(table)


def test_after_sigterm_it_commits_and_goes_on_if_the_programs_handler_returns(capsys):
    def send(batch, logs=None):
        if batch == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    calm, est, heard = estimator(with_dropout), estimator(with_dropout), []
    calm.fit((X, Y), 1, 10, verbose=0)
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        hook = keras.callbacks.LambdaCallback(on_train_batch_end=send)
        est.fit((X, Y), 1, 10, callbacks=[hook], verbose=0)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [True]
    assert "keeps its state from step 3 of epoch 1" in capsys.readouterr().out
    assert_same_weights(est, calm, 0)


def test_a_missing_gpu_is_named_and_a_range_cannot_begin_at_0():
    with pytest.warns(orcalike.OrcalikeWarning, match="finds no GPU"):
        estimator(regressor, use_gpu=True)
    with pytest.raises(orcalike.ArgumentError, match="at least 1, got 0"):
        estimator(regressor, (0, 2))
