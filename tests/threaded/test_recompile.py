"""Fine-tuning: a frozen base, and then all of the model."""

import keras
import numpy as np
import pytest
from support import assert_same_weights, classified_rows, estimator, plain_twin

import orcalike

pytestmark = pytest.mark.low_priority

DATA = classified_rows(40)
FIT = {"batch_size": 16, "shuffle": False, "verbose": 0}


def frozen_base(config):
    base = keras.layers.Dense(5, "tanh", name="base", trainable=False)
    model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def unfreeze(model, config):
    model.get_layer("base").trainable = True
    model.compile(
        keras.optimizers.SGD(config.get("rate", 0.05), momentum=0.9), "mse", metrics=["mae"]
    )


def base_of(est):
    return est.get_model().get_layer("base").get_weights()[0]


@pytest.mark.slow
def test_the_base_changes_only_after_recompile_and_a_rerun_resumes_each_stage(tmp_path):
    est = estimator(frozen_base, model_dir=tmp_path)
    plain, first = plain_twin(est, frozen_base), base_of(est)
    est.fit(DATA, **FIT)
    np.testing.assert_array_equal(base_of(est), first)
    est.recompile(unfreeze)
    assert "mae" in est.fit(DATA, **FIT)
    assert np.abs(base_of(est) - first).max() > 1e-3

    rerun = estimator(frozen_base, model_dir=tmp_path)
    rerun.fit(DATA, resume=True, **FIT)
    rerun.recompile(unfreeze)
    rerun.fit(DATA, 2, resume=True, **FIT)
    plain.fit(*DATA, **FIT)
    unfreeze(plain, {})
    plain.fit(*DATA, epochs=2, **FIT)
    assert_same_weights(rerun, plain)


def test_without_a_new_optimizer_and_after_a_failure():
    def slow_down(model, config):
        model.optimizer.learning_rate = model.optimizer.learning_rate / 10

    est = estimator(frozen_base)
    est.fit(DATA, **FIT)
    with pytest.raises(orcalike.UserCodeError, match="passed to `recompile` raised ValueError"):
        est.recompile(lambda model, config: model.get_layer("none"))
    est.recompile(slow_down)
    est.fit(DATA, **FIT)
    optimizer = est.get_model().optimizer
    assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (6, pytest.approx(1e-4))

    first = base_of(est)
    est.recompile(lambda model, config: setattr(model.get_layer("base"), "trainable", True))
    est.fit(DATA, **FIT)
    assert (base_of(est) != first).any()
