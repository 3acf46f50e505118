"""`resume=True` never passes off an old run as a new one."""

import dataclasses
import shutil
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pytest
from support import (
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    small_regressor,
    visit_counter,
    visits,
)

import orcalike

pytestmark = pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning")

X, _ = classified_rows(20)
MONDAY, TUESDAY = (X, X[:, :1]), (X, X[:, 1:2])


def creator(config):
    optimizer = keras.optimizers.SGD(config.get("rate", 0.05))
    dropout = keras.layers.Dropout(config.get("dropout", 0.0))
    dense = keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2(config.get("l2", 0.01)))
    power, weight = config.get("power", 2.0), config.get("weight", 1.0)
    loss = config.get("loss", lambda t, p: abs(t - p) ** power)
    return small_regressor(dropout, dense, optimizer=optimizer, loss=loss, loss_weights=weight)


def steps(est):
    return int(est.get_model().optimizer.iterations)


def resumed(est, data, epochs=2, **options):
    return est.fit(data, epochs, 10, resume=True, verbose=0, **options)


def said(text):
    return pytest.warns(orcalike.OrcalikeWarning, match=text)


def test_new_data_after_a_finished_fit_is_a_new_fit_and_the_same_data_is_not(tmp_path):
    calm = estimator(creator, 1)
    expected = [calm.fit(data, 2, 10, verbose=0) for data in (MONDAY, TUESDAY)]

    assert resumed(estimator(creator, 1, model_dir=tmp_path), MONDAY) == expected[0]
    with said("is finished, and the data or the batch size has changed. So this is a new fit"):
        assert resumed(estimator(creator, 1, model_dir=tmp_path), TUESDAY) == expected[1]
    again = estimator(creator, 1, model_dir=tmp_path)
    assert resumed(again, TUESDAY) == expected[1]
    assert_same_weights(again, calm, 0)
    assert resumed(again, TUESDAY) != expected[1]  # it has returned that result once
    assert (steps(again), resumed(again, TUESDAY, 3).epoch, steps(again)) == (12, [0, 1, 2], 14)


def test_a_creators_rows_are_known_only_by_its_config(tmp_path):
    def run(day):
        est = estimator(creator, 1, model_dir=tmp_path)
        resumed(est, batches_of(*MONDAY), data_config={"day": day})
        return steps(est)

    assert run(1) == 4
    with said("trains nothing.*name them in `data_config`"):
        assert run(1) == 4
    with said(r"`data_config\['day'\]` has changed. So this is a new fit"):
        assert run(2) == 8


def test_a_program_of_two_fits_goes_on_in_the_second(tmp_path):
    def fail(epoch, logs):
        raise KeyboardInterrupt

    calm, first = estimator(creator, 1), estimator(creator, 1, model_dir=tmp_path)
    expected = [calm.fit(data, 2, 10, verbose=0) for data in (MONDAY, TUESDAY)]
    resumed(first, MONDAY)
    with pytest.raises(KeyboardInterrupt):
        resumed(first, TUESDAY, on_epoch=fail)

    second = estimator(creator, 1, model_dir=tmp_path)
    with said("finished before the restart"):
        assert resumed(second, MONDAY) == expected[0]
    assert resumed(second, TUESDAY) == expected[1]
    assert_same_weights(second, calm, 0)


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"config": {"rate": 0.5}}, "`optimizer.learning_rate` was 0.05 and is 0.5"),
        ({"config": {"loss": "mae"}}, "`loss` was '<lambda>' and is 'mae'"),
        ({"config": {"power": 1.5}}, "names and numbers` was .'2.0', 'abs'. and is .'1.5'"),
        ({"config": {"weight": 0.5}}, "`loss_weights` was"),
        ({"config": {"l2": 0.5}}, "kernel_regularizer.l2` was 0.01 and is 0.5"),
        ({"config": {"dropout": 0.5}}, r"\.rate` was 0 and is 0.5"),
        ({"seed": 8}, "`seed` was 7 and is 8"),
    ],
)
def test_other_settings_are_another_run(tmp_path, options, change):
    resumed(estimator(creator, 1, model_dir=tmp_path), MONDAY)
    with pytest.raises(orcalike.ModelError, match=change):
        resumed(estimator(creator, 1, model_dir=tmp_path, **options), MONDAY, 3)


def test_a_config_that_leaves_the_model_as_it_is_gets_a_warning_and_is_not_stored(tmp_path):
    resumed(estimator(creator, 1, model_dir=tmp_path, config={"token": "hunter2"}), MONDAY)
    with said(r"though `config\['token'\]` changed"):
        history = resumed(
            estimator(creator, 1, model_dir=tmp_path, config={"token": ""}), MONDAY, 3
        )
    assert history.epoch == [0, 1, 2]
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())


def test_two_runs_in_one_directory_never_take_each_others_weights(tmp_path):
    one, other = (estimator(creator, 1, model_dir=tmp_path, seed=None) for _ in range(2))
    one.fit(MONDAY, 1, 10, verbose=0)
    with said("checkpoints of an earlier run"):
        other.fit(MONDAY, 0, 10, verbose=0)
    with said("Another run also writes to"):
        assert resumed(one, MONDAY, 5).epoch == [0, 1, 2, 3, 4]
    assert steps(one) == 10
    with pytest.raises(orcalike.ModelError, match="from another run"):
        resumed(other, MONDAY)


def test_a_released_checkpoint_finishes_its_epoch_in_the_old_order(tmp_path, context, monkeypatch):
    """It has taken 4 of 12 steps, with a shuffle memory of 128 rows."""
    settings = dataclasses.replace(context.settings, shuffle_memory=64 * 128)
    monkeypatch.setattr(context, "settings", settings)
    fixture = Path(__file__).parents[1] / "fixtures" / "checkpoint-v2-inside-an-epoch.npz"
    shutil.copy(fixture, tmp_path / "checkpoint-000001.npz")
    est = estimator(visit_counter, config={"ids": 600}, model_dir=tmp_path)
    est.fit((np.arange(600), np.zeros(600, "f4")), 2, 50, resume=True, verbose=0)
    assert visits(est) == [2] * 600


def test_the_same_values_at_other_positions_of_a_sparse_vector_are_other_data(tmp_path):
    def wide(config):
        model = keras.Sequential([keras.Input((50,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def fit(position):
        fields = [[value] * 8 for value in (0, 50, [position], [1.0])]
        vectors = pa.StructArray.from_arrays(fields, ["type", "size", "indices", "values"])
        table = pa.table({"features": vectors, "label": [1.0] * 8})
        est = estimator(wide, 1, model_dir=tmp_path)
        est.fit(table, resume=True, verbose=0)
        return est.get_model().get_weights()[0].ravel()

    before = fit(3)
    assert (fit(3) == before).all()
    with pytest.warns(orcalike.OrcalikeWarning, match="the data or the batch size has changed"):
        assert np.flatnonzero(fit(4) != before).tolist() == [4]
