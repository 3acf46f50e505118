import numpy as np
import pytest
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
    largest_block=st.sampled_from([0, 640, 6400]),
    version=st.sampled_from([1, 2]),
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
        assert 0.4 < np.mean(batch(order, step) < 100_000) < 0.6
    assert len(set(batch(order, 0)) & set(batch(large((0, 1)), 0))) < 10


def distances_from_the_tables_mix(classes_of_rows, classes):
    """The total variation distance of each row of the matrix."""
    counts = (classes_of_rows[..., None] == np.arange(classes)).mean(axis=-2)
    return np.abs(counts - 1 / classes).sum(axis=-1) / 2


@pytest.mark.parametrize("workers", [2, 3, 16, 64, 256])
@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("times_the_memory", [1.2, 8, 40])
def test_each_worker_gets_the_class_mix_of_a_uniform_shuffle(workers, classes, times_the_memory):
    steps, share = 400_000 // (16 * workers), 16
    rows = steps * workers * share
    memory = 64 * int(rows / times_the_memory)
    order = RowOrder(
        rows=rows, batch_size=workers * share, seed=(0, 0), row_bytes=64, memory=memory
    )
    ours = order.row_numbers(range(steps), range(order.batch_size))

    def in_a_step_and_in_the_pass(numbers):
        labels = (numbers * classes // rows).reshape(steps, workers, share).transpose(1, 0, 2)
        of_steps = distances_from_the_tables_mix(labels, classes).mean(axis=1)
        of_pass = distances_from_the_tables_mix(labels.reshape(workers, -1), classes)
        return np.array([of_steps.max(), of_pass.max()])  # of the worst worker

    uniform = in_a_step_and_in_the_pass(np.random.default_rng(0).permutation(rows))
    assert (in_a_step_and_in_the_pass(ours) < uniform + 0.04).all()


def test_four_workers_each_read_their_own_windows_and_others_in_the_next_pass():
    def windows(rank, seed):
        rows = np.sort(large(seed).row_numbers(range(25), range(*share_of(256, rank, 4))))
        return set(rows[np.diff(rows, prepend=-100) > 50] // 50)

    assert len(windows(1, (0, 0))) <= 32
    assert len(windows(1, (0, 0)) & windows(1, (0, 1))) <= 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"memory": 2**20}, [5, 3, 7, 1, 0, 4, 6, 2]),
        ({"memory": 256, "batch_size": 2, "version": 1}, [1, 4, 0, 5, 3, 6, 2, 7]),
        ({"memory": 256, "batch_size": 2, "version": 2}, [6, 1, 2, 5, 7, 0, 3, 4]),
    ],
)
def test_the_order_of_a_seed_is_fixed_across_releases(options, expected):
    order = RowOrder(**{"rows": 8, "batch_size": 8, "seed": (1, 0), "row_bytes": 4, **options})
    assert one_pass(order).tolist() == expected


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
