import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orcalike.data.batches.shuffle import RowOrder, share_of
from orcalike.data.batches.steps import Prefetcher, StepBlock, places_of

orders = st.builds(
    RowOrder,
    rows=st.integers(1, 600),
    batch_size=st.integers(1, 150),
    seed=st.none() | st.tuples(st.integers(0, 9), st.integers(0, 9)),
    row_bytes=st.just(64),
    memory=st.integers(1, 800).map(lambda rows: 64 * rows),
)


def batch(order, step, places=None):
    return order.row_numbers(range(step, step + 1), places or range(order.batch_rows(step)))


def one_pass(order):
    return np.concatenate([batch(order, step) for step in range(order.steps)])


@given(orders)
def test_a_pass_is_every_row_once(order):
    rows = one_pass(order)
    assert sorted(rows) == list(range(order.rows))
    assert order.seed is not None or list(rows) == sorted(rows)


@given(orders, st.integers(1, 9), st.data())
def test_the_workers_shares_make_up_the_batch_of_one_worker(order, workers, data):
    step = data.draw(st.integers(0, order.steps - 1))
    shares = [places_of(order.batch_rows(step), rank, workers) for rank in range(workers)]
    own = [batch(order, step, places) for places, count in shares if count]

    np.testing.assert_array_equal(np.concatenate(own), batch(order, step))
    counts = [count for _, count in shares]
    assert counts[0] > 0
    assert max(counts) - min(counts) <= 1
    assert all(len(places) >= 1 for places, _ in shares)  # so every worker takes every step


@given(orders, st.data())
def test_any_span_of_steps_can_be_sought(order, data):
    full = order.rows // order.batch_size
    if full:
        first = data.draw(st.integers(0, full - 1))
        sought = order.row_numbers(range(first, full), range(order.batch_size))
        size = order.batch_size
        np.testing.assert_array_equal(sought, one_pass(order)[first * size : full * size])


def large(seed):
    return RowOrder(rows=200_000, batch_size=256, seed=seed, row_bytes=64, memory=64 * 6400)


def test_a_sorted_table_larger_than_memory_is_mixed_in_every_batch():
    order = large((0, 0))
    for step in range(0, order.steps - 1, 25):
        assert 0.45 < np.mean(batch(order, step) < 100_000) < 0.55
    assert len(set(batch(order, 0)) & set(batch(large((0, 1)), 0))) < 10


def test_a_worker_touches_only_its_part_of_a_large_table():
    for seed in [(0, 0), (0, 1)]:
        rows = large(seed).row_numbers(range(700), range(*share_of(256, 1, 4)))
        assert 49_000 < rows.min() < rows.max() < 101_000


def test_the_order_of_a_seed_is_fixed_across_releases():
    order = RowOrder(rows=8, batch_size=8, seed=(1, 0), row_bytes=4, memory=2**20)
    assert one_pass(order).tolist() == [5, 3, 7, 1, 0, 4, 6, 2]


@given(st.lists(st.integers(1, 9), max_size=6), st.integers(1, 12))
def test_a_cursor_hands_out_each_step_once_in_portions(counts, portion):
    runs = [
        StepBlock(data=n, count=c, batch_rows=1, own_rows=1, size=1) for n, c in enumerate(counts)
    ]
    cursor, steps = Prefetcher(iter(runs)), []
    while taken := cursor.take(portion):
        assert sum(run.count for run in taken) <= portion
        steps += [(run.data, run.first + step) for run in taken for step in range(run.count)]
    assert steps == [(n, step) for n, count in enumerate(counts) for step in range(count)]
