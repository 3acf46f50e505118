"""Calls from `on_epoch` and from several threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from support import (
    assert_same_weights,
    batches_of,
    classified_rows,
    classifier,
    estimator,
    regressor,
    small_regressor,
)

import orcalike

X, Y = classified_rows(40)


def test_on_epoch_sees_each_epochs_own_weights_and_may_end_the_fit():
    est, twin, seen = estimator(classifier), estimator(classifier), []

    def look(epoch, logs):
        seen.append(est.get_model())
        if epoch == 1:
            raise LookupError

    with pytest.raises(LookupError):
        est.fit((X, Y), 50, 10, on_epoch=look, verbose=0)
    assert len(seen) == 2
    for model in seen:
        twin.fit((X, Y), 1, 10, verbose=0)
        assert_same_weights(twin, model, 0)
    assert np.isfinite(est.evaluate((X, Y), verbose=0)["loss"])


@pytest.mark.timeout(60)
def test_on_epoch_is_refused_the_workers_and_any_change_of_the_model(tmp_path):
    est, other, refused = estimator(regressor), estimator(regressor), []
    est.save_weights(path := tmp_path / "first.weights.h5")

    def try_everything(epoch, logs):
        assert est.predict(X).shape == (40, 1)  # which needs no workers
        for call, argument in [
            (est.evaluate, (X, Y)),
            (est.predict, batches_of(X)),
            (other.fit, (X, Y)),
            (est.load_weights, path),
        ]:
            with pytest.raises(orcalike.ArgumentError, match="from `on_epoch`"):
                call(argument)
            refused.append(call)

    assert est.fit((X, Y), on_epoch=try_everything, verbose=0).epoch == [0]
    assert len(refused) == 4


@pytest.mark.timeout(60)
def test_on_epoch_that_waits_for_another_threads_call_gets_an_error(monkeypatch):
    est = estimator(regressor, 1)

    def evaluate_on_a_thread(epoch, logs):
        monkeypatch.setenv("ORCALIKE_START_TIMEOUT_S", "1")
        ThreadPoolExecutor().submit(est.evaluate, (X, Y)).result()

    with pytest.raises(orcalike.ClusterError, match="Another thread's call holds the workers"):
        est.fit((X, Y), on_epoch=evaluate_on_a_thread, verbose=0)


def test_two_threads_that_fit_at_once_keep_their_seeded_results():
    def slow_creator(config):
        first = keras.layers.Dense(3)
        time.sleep(0.2)  # so that the other thread has the time to set its seed
        return small_regressor(first, keras.layers.Dense(3))

    def trained(seed):
        est = estimator(slow_creator, 1, seed=seed)
        est.fit((X, Y), 2, 10, verbose=0)
        return est

    with ThreadPoolExecutor() as threads:
        together = list(threads.map(trained, (1, 2)))
    for seed, est in enumerate(together, 1):
        assert_same_weights(est, trained(seed), 0)


@pytest.mark.timeout(60)
def test_a_group_that_one_estimator_cannot_use_stays_open_for_the_call_that_holds_it(
    monkeypatch, capsys
):
    est, calm = estimator(regressor), estimator(regressor)
    expected = calm.fit((X, Y), 3, 10, verbose=0)
    held = est._workers.lease().group

    def start_another_estimator(epoch, logs):
        if epoch == 0:
            with monkeypatch.context() as patch:
                patch.setattr(held, "can_meet", lambda need: False)
                other = ThreadPoolExecutor().submit(estimator, regressor).result()
                assert other._workers.lease().group is not held
            assert not held.closed

    history = est.fit((X, Y), 3, 10, on_epoch=start_another_estimator, verbose=0)
    assert history.history == expected.history
    assert "Lost" not in capsys.readouterr().out
