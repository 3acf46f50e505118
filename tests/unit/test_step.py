"""Which steps XLA gets, and how often a step communicates."""

import keras
import pytest
import tensorflow as tf
from support import classified_rows, smooth_classifier, smooth_regressor, with_dropout

from orcalike.collectives.communicator import SingleProcessCommunicator
from orcalike.data.batches.steps import StepBlock
from orcalike.model.building.factory import ModelFactory
from orcalike.model.variables import optimizer_variables
from orcalike.patches.keras.api import KERAS_3
from orcalike.step import xla
from orcalike.step.function import StepFunction
from orcalike.step.global_batch import GlobalBatch

SPEC = (tf.TensorSpec((None, 4)), tf.TensorSpec((None,), tf.int64))


def created(creator, config=None):
    model = ModelFactory(creator, config or {}, seed=0).create()
    optimizer_variables(model)
    return model


def step_function(model, group, **options):
    return StepFunction(GlobalBatch(model=model, group=group, training=True), SPEC, **options)


def embedding(config):
    layers = [keras.layers.Embedding(9, 3), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def without_jit(config):
    model = smooth_classifier(config)
    model.compile("sgd", "mse", jit_compile=False)
    return model


def test_only_many_small_steps_are_worth_it_and_only_if_the_user_allows():
    model = created(smooth_classifier)
    assert xla.is_worth_trying(model, SPEC, rows=4, steps=211)
    assert not xla.is_worth_trying(model, SPEC, rows=4, steps=20)
    assert not xla.is_worth_trying(model, SPEC, rows=10**6, steps=211)
    assert not xla.is_worth_trying(created(without_jit), SPEC, rows=4, steps=211)


@pytest.mark.parametrize(
    ("creator", "safe"),
    [
        (smooth_regressor, True),
        (smooth_classifier, False),
        (with_dropout, False),
        (embedding, False),
    ],
)
def test_xla_gets_no_step_whose_result_or_errors_it_would_change(creator, safe):
    function = step_function(created(creator), SingleProcessCommunicator(), xla_rows=4)
    assert (4 in function._loops) == safe


def test_an_embedding_never_reads_its_whole_table():
    model = created(embedding)

    def operations():
        graph = tf.function(lambda x: model(x)).get_concrete_function(SPEC[0]).graph
        return {operation.type for operation in graph.get_operations()}

    assert "ReadVariableOp" in operations(), "Keras no longer needs the workaround"
    with KERAS_3.reading_tables_in_place(model):
        assert "ReadVariableOp" not in operations()


def test_accumulation_communicates_once_an_update():
    class Counting(SingleProcessCommunicator):
        def all_reduce(self, vector, operation="sum"):
            calls.assign_add(1)
            return vector * 2

    calls, collectives = tf.Variable(0, trainable=False), Counting()
    collectives.size = 2
    model = created(smooth_classifier, {"gradient_accumulation_steps": 8})
    data = tuple(map(tf.constant, classified_rows(40)))
    step = step_function(model, collectives)
    step(StepBlock(data=data, count=20, shares=(2, 2), rank=0, size=0))
    assert int(calls) == 2


def test_a_bucket_is_sent_before_the_earlier_layers_gradients_are_computed():
    class Noting(SingleProcessCommunicator):
        def all_reduce(self, vector, operation="sum"):
            sent.append(vector)
            return vector

    def ancestors(tensor):
        found, new = set(), {tensor.op}
        while new:
            found |= new
            new = {x.op for op in new for x in op.inputs} - found
        return {op.name for op in found if op.name.startswith("gradient_tape")}

    def creator(config):
        sizes = {"low": 1000, "middle": 1000, "high": 1000, "last": 1}
        layers = [keras.layers.Dense(size, name=name) for name, size in sizes.items()]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("sgd", "mse")
        return model

    sent, collectives = [], Noting()
    collectives.size = 2
    step_function(created(creator), collectives)
    first, second = (" ".join(ancestors(bucket)) for bucket in sent[-2:])
    assert "/high" in first
    assert "/low" not in first
    assert "/low" in second
