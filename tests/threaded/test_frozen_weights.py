"""Frozen weights are moved and stored once, and adapters can be kept by themselves."""

from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from support import assert_same_logs, assert_same_weights, estimator, plain_twin

import orcalike
from orcalike.state import transport
from orcalike.state.transport import Commit
from threaded.faults import fault, snapshot_each_step

WIDTH = 600
X = np.random.default_rng(0).normal(size=(24, WIDTH)).astype("f4")
DATA = X, X[:, :1]
PLAIN = {"batch_size": 8, "shuffle": False, "verbose": 0}
FROZEN_BYTES = 2 * 4 * WIDTH**2


def adapted(config):
    width = config.get("width", WIDTH)
    layers = [keras.layers.Dense(width, "tanh", trainable=n == 0) for n in range(2)]
    layers += [keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    layers[0].enable_lora(config.get("rank", 2))
    model.compile(keras.optimizers.SGD(0.0005, momentum=0.5), "mse")
    return model


@pytest.fixture
def commits(monkeypatch):
    """The bytes of each that reaches the driver."""
    from orcalike.driver.calls.call import Call

    sizes = []

    def on_event(call, event, original=Call.on_event):
        if isinstance(event, Commit) and event.state is not None:
            sizes.append(event.state.nbytes)
        original(call, event)

    monkeypatch.setattr(Call, "on_event", on_event)
    return sizes


@pytest.mark.parametrize("is_large", [False, True])
def test_they_are_in_no_commit_and_in_one_checkpoint_through_a_failure_and_a_restart(
    tmp_path, monkeypatch, commits, is_large
):
    if is_large:
        monkeypatch.setattr(transport, "LARGE_BYTES", 2**20)
    snapshot_each_step(monkeypatch)
    run = tmp_path / "run"
    est = estimator(adapted, 2, model_dir=run)
    plain = plain_twin(est, adapted)
    hooks = {"callbacks": [fault("on_train_batch_end", 5, tmp_path / "struck")], "resume": True}
    est.fit(DATA, 6, **PLAIN, **hooks)
    assert (tmp_path / "struck").exists()
    assert len(commits) >= 6 and max(commits) < FROZEN_BYTES / 20
    first, *later = (file.stat().st_size for file in sorted(run.iterdir()))
    assert first > FROZEN_BYTES and len(later) == 3 and max(later) < FROZEN_BYTES / 20

    again = estimator(adapted, 3, model_dir=run)
    history = again.fit(DATA, 7, **PLAIN, **hooks)
    assert_same_logs(history, plain.fit(*DATA, epochs=7, **PLAIN).history)
    assert_same_weights(again, plain)


def test_a_frozen_weight_that_a_callback_changes_is_kept(tmp_path, commits):
    class Shrink(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 1:
                self.model.layers[1].kernel.assign(self.model.layers[1].kernel / 2)

    est = estimator(adapted, 2, model_dir=tmp_path)
    plain = plain_twin(est, adapted)
    est.fit(DATA, 4, callbacks=[Shrink()], resume=True, **PLAIN)
    plain.fit(*DATA, epochs=4, callbacks=[Shrink()], **PLAIN)
    assert_same_weights(est, plain)
    assert [size > FROZEN_BYTES / 2 for size in commits] == [False, True, False, False]

    again = estimator(adapted, 0, model_dir=tmp_path)
    again.fit(DATA, 4, callbacks=[Shrink()], resume=True, **PLAIN)
    assert_same_weights(again, est, 0)


def test_adapters_come_with_all_else_that_has_trained_and_nothing_that_is_frozen(tmp_path):
    path = tmp_path / "task.lora.h5"
    est, fresh = estimator(adapted, 0), estimator(adapted, 0)
    est.fit(DATA, 2, **PLAIN)
    est.save_weights(path)
    assert path.stat().st_size < FROZEN_BYTES / 20
    fresh.load_weights(path)
    assert_same_weights(fresh, est, 0)

    with pytest.warns(orcalike.OrcalikeWarning, match="trained on other frozen weights"):
        estimator(adapted, 0, seed=1).load_weights(path)
    with pytest.raises(orcalike.ModelError, match="the same rank"):
        estimator(adapted, 0, config={"rank": 3}).load_weights(path)
    with h5py.File(path, "a") as file:
        file["orcalike"].attrs["format_version"] = 2
    with pytest.raises(orcalike.ModelError, match="format"):
        fresh.load_weights(path)
    path.write_bytes(b"no adapters")
    with pytest.raises(orcalike.ModelError, match="damaged"):
        fresh.load_weights(path)
    assert_same_weights(fresh, est, 0)


def with_ramps(config):
    """The base of the stored adapters, which depends on no generator."""
    model = adapted({"width": 3})
    for weight in model.weights:
        weight.assign(np.linspace(0.25, 1, np.prod(weight.shape)).reshape(weight.shape))
    return model


@pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning")
def test_adapters_of_version_1_open():
    est, expected = estimator(with_ramps, 0), with_ramps({})
    est.load_weights(Path(__file__).parents[1] / "fixtures" / "adapters-v1.lora.h5")
    for weight in expected.trainable_weights:
        weight.assign(-weight)
    assert_same_weights(est, expected, 0)


@pytest.mark.slow
def test_keras_hub_and_orcalike_read_each_others_adapters(tmp_path):
    def creator(config):
        from keras_hub import models

        backbone = models.BertBackbone(9, 2, 2, 4, 8, dropout=0.0, max_sequence_length=4)
        backbone.enable_lora(2)
        model = models.BertTextClassifier(backbone, 2, None)
        model.compile(keras.optimizers.SGD(0.1))
        return model

    def halves(model):
        return [weight for weight in model.weights if weight.name.startswith("lora_")]

    theirs, est = creator({}), estimator(creator, 0)
    for number, weight in enumerate(halves(theirs)):
        weight.assign(np.full(weight.shape, number + 1))
    theirs.backbone.save_lora_weights(tmp_path / "theirs.lora.h5")
    est.load_weights(tmp_path / "theirs.lora.h5")
    est.save_weights(tmp_path / "ours.lora.h5")
    again = creator({})
    again.backbone.load_lora_weights(tmp_path / "ours.lora.h5")
    assert [np.mean(weight) for weight in halves(again)] == list(range(1, 9))
