"""A host with GPUs, as far as one without can pretend to be."""

import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import ray
import tensorflow as tf
from support import estimator

from orcalike.cluster.reserved_gpus import reserved_gpus
from orcalike.model.devices import use_only_gpus

X = np.random.default_rng(0).normal(size=(5, 3, 2)).astype("float32")


def recurrent(config):
    layers = [keras.layers.Bidirectional(keras.layers.GRU(2, return_sequences=True))]
    return keras.Sequential([keras.Input((3, 2), name="x"), *layers, keras.layers.LSTM(2)])


def test_recurrent_layers_predict_and_serve_on_a_cpu(monkeypatch, tmp_path):
    est = estimator(recurrent, 1)
    expected = (model := est.get_model())(X)
    monkeypatch.setattr(
        sys.modules["keras.src.backend.tensorflow.rnn"], "_is_gpu_available", lambda: True
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="CudnnRNN"):
        tf.function(model)(X)

    np.testing.assert_allclose(est.predict(X), expected, atol=1e-6)
    est.export(tmp_path / "model")
    assert b"CudnnRNN" not in (tmp_path / "model" / "saved_model.pb").read_bytes()
    served = tf.saved_model.load(tmp_path / "model")
    np.testing.assert_allclose(served.serve({"x": X})["prediction"], expected, atol=1e-6)


@pytest.fixture
def visible(monkeypatch):
    """The GPUs that TensorFlow would use, of three."""
    gpus = ["first", "second", "third"]
    config = {
        "list_physical_devices": lambda kind=None: ["first", "second", "third"] * (kind == "GPU"),
        "get_visible_devices": lambda kind: gpus,
        "set_visible_devices": lambda wanted, kind: gpus.__setitem__(slice(None), wanted),
    }
    for name, function in config.items():
        monkeypatch.setattr(tf.config, name, function)
    return gpus


@pytest.mark.parametrize(
    "addresses, shown, expected",
    [(None, None, []), (["2"], None, ["third"]), (["7"], "5,7,9", ["second"]), (["1"], "", [])],
)
def test_a_spark_task_sees_only_the_gpus_that_it_has_reserved(
    addresses, shown, expected, visible, monkeypatch
):
    from pyspark import TaskContext

    resources = {"gpu": SimpleNamespace(addresses=addresses)} if addresses else {}
    monkeypatch.setattr(TaskContext, "get", lambda: SimpleNamespace(resources=lambda: resources))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if shown is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", shown)
    assert use_only_gpus(reserved_gpus()) == bool(expected)
    assert visible == expected


def test_the_driver_leaves_the_gpus_to_its_workers(cluster, visible, monkeypatch):
    nodes = [{**node, "Resources": {**node["Resources"], "GPU": 1}} for node in ray.nodes()]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(cluster, "starts_workers", False)
    with estimator(recurrent, 1, use_gpu=True) as est:
        assert est.predict(X).shape == (5, 2)
    assert visible == []
