import dataclasses
import os
import signal
import time
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from released import TABLE
from support import await_free_slots, estimator, regressor

from orcalike import ArgumentError, AutoEstimator, OrcalikeWarning, StorageError
from orcalike.cluster.budget import WORKER_SLOT, WorkerPlan
from orcalike.runtime.ray.warm_groups import warm_groups_of
from orcalike.tuning.search import scheduler_for

X = np.stack(TABLE["features"])


class Doubling(keras.layers.Layer):
    """Keras could not load it from a file."""

    def call(self, x):
        return 2 * x


def creator(config):
    if config["rate"] == 0:
        raise ValueError("no rate")
    model = keras.Sequential([keras.Input((4,)), Doubling(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(config["rate"]), "mse")
    return model


@pytest.mark.slow
def test_eight_trials_on_two_workers_each(context, spark, tmp_path):
    def noting(batches):
        with open(tmp_path / "reads", "a") as reads:
            reads.write("x")
        yield from batches

    df = spark.createDataFrame(TABLE).toDF("x", "y").coalesce(1)
    rates = [0.003, 0.01, 1e-4, 0, 1e-5, 1e-6, 1e-7, 1e-8]
    space = {"rate": tune.grid_search(rates), "batch_size": 50}
    auto = AutoEstimator.from_keras(creator, space, num_workers=2, seed=1)
    # An idle worker of the driver's holds every slot.
    slots = ray.cluster_resources()[WORKER_SLOT]
    hoarder = WorkerPlan(count=1, threads=1, resources={"CPU": 0, WORKER_SLOT: slots})
    warm_groups_of(context).acquire(hoarder, False, auto, lambda group: True)
    await_free_slots(0)
    with pytest.warns(OrcalikeWarning, match=r"rate=0\) failed: .*no rate"):
        trials = auto.fit(
            df.mapInArrow(noting, df.schema),
            epochs=6,
            validation_data=df,
            feature_cols="x",
            label_cols="y",
            scheduler=ASHAScheduler(max_t=6, reduction_factor=2),
        ).set_index("rate")

    assert (tmp_path / "reads").read_text() == "x"
    await_free_slots(slots)
    assert trials.index[0] == auto.get_best_config()["rate"] == 0.01
    assert trials["epochs_run"][rates].tolist() == [6, 6, 1, 0, 1, 1, 1, 1]
    assert trials["error"].dropna().index.tolist() == [0]
    best = auto.get_best_estimator()
    assert best.evaluate(df, verbose=0)["loss"] == pytest.approx(trials["val_loss"][0.01], rel=1e-5)
    model = auto.get_best_model()
    assert int(model.optimizer.iterations) == 6 * 4
    assert np.mean((model(X)[:, 0] - TABLE["label"]) ** 2) == pytest.approx(
        trials["val_loss"][0.01], rel=1e-3
    )


@pytest.mark.slow
def test_an_interrupted_search_goes_on_and_returns_the_best_epoch(context, monkeypatch, tmp_path):
    # Less than the table, so that the order of the rows depends on it.
    settings = dataclasses.replace(context.settings, shuffle_memory=1000)
    monkeypatch.setattr(context, "settings", settings)
    driver, log, once = os.getpid(), tmp_path / "epochs", tmp_path / "once"

    class Interrupt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            rate = round(float(self.model.optimizer.learning_rate), 3)
            with open(log, "a") as lines:
                lines.write(f"{rate}:{epoch} ")
            if (rate, epoch) == (0.02, 2) and not once.exists():
                once.touch()
                time.sleep(3)
                os.kill(driver, signal.SIGINT)
                time.sleep(3)
            if epoch == 3:  # spoils the last epoch
                self.model.set_weights([w * 9 for w in self.model.get_weights()])

    def search(**options):
        space = {"rate": tune.grid_search([0.01, 0.02, 0.005])}
        # The best estimator cannot score any row unless it gets its trial's mean.
        shared = {"num_workers": 0, "fill_nulls": {"features": "mean"}}
        auto = AutoEstimator.from_keras(regressor, space, search_dir=tmp_path / "search", **shared)
        options |= {"callbacks": [Interrupt()], "max_concurrent_trials": 1}
        auto.fit(TABLE, 4, validation_split=0.25, **options)
        return auto

    with pytest.raises(KeyboardInterrupt, match="resume=True"):
        search()
    with pytest.raises(StorageError, match="resume=True"):
        search()
    auto = search(resume=True)

    started = log.read_text().split()
    assert [started.count(x) for x in ("0.01:3", "0.02:0", "0.02:1", "0.005:3")] == [1, 1, 1, 1]
    assert auto.trials[["rate", "best_epoch", "epochs_run"]].values.tolist() == [
        [0.02, 3, 4],
        [0.01, 3, 4],
        [0.005, 3, 4],
    ]
    score = auto.get_best_estimator(num_workers=2).evaluate(TABLE, verbose=0)["loss"]
    alone = estimator(regressor, config={"rate": 0.02}, seed=0)  # which a split gives all trials
    history = alone.fit(TABLE, 3, validation_split=0.25, verbose=0)
    assert auto.trials["val_loss"].iloc[0] == pytest.approx(history["val_loss"][-1], rel=1e-5)
    assert score == pytest.approx(alone.evaluate(TABLE, verbose=0)["loss"], rel=1e-5)


def test_a_search_that_a_released_version_stored_still_opens(released_home):
    space = {"rate": tune.grid_search([0.01, 0.02])}
    auto = AutoEstimator.from_keras(regressor, space, search_dir=released_home / "search")
    trials = auto.fit(TABLE, 2, validation_data=TABLE, resume=True, verbose=0)
    assert trials.index.tolist() == ["6b815_00001", "6b815_00000"]
    assert trials["val_loss"].tolist() == pytest.approx([1.370250, 2.446039])
    score = auto.get_best_estimator(num_workers=2).evaluate(TABLE, verbose=0)["loss"]
    assert score == pytest.approx(1.370250, rel=1e-5)


def test_a_scheduler_chosen_by_name_lets_a_good_trial_run_all_its_epochs():
    scheduler, trial = scheduler_for("ASHA", epochs=300), SimpleNamespace(trial_id="only")
    scheduler.set_search_properties("loss", "min")
    scheduler.on_trial_add(None, trial)
    results = [{"training_iteration": epoch, "loss": 1} for epoch in range(1, 301)]
    assert {scheduler.on_trial_result(None, trial, one) for one in results} == {"CONTINUE"}


def test_mistakes_surface_before_any_trial():
    auto = AutoEstimator.from_keras(regressor, {})
    for options, message in [
        ({"metric": "val_mae"}, "needs `validation_data`"),
        ({"metric": "cosine"}, "mode='min'"),
        ({"feature_col": "a"}, "feature_col"),
        ({"feature_cols": "feature", "label_cols": "label"}, "Did you mean 'features'"),
        ({"resume": True}, "needs a `search_dir`"),
        ({"scheduler": "absent"}, "scheduler='absent'"),
    ]:
        with pytest.raises(ValueError, match=message):
            auto.fit(TABLE, **options)
    with pytest.raises(ArgumentError, match="sets 'model_dir' itself"):
        AutoEstimator.from_keras(regressor, {}, model_dir="a")
