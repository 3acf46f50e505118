"""Keras callbacks behave as in one process."""

import re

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
    logged_steps,
    plain_twin,
    regressor,
    small_regressor,
    with_dropout,
)

import orcalike

pytestmark = pytest.mark.low_priority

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


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_epoch_end"])
def test_what_a_callback_changes_on_rank_zero_alone_reaches_all_workers(hook):
    def halve_on_rank_zero(self, *arguments, logs=None):
        if orcalike.worker_context().rank == 0:
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2

    Halve = type("Halve", (keras.callbacks.Callback,), {hook: halve_on_rank_zero})
    est = estimator(regressor)
    plain = plain_twin(est, regressor)
    est.fit(DATA, 3, 10, callbacks=[Halve()], verbose=0)
    plain.fit(X, TARGET, 10, 3, 0, [Halve()], shuffle=False)
    assert_same_weights(est, plain)


def test_a_model_checkpoint_counts_steps_as_in_keras(tmp_path):
    def saver(folder):
        path = str(tmp_path / folder / "{epoch}-{batch}.weights.h5")
        return [keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)]

    estimator(regressor).fit(DATA, 2, 10, callbacks=saver("ours"), verbose=0)
    regressor({}).fit(X, TARGET, 10, 2, callbacks=saver("plain"), verbose=0)
    for folder in ("ours", "plain"):
        assert sorted(path.name[:3] for path in (tmp_path / folder).iterdir()) == ["1-3", "2-2"]


def test_tensorboard_logs_the_batches_that_it_logs_in_keras(tmp_path):
    def board(name):
        return [keras.callbacks.TensorBoard(tmp_path / name, update_freq=3)]

    est = estimator(regressor)
    plain = plain_twin(est, regressor)
    est.fit(DATA, 2, 4, callbacks=board("ours"), verbose=0)
    plain.fit(X, TARGET, 4, 2, 0, board("plain"), shuffle=False)
    ours, expected = (logged_steps(tmp_path / name, "batch_loss") for name in ("ours", "plain"))
    steps = [3, 6, 9, 12, 15, 18]
    if keras.__version__.startswith("3.13."):  # it ignores `update_freq`, and logs at every call
        assert list(expected) == list(range(1, 21))
        expected = {step: expected[step] for step in [*steps, *ours]}
    else:
        assert list(expected) == steps
    assert ours == pytest.approx(expected, rel=1e-5)


def test_a_callback_may_save_and_load_weights_on_every_worker(tmp_path):
    class Saving(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.save_weights(tmp_path / "latest.weights.h5")
            self.model.load_weights(tmp_path / "latest.weights.h5")

    est = estimator(regressor, 3)
    est.fit(DATA, 2, 4, callbacks=[Saving()], verbose=0)
    (plain := regressor({})).load_weights(tmp_path / "latest.weights.h5")
    assert_same_weights(est, plain, 0)
    assert len(list(tmp_path.iterdir())) == 1

    making = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: (tmp_path / "new").mkdir())
    with pytest.raises(orcalike.UserCodeError, match=r"worker_context\(\)\.rank == 0"):
        est.fit(DATA, callbacks=[making], verbose=0)


@pytest.mark.parametrize("name", ["shared", "config", "beta", "callbacks[0]"])
def test_a_callback_may_read_but_not_change_what_it_shares_with_the_model(name):
    shared, config, beta = {"beta": 0.0}, {"beta": 0.0}, 0.0

    class Annealing(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.beta = 0.0

        def on_epoch_begin(self, epoch, logs=None):
            self.beta = float(epoch)

    def rebind(epoch, logs):
        nonlocal beta
        beta = float(epoch)

    def creator(config):
        def loss(t, p):
            return (1 + shared["beta"] + config["beta"] + beta + annealing.beta) * (t - p) ** 2

        return small_regressor(loss=loss)

    annealing, hook = Annealing(), keras.callbacks.LambdaCallback
    changing = {
        "shared": hook(lambda epoch, logs: shared.update(beta=epoch)),
        "config": hook(lambda epoch, logs: config.update(beta=epoch)),
        "beta": hook(rebind),
        "callbacks[0]": annealing,
    }
    est = estimator(creator, config=config)
    est.fit(DATA, callbacks=[hook(lambda epoch, logs: print(shared, config, beta))], verbose=0)
    with pytest.raises(orcalike.ShippingError, match=rf"changes `{re.escape(name)}`.*self\.model"):
        est.fit(DATA, 2, callbacks=[changing[name]], verbose=0)


@pytest.mark.parametrize("with_other_callback", [False, True])
def test_a_checkpoints_file_knows_its_columns_classes_and_fills(tmp_path, with_other_callback):
    x, y = classified_rows(24)
    rows = pd.DataFrame(x, columns=list("dcba")).assign(kind=np.array(list("xyz"))[y])
    rows.loc[3, "c"] = np.nan
    est = estimator(with_dropout, classes=list("zyx"), fill_nulls={"c": 0.5})
    callbacks = [keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")]
    callbacks += [keras.callbacks.EarlyStopping("loss", patience=9)] * with_other_callback
    est.fit(
        rows, 2, 8, feature_cols=list("abcd"), label_cols="kind", callbacks=callbacks, verbose=0
    )
    loaded = orcalike.Estimator.load(tmp_path / "2.keras")
    pd.testing.assert_frame_equal(loaded.predict(rows), est.predict(rows))
    assert_same_logs(loaded.evaluate(rows, verbose=0), est.evaluate(rows, verbose=0))
    assert_same_weights(keras.models.load_model(tmp_path / "2.keras"), est, 0)


def test_validation_frequency_initial_epoch_and_the_plan(capsys):
    est = estimator(regressor)
    with pytest.warns(UserWarning, match="metric `missing` which is not available"):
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
