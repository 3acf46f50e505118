import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from orcalike import ModelError
from orcalike.inference.class_scores import class_scores


@given(st.integers(1, 4), st.booleans(), st.integers(0, 100))
def test_raw_predictions_rank_rows_as_probabilities_do(units, are_logits, seed):
    logits = np.random.default_rng(seed).normal(0, 3, (20, units))
    expected = softmax(logits, axis=1) if units > 1 else expit(np.hstack([-logits, logits]))
    outputs = logits if are_logits else expected[:, -units:]
    raw, probabilities = class_scores(outputs, are_logits=are_logits)
    np.testing.assert_allclose(probabilities, expected, atol=1e-9)
    np.testing.assert_array_equal(raw.argsort(axis=0), expected.argsort(axis=0))


def test_certainty_is_finite_and_other_scores_are_refused():
    raw, probabilities = class_scores(np.array([[0.0], [1.0]]), are_logits=False)
    assert np.isfinite(raw).all()
    np.testing.assert_allclose(probabilities, np.eye(2), atol=1e-30)
    for outputs in ([[1.5]], [[0.9, 0.9]], [[-1.0, 2.0]]):
        with pytest.raises(ModelError, match="no probabilities"):
            class_scores(np.array(outputs), are_logits=False)
    with pytest.raises(ModelError, match="NaN"):
        class_scores(np.array([[np.nan]]), are_logits=False)
