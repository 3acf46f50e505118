"""`resume=True` never passes off an old run as a new one."""

import contextlib
import copy
import inspect
import math
import shutil
import warnings

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sequences
from support import (
    assert_same_weights,
    batches_of,
    classified_rows,
    estimator,
    small_regressor,
)

import orcalike
from orcalike.driver.resuming.fit_arguments import DIGESTED
from orcalike.worker.loops import fit_loop

pytestmark = [
    pytest.mark.low_priority,
    pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning"),
]

CHANGE_THE_RESULT = DIGESTED | {"batch_size", "callbacks", "data", "epochs", "seed", "shuffle"}
KEEP_THE_RESULT = {
    *("checkpoint_seconds", "communication", "cores_per_worker", "experiment", "max_failures"),
    *(
        "memory_per_worker",
        "model_dir",
        "num_workers",
        "on_epoch",
        "on_invalid",
        "profile",
        "resume",
    ),
    *("spare_workers", "use_gpu", "verbose"),
}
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
    calm = estimator(creator)
    expected = [calm.fit(data, 2, 10, verbose=0) for data in (MONDAY, TUESDAY)]

    assert resumed(estimator(creator, model_dir=tmp_path), MONDAY) == expected[0]
    with said("is finished, and the data or the batch size has changed. So this is a new fit"):
        assert resumed(estimator(creator, model_dir=tmp_path), TUESDAY) == expected[1]
    again = estimator(creator, model_dir=tmp_path)
    assert resumed(again, TUESDAY) == expected[1]
    assert_same_weights(again, calm, 0)
    assert resumed(again, TUESDAY) != expected[1]  # it has returned that result once
    assert (steps(again), resumed(again, TUESDAY, 3).epoch, steps(again)) == (12, [0, 1, 2], 14)


def test_a_creator_with_another_data_config_starts_a_new_fit(tmp_path):
    def run(day):
        est = estimator(creator, model_dir=tmp_path)
        resumed(est, batches_of(*MONDAY), data_config={"day": day})
        return steps(est)

    assert run(1) == 4
    assert run(1) == 4
    with said(r"`data_config\['day'\]` has changed. So this is a new fit"):
        assert run(2) == 8


def test_a_program_of_two_fits_goes_on_in_the_second(tmp_path):
    calm, first = estimator(creator), estimator(creator, model_dir=tmp_path)
    expected = [calm.fit(data, 2, 10, verbose=0) for data in (MONDAY, TUESDAY)]
    resumed(first, MONDAY)
    with pytest.raises(KeyboardInterrupt):
        resumed(first, TUESDAY, on_epoch=interrupt)

    second = estimator(creator, model_dir=tmp_path)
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
    resumed(estimator(creator, model_dir=tmp_path), MONDAY)
    with pytest.raises(orcalike.ModelError, match=change):
        resumed(estimator(creator, model_dir=tmp_path, **options), MONDAY, 3)


def test_a_renewed_secret_changes_nothing(tmp_path):
    before = resumed(estimator(creator, model_dir=tmp_path, config={"token": "old"}), MONDAY)
    est = estimator(creator, model_dir=tmp_path, config={"token": "new"})
    assert (resumed(est, MONDAY), steps(est)) == (before, 4)


def test_two_runs_in_one_directory_never_take_each_others_weights(tmp_path):
    one, other = (estimator(creator, model_dir=tmp_path, seed=None) for _ in range(2))
    one.fit(MONDAY, 1, 10, verbose=0)
    other.fit(MONDAY, 2, 10, verbose=0)
    assert (resumed(one, MONDAY, 5).epoch, steps(one)) == ([0, 1, 2, 3, 4], 10)
    assert (resumed(other, MONDAY, 3).epoch, steps(other)) == ([0, 1, 2], 6)


def test_a_later_stage_is_not_taken_from_an_earlier_run(tmp_path):
    def program(data, *, resume, model_dir=tmp_path, stages=2):
        est = estimator(creator, model_dir=model_dir)
        est.fit(data, 1, 10, resume=resume, verbose=0)
        if stages == 2:
            est.recompile(lambda model, config: model.compile("adam", "mse"))
            est.fit(MONDAY, 1, 10, resume=resume, verbose=0)
        return est

    program(MONDAY, resume=False)
    program(TUESDAY, resume=False, stages=1)
    calm = program(TUESDAY, resume=False, model_dir=None)
    assert_same_weights(program(TUESDAY, resume=True), calm, 0)


def test_a_finished_run_does_not_replace_the_weights_that_were_loaded(tmp_path):
    def job(seed, epochs=2, **options):
        estimator(creator, seed=seed).save_weights(path := tmp_path / "start.weights.h5")
        (est := estimator(creator, **options)).load_weights(path)
        est.fit(MONDAY, epochs, 10, resume=bool(options), verbose=0)
        return est

    for seed in (1, 1, 2):
        assert_same_weights(job(seed, model_dir=tmp_path / "run"), job(seed), 0)
    assert_same_weights(job(2, 3, model_dir=tmp_path / "run"), job(2, 3), 0)


def interrupt(epoch, logs):
    raise KeyboardInterrupt


def test_every_argument_is_known_to_change_the_result_or_not_to():
    calls = orcalike.Estimator.from_keras, orcalike.Estimator.fit
    arguments = {name for call in calls for name in inspect.signature(call).parameters} - {"self"}
    assert arguments == CHANGE_THE_RESULT | KEEP_THE_RESULT
    assert not CHANGE_THE_RESULT & KEEP_THE_RESULT
    assert CHANGES.keys() | OF_SEQUENCES.keys() | {"seed", "epochs"} == CHANGE_THE_RESULT


def scaled_by(factor):
    return lambda batch: {"a": batch["a"] * factor}


def two_classes(config):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def with_accuracy(config):
    model = two_classes(config)
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


ROWS = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": np.arange(20) % 2}).assign(
    flipped=lambda rows: 1 - rows.label, weight=2.0, is_late=np.arange(20) > 14
)
USUAL = {
    "model_creator": two_classes,
    "transform": scaled_by(1.0),
    "data": ROWS,
    "epochs": 2,
    "batch_size": 10,
    "feature_cols": "a",
    "validation_data": ROWS,
    "callbacks": [keras.callbacks.EarlyStopping(patience=5)],
}
CHANGES = {
    "batch_norm": "local",
    "batch_size": 5,
    "callbacks": [keras.callbacks.EarlyStopping(patience=6)],
    "check": "off",
    "class_weight": {0: 1, 1: 50},
    "classes": [1, 0],
    "compression": "bfloat16",
    "config": {"beta": 1},
    "data": ROWS[1:],
    "data_config": {"day": 2},
    "feature_cols": "b",
    "fill_nulls": {"a": 0},
    "initial_epoch": 1,
    "label_cols": "flipped",
    "lazy_embeddings": True,
    "missing_labels": "ignore",
    "model_creator": with_accuracy,
    "sample_weight_col": "weight",
    "shuffle": False,
    "steps_per_epoch": 1,
    "transform": scaled_by(100.0),
    "validation_col": "is_late",
    "validation_data": ROWS[:10],
    "validation_freq": 2,
    "validation_split": 0.5,
    "validation_steps": 1,
}
GOING_ON_WITH = ("batch_size", "callbacks", "data", "shuffle")


def run_with(folder, **changes):
    arguments = USUAL | {"resume": True, "verbose": 0} | changes
    if changes.keys() & {"validation_col", "validation_split"}:
        del arguments["validation_data"]
    arguments["callbacks"] = copy.deepcopy(arguments["callbacks"])
    own = inspect.signature(orcalike.Estimator.from_keras).parameters.keys() & arguments.keys()
    options = {name: arguments.pop(name) for name in own}
    est = estimator(options.pop("model_creator"), model_dir=folder, **options)
    return est.fit(**arguments)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The checkpoints of the usual fit, once finished and once interrupted."""
    folder = tmp_path_factory.mktemp("stored")
    history = run_with(folder / "finished")
    with pytest.raises(KeyboardInterrupt):
        run_with(folder / "unfinished", on_epoch=interrupt)
    return folder, history


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_argument_is_noticed(stored, tmp_path, name):
    shutil.copytree(stored[0], tmp_path, dirs_exist_ok=True)
    change = {name: CHANGES[name]}
    named = (
        "the data or the batch size" if name in ("batch_size", "data", "shuffle") else f"`{name}"
    )
    with said(f"{named}.* this is a new fit"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Early stopping conditioned")
        assert run_with(tmp_path / "finished", **change)["loss"] != stored[1]["loss"]
    if name not in GOING_ON_WITH:
        with pytest.raises(orcalike.ModelError, match=f'`{name}.*changed.*resume="force"'):
            run_with(tmp_path / "unfinished", **change)


OF_SEQUENCES = {
    "bucket_by_length": True,
    "group_col": "row",
    "padding": {"query": orcalike.Padding(3, keep="first")},
}


@pytest.mark.parametrize("name", OF_SEQUENCES)
def test_a_changed_argument_for_sequences_is_noticed(tmp_path, name):
    def run(padding=None, **options):
        est = estimator(sequences.ranker(), model_dir=tmp_path, padding=padding)
        columns = {"feature_cols": ["a", "b"], "label_cols": "grade", "group_col": "query"}
        est.fit(sequences.searches(), 2, resume=True, verbose=0, **columns | options)

    with pytest.raises(KeyboardInterrupt):
        run(on_epoch=interrupt)
    with pytest.raises(orcalike.ModelError, match=f"`{name}` has changed"):
        run(**{name: OF_SEQUENCES[name]})


def test_what_leaves_the_result_as_it_is_goes_on(stored, tmp_path):
    shutil.copytree(stored[0], tmp_path, dirs_exist_ok=True)
    callbacks = [*USUAL["callbacks"], keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    harmless = {"validation_data": ROWS[::-1], "max_failures": 9, "callbacks": callbacks}
    for folder in ("finished", "unfinished"):
        history = run_with(tmp_path / folder, transform=scaled_by(1.0), **harmless)
        assert history["loss"] == stored[1]["loss"]
    with pytest.raises(orcalike.ModelError, match="end of epoch 2, which is past `epochs=1`"):
        run_with(tmp_path / "finished", epochs=1)


def test_a_refused_resume_leaves_the_estimator_and_the_old_run_as_they_were(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        resumed(estimator(creator, model_dir=tmp_path), MONDAY, on_epoch=interrupt)
    (old,) = tmp_path.iterdir()
    est, calm = estimator(creator, model_dir=tmp_path), estimator(creator)
    with pytest.raises(orcalike.ModelError, match="`validation_data` has changed"):
        resumed(est, MONDAY, validation_data=TUESDAY)
    assert est.fit(MONDAY, 4, 10, verbose=0) == calm.fit(MONDAY, 4, 10, verbose=0)
    assert old.exists()


def test_force_goes_on_with_the_new_arguments_and_the_new_learning_rate(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        resumed(estimator(creator, model_dir=tmp_path), MONDAY, on_epoch=interrupt)
    est = estimator(creator, model_dir=tmp_path, config={"rate": 0.01})
    assert est.fit(MONDAY, 2, 10, resume="force", verbose=0).epoch == [0, 1]

    calm = estimator(creator)
    lower = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 if epoch else 0.05)
    calm.fit(MONDAY, 2, 10, callbacks=[lower], verbose=0)
    assert_same_weights(est, calm, 0)


def test_the_same_values_at_other_positions_of_a_sparse_vector_are_other_data(tmp_path):
    def wide(config):
        model = keras.Sequential([keras.Input((50,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def fit(position):
        fields = [[value] * 8 for value in (0, 50, [position], [1.0])]
        vectors = pa.StructArray.from_arrays(fields, ["type", "size", "indices", "values"])
        table = pa.table({"features": vectors, "label": [1.0] * 8})
        est = estimator(wide, model_dir=tmp_path)
        est.fit(table, resume=True, verbose=0)
        return est.get_model().get_weights()[0].ravel()

    before = fit(3)
    assert (fit(3) == before).all()
    with pytest.warns(orcalike.OrcalikeWarning, match="the data or the batch size has changed"):
        assert np.flatnonzero(fit(4) != before).tolist() == [4]


@pytest.mark.parametrize("steps_per_epoch", [1, 3, 7])
def test_resuming_with_steps_per_epoch_finds_its_rows(tmp_path, steps_per_epoch):
    """The checkpoint is from step 3 of 7, at the end of a pass."""

    def stop(batch, logs):
        if batch == 3:
            raise ConnectionError

    def fit(est, steps_per_epoch, **options):
        return est.fit(MONDAY, 2, 7, steps_per_epoch=steps_per_epoch, verbose=0, **options)

    first = estimator(creator, model_dir=tmp_path, checkpoint_seconds=1e-9)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(fit_loop, "_KEEPING_COST", math.inf)
        fit(first, 7, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=stop)])
    assert steps(first) == 3
    est = estimator(creator, model_dir=tmp_path)
    with said("epoch 1 starts from its") if steps_per_epoch == 1 else contextlib.nullcontext():
        assert fit(est, steps_per_epoch, resume="force").epoch == [0, 1]
    assert steps(est) == 2 * steps_per_epoch + 3 * (steps_per_epoch == 1)
