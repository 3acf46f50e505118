"""A `transform` that takes `training` and `seeds`."""

import numpy as np
import pytest
from support import estimator, small_regressor, table, visit_counter, visits

import orcalike

ROWS = table(id=range(20), label=np.zeros(20))


def seeds_of_a_pass(est, **options):
    """The model counts how often it has seen each seed's last digits."""
    before = visits(est)
    est.fit(ROWS, verbose=0, **options)
    return np.repeat(np.arange(len(before)), np.subtract(visits(est), before).astype(int)).tolist()


def counting_seeds(seed):
    def transform(batch, seeds):
        return {"id": (batch["id"] * 0 + seeds) % 100_000}

    return estimator(visit_counter, config={"ids": 100_000}, transform=transform, seed=seed)


def test_a_rows_seed_depends_on_the_estimators_seed_and_the_pass_alone():
    est = counting_seeds(1)
    first, second = (seeds_of_a_pass(est, batch_size=8) for _ in range(2))
    other = seeds_of_a_pass(counting_seeds(2), batch_size=8)
    assert len({*first, *second, *other}) == 60
    assert seeds_of_a_pass(counting_seeds(1), batch_size=3, shuffle=False) == first


def test_only_the_rows_that_a_step_trains_on_are_augmented():
    def transform(batch, *, training):
        return {"id": batch["id"] + 20 * training}

    est = estimator(visit_counter, config={"ids": 40}, transform=transform)
    history = est.fit(ROWS, 2, 8, validation_data=ROWS, verbose=0)
    assert visits(est) == [0] * 20 + [2] * 20
    assert history["val_loss"] == [0, 0]
    assert est.evaluate(ROWS, verbose=0) == {"loss": 0}
    assert not est.predict(ROWS)["prediction"].any()


def test_outside_training_a_row_has_one_seed_whatever_stands_beside_it():
    def transform(batch, seeds):
        return {"features": np.outer(batch["id"] * 0 + seeds % 1000, np.ones(4))}

    est = estimator(lambda config: small_regressor(), transform=transform)
    est.fit(ROWS, 0, feature_cols="features", verbose=0)
    scores = est.predict(ROWS)["prediction"]
    assert len(set(scores)) > 15
    np.testing.assert_allclose(est.predict(ROWS[::-3])["prediction"], scores[::-3], rtol=1e-6)


def test_a_column_that_only_training_reads_is_there():
    def transform(batch, training):
        return {"id": batch["id"] + (batch["shift"] if training else 0)}

    est = estimator(visit_counter, config={"ids": 21}, transform=transform)
    est.fit(ROWS.assign(shift=1), verbose=0)
    assert visits(est) == [0] + [1] * 20


def test_another_parameter_is_refused():
    with pytest.raises(orcalike.ArgumentError, match="transform"):
        estimator(visit_counter, transform=lambda batch, seed: batch)
