"""A data creator that returns only one part of the rows."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    plain_twin,
    smooth_classifier,
    visit_counter,
    visits,
)

from orcalike import DataError, ModelError, OrcalikeWarning
from threaded.faults import slow_steps

X, Y = classified_rows(61)


def in_files(*ends):
    """Part n has the rows up to `ends[n]`, as a file of its own would."""
    starts = (0, *ends)

    def creator(config, batch_size, input_context):
        assert input_context.num_input_pipelines == len(ends)
        rows = slice(*starts[input_context.input_pipeline_id :][:2])
        own_size = input_context.get_per_replica_batch_size(batch_size)
        return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).batch(own_size)

    return creator


def joined_batches(ends, sizes):
    """The row numbers of each step: every part's next batch."""
    parts = [
        np.split(np.arange(start, stop), range(size, stop - start, size))
        for start, stop, size in zip((0, *ends), ends, sizes, strict=False)
    ]
    steps = itertools.zip_longest(*parts, fillvalue=np.zeros(0, int))
    return list(map(np.concatenate, steps))


def as_dataset(batches):
    rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(batches))
    return rows.map(lambda numbers: (tf.gather(X, numbers), tf.gather(Y, numbers)))


def normalized(config):
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.parametrize(
    ("ends", "model"), [((9, 41, 61), normalized), ((0, 30, 61), smooth_classifier)]
)
def test_uneven_parts_give_what_keras_gives_on_the_joined_batches(ends, model):
    est, batches = estimator(model, 3), joined_batches(ends, (4, 3, 3))
    plain, dataset = plain_twin(est, model), as_dataset(batches)
    history = est.fit(in_files(*ends), 2, 10, verbose=0)
    assert_same_logs(history, plain.fit(dataset, epochs=2, verbose=0).history)
    assert_same_weights(est, plain)
    expected = plain.evaluate(dataset, verbose=0, return_dict=True)
    assert_same_logs(est.evaluate(in_files(*ends), verbose=0), expected)
    in_order = X[np.concatenate(batches)]
    np.testing.assert_allclose(est.predict(in_files(*ends)), plain(in_order), atol=1e-5)


def test_a_part_that_has_ended_does_not_widen_the_padding_of_texts():
    def model(config):
        layers = keras.layers
        tokens = [keras.Input((), dtype="string"), layers.TextVectorization(vocabulary=["a"])]
        vectors = [layers.Embedding(3, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = keras.Sequential(tokens + vectors)
        model.compile("sgd", "mse")
        return model

    def batches(texts, size):
        return tf.data.Dataset.from_tensor_slices((texts, [1.0] * len(texts))).batch(size)

    def creator(config, batch_size, input_context):
        return batches([["a a a a"], ["a", "a a", "a"]][input_context.input_pipeline_id], 1)

    plain = plain_twin(est := estimator(model), model)
    est.fit(creator, 1, 2, verbose=0)
    plain.fit(batches(["a a a a", "a"], 2).concatenate(batches(["a a", "a"], 1)), verbose=0)
    assert_same_weights(est, plain)


def shuffled_ids(config, batch_size, input_context):
    ids = tf.data.Dataset.range(50).shuffle(50)
    own = ids.shard(input_context.num_input_pipelines, input_context.input_pipeline_id)
    return own.map(lambda n: (n, 0.0)).batch(input_context.get_per_replica_batch_size(batch_size))


def generated_ids(config, batch_size, input_context):
    own = np.arange(50)[input_context.input_pipeline_id :: input_context.num_input_pipelines]
    size = input_context.get_per_replica_batch_size(batch_size)
    for start in range(0, len(own), size):
        yield own[start : start + size], np.zeros(len(own[start : start + size]), "f4")


@pytest.mark.parametrize(
    ("creator", "workers", "batch_size"),
    [(shuffled_ids, 0, 7), (shuffled_ids, 3, 2), (generated_ids, 3, 7)],
)
def test_an_epoch_is_every_row_once(creator, workers, batch_size):
    est = estimator(visit_counter, workers, config={"ids": 50})
    est.fit(creator, 2, batch_size, verbose=0)
    assert visits(est) == [2] * 50


def test_the_survivors_take_over_a_lost_workers_part(cluster, nodes, capsys):
    def lose_a_node(epoch, logs):
        if epoch == 0:
            cluster.remove_node("second")

    ends = (20, 35, 61)
    nodes(first=2, second=1)
    with estimator(smooth_classifier, (2, 3)) as est:
        plain = plain_twin(est, smooth_classifier)
        est.fit(in_files(*ends), 2, 10, callbacks=[slow_steps()], on_epoch=lose_a_node, verbose=0)
    assert "Going on with 2 workers" in capsys.readouterr().out
    plain.fit(as_dataset(joined_batches(ends, (4, 3, 3))), epochs=2, verbose=0)
    assert_same_weights(est, plain)


def test_adapt_sees_the_first_rows_of_all_parts():
    def creator(config):
        return keras.Sequential([keras.Input((4,)), keras.layers.Normalization(name="scale")])

    est = estimator(creator)
    est.adapt(in_files(9, 61), max_rows=47)
    seen = np.concatenate(joined_batches((9, 61), (16, 16)))[:47]
    mean = np.ravel(est.get_model().get_layer("scale").mean)
    np.testing.assert_allclose(mean, X[seen].mean(axis=0), atol=1e-5)


def test_resuming_compares_the_rows_of_every_part_and_their_number(tmp_path):
    def creator(config, batch_size, input_context):
        ids = np.load(tmp_path / "ids.npy")[input_context.input_pipeline_id :: 2]
        size = input_context.get_per_replica_batch_size(batch_size)
        return tf.data.Dataset.from_tensor_slices((ids, np.zeros(len(ids), "f4"))).batch(size)

    def fit(workers, epochs):
        est = estimator(visit_counter, workers, config={"ids": 10}, model_dir=tmp_path / "run")
        est.fit(creator, epochs, 4, resume=True, verbose=0)
        return visits(est)

    np.save(tmp_path / "ids.npy", np.arange(10))
    assert fit(2, 1) == fit(2, 1) == [1] * 10
    np.save(tmp_path / "ids.npy", [*range(9), 0])  # in the second worker's part
    with pytest.raises(ModelError, match="now gives other rows"):
        fit(2, 1)
    with pytest.warns(OrcalikeWarning, match="data or the batch size has changed"):
        fit(1, 2)


def unsharded(config, batch_size, input_context):
    size = input_context.get_per_replica_batch_size(batch_size)
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)


def too_large(config, batch_size, input_context):
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    return rows.shard(2, input_context.input_pipeline_id).batch(batch_size)


def of_two_lengths(config, batch_size, input_context):
    length = 3 + input_context.input_pipeline_id
    rows = tf.data.Dataset.from_tensors((X[:2, :length], Y[:2]))
    return rows.map(lambda x, y: (tf.compat.v1.placeholder_with_default(x, [None, None]), y))


@pytest.mark.parametrize(
    ("creator", "batch_size", "message"),
    [
        (unsharded, 21, "same first rows for every part.*shard"),
        (unsharded, 4, "same first rows for every part"),
        (too_large, 10, "gave 20 rows for one step.*get_per_replica_batch_size"),
        (of_two_lengths, 4, r"shapes \[\(3,\), \(\)\] in one part, and \[\(4,\), \(\)\]"),
    ],
)
def test_mistakes(creator, batch_size, message):
    with pytest.raises(DataError, match=message):
        estimator(smooth_classifier).fit(creator, 1, batch_size, verbose=0)
