"""An epoch is every row once, whatever the batches and the steps."""

import contextlib
import dataclasses

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from support import (
    SEED,
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    estimator,
    plain_twin,
    small_regressor,
    smooth_classifier,
    table,
    visit_counter,
    visits,
)

import orcalike
from orcalike import UserCodeError
from orcalike.data.batches.plans.shuffled import Shuffled
from orcalike.utils.lazy_tf import without_collections

pytestmark = pytest.mark.low_priority


@pytest.fixture(scope="module")
def counter():
    return estimator(visit_counter, 3, config={"ids": 600})


def new_visits(counter, data, **options):
    before = np.array(visits(counter))
    counter.fit(data, **{"batch_size": 16, "verbose": 0, **options})
    return np.round(visits(counter) - before).astype(int)


def test_a_batch_smaller_than_the_group(counter):
    seen = new_visits(counter, (np.arange(9), np.zeros(9)), batch_size=2)
    np.testing.assert_array_equal(seen, np.arange(600) < 9)


def test_a_shuffled_creator_of_unknown_length(counter):
    def data_creator(config, batch_size):
        ids = tf.data.Dataset.range(300).filter(lambda i: i % 3 > 0).shuffle(300)
        return ids.map(lambda i: (i, 0.0)).batch(batch_size)

    seen = new_visits(counter, data_creator, epochs=2)
    np.testing.assert_array_equal(seen, 2 * ((np.arange(600) < 300) & (np.arange(600) % 3 > 0)))


def test_steps_per_epoch_goes_on_where_the_last_epoch_stopped(counter):
    df = table(id=range(80), label=np.zeros(80))
    # Four epochs of two steps: one whole pass of five steps, and three steps of the next.
    seen = new_visits(counter, df, epochs=4, steps_per_epoch=2)
    assert np.bincount(seen[:80]).tolist() == [0, 32, 48]


def test_an_endless_creator_needs_a_step_count(counter):
    def data_creator(config, batch_size):
        return tf.data.Dataset.range(48).map(lambda i: (i, 0.0)).repeat().batch(batch_size)

    with pytest.raises(orcalike.DataError, match=r"never ends.*`steps_per_epoch`"):
        counter.fit(data_creator)
    seen = new_visits(counter, data_creator, epochs=3, steps_per_epoch=2)
    np.testing.assert_array_equal(seen, 2 * (np.arange(600) < 48))


def test_data_sorted_by_label_trains_as_well_as_mixed_data():
    def creator(config):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.SGD(0.3), "binary_crossentropy")
        return model

    labels = np.repeat([0, 1], 1000)
    x = np.random.default_rng(0).normal(size=(2000, 2)) + labels[:, None]
    df = table(features=x, label=labels)

    def loss_after(data, shuffle):
        est = estimator(creator, 1)
        est.fit(data, batch_size=50, shuffle=shuffle, verbose=0)
        return est.evaluate(df, 1000, verbose=0)["loss"]

    mixed = loss_after(df.sample(frac=1, random_state=1), shuffle=False)
    assert loss_after(df, shuffle=True) < 1.05 * mixed
    assert loss_after(df, shuffle=False) > 1.15 * mixed


@pytest.mark.parametrize("fails", [False, True])
def test_parts_in_files_give_the_same_result_and_end_with_the_fit(
    context, monkeypatch, tmp_path, fails
):
    def open_files():
        return sum(one.path.startswith(str(tmp_path)) for one in psutil.Process().memory_maps())

    def on_epoch_end(epoch, logs):
        if not epoch:  # later, a worker that has failed may have closed its own
            (tmp_path / "seen").write_text(str(open_files()))
        assert not (fails and epoch)

    data, options = classified_rows(500), {"validation_split": 0.3, "verbose": 0}
    expected = estimator(smooth_classifier, 1).fit(data, 2, 48, **options)
    settings = dataclasses.replace(context.settings, shuffle_memory=500, scratch_dir=str(tmp_path))
    monkeypatch.setattr(context, "settings", settings)
    options["callbacks"] = [keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]
    with without_collections(), pytest.raises(UserCodeError) if fails else contextlib.nullcontext():
        assert_same_logs(estimator(smooth_classifier).fit(data, 2, 48, **options), expected)
    assert (tmp_path / "seen").read_text() == "4"  # two workers, with two tables each
    assert open_files() == 0


def test_shuffled_batches_give_what_keras_gives_on_them_whoever_has_the_last_row():
    def creator(config):
        layers = keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
        return small_regressor(*layers, metrics=["mae"])

    (x, y), epochs = classified_rows(17), 6
    est, plan = estimator(creator, 3), Shuffled(rows=17, batch_size=8, seed=SEED)
    plain = plain_twin(est, creator)
    history = est.fit((x, y), epochs, 8, verbose=0)
    for number in range(epochs):
        positions = [plan.positions(number, steps) for steps in (range(2), range(2, 3))]
        rows = plan.part.row_numbers(np.concatenate(positions))
        expected = plain.fit(x[rows], y[rows], 8, shuffle=False, verbose=0).history
        assert_same_logs({name: own[number] for name, own in history.items()}, expected)
    assert_same_weights(est, plain)
    last_shares = {dataclasses.replace(plan, workers=3).shares(n, 2) for n in range(epochs)}
    assert len(last_shares) > 1
