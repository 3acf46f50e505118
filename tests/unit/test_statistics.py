"""However a stream is cut and its summaries merged, they describe the whole."""

import collections

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from orcalike.model.preprocessing.statistics import Moments, Quantiles, TermCounts, most_frequent


@given(st.lists(st.floats(-1e3, 1e3), min_size=1), st.integers(1, 9))
def test_moments_far_from_zero(values, parts):
    values, total = np.array(values) + 1e6, Moments()
    for part in np.array_split(values, parts):
        (own := Moments()).add(part, (0,))
        total.merge(own)
    np.testing.assert_allclose(total.mean, values.mean())
    np.testing.assert_allclose(total.squares / total.count, values.var(), rtol=1e-6, atol=1e-6)


@given(st.integers(1, 300), st.integers(1, 4), st.booleans())
def test_quantiles_of_sorted_and_of_mixed_values(batches, workers, mixed):
    values = np.random.default_rng(0).permutation(30_000) if mixed else np.arange(30_000)
    sketches = [Quantiles(400) for _ in range(workers)]
    for number, batch in enumerate(np.array_split(values, batches)):
        sketches[number % workers].add(batch)
    for other in sketches[1:]:
        sketches[0].merge(other)
    np.testing.assert_allclose(sketches[0].boundaries(10), np.arange(1, 10) * 3000, atol=300)


@given(st.lists(st.lists(st.integers(0, 9), min_size=1), min_size=1), st.integers(1, 12))
def test_term_counts_and_their_order(rows, limit):
    counts = TermCounts()
    for row in rows:
        counts.add(pa.array(row), np.zeros(len(row), int))
    expected = collections.Counter(term for row in rows for term in row)
    best = sorted(expected, key=lambda term: (expected[term], term), reverse=True)[:limit]
    assert most_frequent([counts.take()], limit).to_pylist() == [
        {"term": term, "count": expected[term], "rows": sum(term in row for row in rows)}
        for term in best
    ]
