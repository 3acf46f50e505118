"""From 1 to 40 ranks, the communicator and the training give one process's result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    embedder,
    estimator,
    plain_twin,
    sharing_memory,
    small_regressor,
)

import orcalike
from orcalike.step.gradients import sum_gradients

pytestmark = pytest.mark.low_priority

RANKS, SEEDS = st.integers(1, 40), st.integers(0, 2**16)


@settings(max_examples=3)
@given(ranks=RANKS, batch_size=st.integers(1, 64), last_batch=st.integers(1, 64), seed=SEEDS)
@example(ranks=40, batch_size=53, last_batch=7, seed=0)
def test_an_embedding_model_trains_as_in_plain_keras(ranks, batch_size, last_batch, seed):
    generator, rows = np.random.default_rng(seed), batch_size + min(last_batch, batch_size)
    data = generator.integers(32, size=(rows, 2)), generator.normal(size=(rows, 1))
    options = {"batch_size": batch_size, "shuffle": False, "verbose": 0}
    config = {"run_eagerly": True}  # tracing takes a second a rank
    with estimator(embedder, ranks, config=config, seed=seed) as est:
        plain = plain_twin(est, embedder, config)
        assert_same_logs(est.fit(data, **options), plain.fit(*data, **options).history)
        assert_same_weights(est, plain)


@settings(max_examples=10)
@given(RANKS, SEEDS)
@example(40, 0)
def test_dense_and_sparse_gradients_are_summed_over_the_workers_with_rows(ranks, seed):
    generator = np.random.default_rng(seed)
    rows = generator.multinomial(32, np.ones(ranks) / ranks)
    ids = [generator.integers(9, size=max(count, 1)) for count in rows]  # with the dummy rows
    values = [generator.normal(size=(len(own), 3)).astype("float32") for own in ids]

    def reduce(group):
        own = tf.constant(values[group.rank])
        sparse = tf.IndexedSlices(own, tf.constant(ids[group.rank]), tf.constant([9, 3]))
        return sum_gradients([own[0], sparse], tf.constant(rows[group.rank] / 32), group)

    expected = np.zeros((9, 3))
    for count, own_ids, own_values in zip(rows, ids, values, strict=True):
        np.add.at(expected, own_ids, own_values * (count > 0))
    for dense, sparse in sharing_memory(ranks, reduce):
        np.testing.assert_allclose(dense, (rows > 0) @ np.array([v[0] for v in values]), atol=1e-5)
        np.testing.assert_allclose(tf.convert_to_tensor(sparse), expected, atol=1e-5)


def test_a_trainable_weight_that_the_step_changes_from_its_own_rows_is_an_error():
    class Drifting(keras.layers.Dense):
        def call(self, x, training=False):
            if training:
                self.bias.assign_add(tf.reduce_mean(x) * tf.ones(2))
            return super().call(x)

    est = estimator(lambda config: small_regressor(Drifting(2, name="drifting")), check="off")
    before = est.get_model()
    with pytest.raises(orcalike.ModelError, match=r"drifting/bias' differs between the workers"):
        est.fit(classified_rows(8), verbose=0)
    assert_same_weights(est, before, 0)


def test_a_batch_hook_may_change_a_weight_on_rank_0_alone():
    class Zero(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if orcalike.worker_context().rank == 0:
                self.model.weights[-1].assign([0.0])

    est = estimator(lambda config: small_regressor())
    est.fit(classified_rows(8), callbacks=[Zero()], verbose=0)
    assert est.get_model().get_weights()[-1] == 0
