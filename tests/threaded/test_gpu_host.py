"""A host with GPUs, as far as one without can pretend to be."""

import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import ray
import tensorflow as tf
from support import embedder, estimator
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import collective_ops

import orcalike
from orcalike.cluster.spark import sessions
from orcalike.collectives.strategy import implementation_for
from orcalike.inference.gpus import reserved_gpus
from orcalike.model.building.devices import use_only_gpus
from orcalike.patches.keras.api import KERAS_3

pytestmark = pytest.mark.low_priority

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
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda gpu, grows: None)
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


def test_a_python_process_that_spark_uses_again_never_computes_on_its_old_gpu(visible, monkeypatch):
    def too_late(wanted, kind):
        raise RuntimeError("Visible devices cannot be modified after being initialized")

    assert use_only_gpus([0])
    monkeypatch.setattr(tf.config, "set_visible_devices", too_late)
    assert use_only_gpus([0])
    assert not use_only_gpus([])
    with pytest.raises(orcalike.ClusterError, match=r"spark\.python\.worker\.reuse"):
        use_only_gpus([1])
    settings = sessions.with_defaults({"spark.task.resource.gpu.amount": 1})
    assert settings["spark.python.worker.reuse"] == "false"


def test_an_index_out_of_range_is_an_error_on_a_gpu_too(visible):
    model = embedder({})
    with KERAS_3.reading_tables_in_place(model):
        np.testing.assert_array_equal(model(np.array([[1, -1]])), model(np.array([[1, 31]])))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"Embedding .* not in \[0, 32\)"):
            tf.function(model)(np.array([[1, 32]]))


def test_collectives_are_named_as_tensorflows_own_wrapper_names_them():
    def hint_of(choice):
        reduce = tf.function(
            lambda x: collective_ops.all_reduce_v2(x, 2, 1, 1, communication_hint=choice.value)
        )
        graph = reduce.get_concrete_function(tf.TensorSpec([1])).graph
        (operation,) = [x for x in graph.get_operations() if x.type == "CollectiveReduceV2"]
        return operation.get_attr("communication_hint").decode()

    choices = tf.distribute.experimental.CommunicationImplementation
    assert implementation_for("/GPU:0", "float32") == hint_of(choices.NCCL)
    assert implementation_for("/GPU:0", "bfloat16") == hint_of(choices.RING)
    assert implementation_for("/CPU:0", "float32") == hint_of(choices.RING)
    of_nccl = op_def_registry.get("NcclAllReduce").attr[1].allowed_values.list.type
    for dtype in (tf.bfloat16, tf.float16, tf.float64, tf.int32, tf.int64):
        uses_nccl = implementation_for("/GPU:0", dtype.name) == "nccl"
        assert uses_nccl == (dtype.as_datatype_enum in of_nccl)
