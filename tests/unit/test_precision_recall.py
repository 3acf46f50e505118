"""The curve that thresholds are chosen from, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from orcalike.data.columns.labels import decoded
from orcalike.model.classes import Classes
from orcalike.model.precision_recall import Curve


def scored_rows(seed, rows=500):
    generator = np.random.default_rng(seed)
    is_positive = generator.random(rows) < generator.uniform(0.05, 0.6)
    logits = generator.normal(2 * is_positive - 1, 1) * generator.choice([1, 12])
    probabilities = (1 / (1 + np.exp(-logits))).round(generator.choice([2, 17]))
    return probabilities, is_positive, generator.integers(1 + seed % 2 * 3, size=rows) + 1.0


def counted_in_parts(rows, parts, most_points):
    curves = []
    for own in np.array_split(np.random.default_rng(parts).permutation(len(rows[0])), parts):
        curves.append(Curve(most_points))
        for some in np.array_split(own, 3):
            curves[-1].add(*(values[some] for values in rows))
    for other in curves[1:]:
        curves[0].merge(other)
    return curves[0]


@pytest.mark.parametrize("seed", range(20))
def test_each_goal_gets_the_best_point_of_scikit_learns_curve(seed):
    scores, labels, weights = rows = scored_rows(seed)
    precisions, recalls, thresholds = precision_recall_curve(labels, scores, sample_weight=weights)
    precisions, recalls = precisions[:-1], recalls[:-1]
    f1 = 2 * precisions * recalls / np.maximum(precisions + recalls, 1e-30)
    curve = counted_in_parts(rows, 1 + seed % 4, 1000)
    for bounds, measure in [
        ((None, None), f1),
        ((0.7, None), np.where(precisions >= 0.7, recalls, 0)),
        ((None, 0.8), np.where(recalls >= 0.8, precisions, 0)),
        ((0.5, 0.5), np.where((precisions >= 0.5) & (recalls >= 0.5), f1, 0)),
    ]:
        point = curve.best(*bounds)
        if point is None:
            assert not measure.any()
            continue
        place = thresholds.tolist().index(point.threshold)
        assert measure[place] == pytest.approx(measure.max())
        assert (point.precision, point.recall) == pytest.approx((precisions[place], recalls[place]))


@pytest.mark.parametrize("seed", range(6))
def test_a_curve_that_outgrows_its_room_keeps_exact_points_however_it_is_divided(seed):
    scores, labels, weights = rows = scored_rows(seed, 5000)
    whole, *others = (counted_in_parts(rows, parts, 64) for parts in (1, 2, 7))
    point = whole.best(None, 0.8)
    assert 16 < whole.counts.shape[1] <= 64
    assert [other.best(None, 0.8) for other in others] == [point, point]
    flagged = weights[scores >= point.threshold]
    assert point.precision == pytest.approx(
        flagged @ labels[scores >= point.threshold] / flagged.sum()
    )


@pytest.mark.parametrize("units", [1, 2])
def test_a_rows_own_probability_as_the_threshold_flags_it_and_no_lower_row(units):
    outputs = np.random.default_rng(0).normal(0, 5, (100, units)).astype("f4")
    kind = {"names": (0, 1), "one_hot": False, "is_one_unit": units == 1, "are_logits": True}
    probabilities = Classes(**kind).probabilities(outputs)[:, 0]
    for threshold in [0.0, *probabilities]:
        flags = decoded(outputs, Classes(**kind, thresholds=(threshold,)))
        np.testing.assert_array_equal(flags, probabilities >= threshold)
