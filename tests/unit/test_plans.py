import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcalike.data.batches.cursors import Cursor, Prefetcher
from orcalike.data.batches.mixing import Draws
from orcalike.data.batches.plans import bucketed, shuffled
from orcalike.data.batches.plans.bucketed import Bucketed
from orcalike.data.batches.plans.in_order import InOrder
from orcalike.data.batches.plans.in_runs import InRuns
from orcalike.data.batches.plans.shuffled import Shuffled
from orcalike.data.batches.steps import StepBlock

SMALL_POOLS = {"_POOL_ROWS": 0, "_FEWEST_POOL_LINES": 12, "_STRATA": 4}


@st.composite
def plans(draw):
    rows = draw(st.integers(1, 3000))
    sizes = {"rows": rows, "batch_size": draw(st.integers(1, min(rows, 150)))}
    seed = draw(st.none() | st.integers(0, 9))
    return InOrder(**sizes) if seed is None else Shuffled(**sizes, seed=seed)


def with_pools(test):
    """Runs it as it is, and with pools so small that these few rows fill several."""

    @pytest.mark.parametrize("small_pools", [False, True])
    def run(monkeypatch, small_pools):
        for name, value in SMALL_POOLS.items() if small_pools else ():
            monkeypatch.setattr(shuffled, name, value)
        test()

    return run


def of_workers(plan, workers):
    return [dataclasses.replace(plan, rank=rank, workers=workers) for rank in range(workers)]


def rows_of(plan, steps, pass_number=0):
    if not plan.shares(pass_number, steps.start)[plan.rank]:
        return np.zeros(0, int)
    return plan.part.row_numbers(plan.positions(pass_number, steps))


def batch(plan, step, pass_number=0):
    return rows_of(plan, range(step, step + 1), pass_number)


def one_pass(plan, pass_number=0):
    last = plan.steps - 1
    before = [rows_of(plan, range(last), pass_number)] if last else []
    return np.concatenate([*before, batch(plan, last, pass_number)])


@with_pools
@settings(max_examples=150)
@given(plans(), st.integers(0, 3))
def test_a_pass_is_every_row_once(plan, pass_number):
    rows = one_pass(plan, pass_number)
    assert sorted(rows) == list(range(plan.rows))
    assert isinstance(plan, Shuffled) or list(rows) == sorted(rows)


@with_pools
@settings(max_examples=150)
@given(plans(), st.integers(1, 9), st.integers(0, 3), st.data())
def test_the_workers_shares_make_up_the_batch_of_one_worker(plan, workers, number, data):
    own_plans = of_workers(plan, workers)
    for step in (data.draw(st.integers(0, plan.steps - 1)), plan.steps - 1):
        own = [batch(one, step, number) for one in own_plans]
        np.testing.assert_array_equal(np.concatenate(own), batch(plan, step, number))
        assert {one.shares(number, step) for one in own_plans} == {tuple(map(len, own))}
        assert max(map(len, own)) - min(map(len, own)) <= 2
    assert plan.rows <= sum(one.part.rows for one in own_plans) <= plan.rows + workers


@with_pools
@given(plans(), st.data())
def test_any_span_of_steps_can_be_sought(plan, data):
    if plan.steps > 1:
        first = data.draw(st.integers(0, plan.steps - 2))
        stop = data.draw(st.integers(first + 1, plan.steps - 1))
        sought = rows_of(dataclasses.replace(plan), range(first, stop))
        size = plan.batch_size
        np.testing.assert_array_equal(sought, one_pass(plan)[first * size : stop * size])


@given(plans(), st.integers(1, 9))
def test_a_part_counts_its_rows_before_any_row(plan, workers):
    for part in (one.part for one in of_workers(plan, workers) if one.part.rows):
        own = part.row_numbers(np.arange(part.rows))
        assert (np.diff(own) > 0).all()
        every = np.arange(plan.rows + 1)
        np.testing.assert_array_equal(part.positions(every), np.searchsorted(own, every))


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 5))
def test_regrouping_keeps_the_rows_and_the_last_batch(rows, batch_size, workers):
    plan = InOrder(rows=rows, batch_size=min(batch_size, rows), regrouped=True)
    own_plans = of_workers(plan, workers)
    assert sorted(np.concatenate(list(map(one_pass, own_plans)))) == list(range(rows))
    last = np.concatenate([batch(one, plan.steps - 1) for one in own_plans])
    assert list(last) == list(range((plan.steps - 1) * plan.batch_size, rows))


@pytest.mark.parametrize(
    ("workers", "batch_size"), [(16, 65_536), (1000, 65_536), (1000, 4_096_000)]
)
def test_the_parts_of_a_billion_rows_are_the_table_once(workers, batch_size):
    plan = Shuffled(rows=1_100_000_000, batch_size=batch_size, seed=0)
    sizes = [one.part.rows for one in of_workers(plan, workers)]
    assert sum(sizes) <= plan.rows + workers
    assert max(sizes) < 1.02 * plan.rows / workers


def as_batches(rows, batch_size):
    return rows[: len(rows) // batch_size * batch_size].reshape(-1, batch_size)


@pytest.mark.parametrize(
    ("rows", "batch_size"), [(50_000, 32), (600_000, 256), (600_000, 4096), (1_100_000_000, 4096)]
)
def test_a_batch_of_a_sorted_table_has_as_many_classes_as_a_uniform_one(rows, batch_size):
    def classes_in_a_batch(numbers):
        return np.mean([len(set(one)) for one in as_batches(numbers * 1000 // rows, batch_size)])

    ours = rows_of(Shuffled(rows=rows, batch_size=batch_size, seed=0), range(100))
    uniform = np.random.default_rng(0).choice(rows, len(ours), replace=False)
    assert classes_in_a_batch(ours) > 0.99 * classes_in_a_batch(uniform)


def test_neighbours_meet_in_a_batch_nearly_as_often_as_in_a_uniform_shuffle():
    plan = Shuffled(rows=256 * 400, batch_size=256, seed=0)
    met = []
    for pass_number in range(8):
        step_of_row = np.argsort(one_pass(plan, pass_number)) // 256
        met += [np.mean(step_of_row[gap:] == step_of_row[:-gap]) for gap in range(1, 33)]
    assert 0.9 < np.mean(met) * plan.steps < 1.05


def test_every_row_has_the_same_chance_to_be_in_the_short_batch():
    plan = Shuffled(rows=35, batch_size=16, seed=0)
    last_batches = np.concatenate([batch(plan, 2, number) for number in range(1400)])
    visits = np.bincount(last_batches, minlength=35)
    assert 80 < visits.min() < visits.max() < 160  # 120 on average, give or take 10


def test_another_pass_and_another_seed_give_other_batches():
    plan = Shuffled(rows=200_000, batch_size=256, seed=0)
    first = set(batch(plan, 0))
    for other in (one_pass(plan, 1), one_pass(dataclasses.replace(plan, seed=1))):
        assert max(len(first.intersection(one)) for one in as_batches(other, 256)) < 8


@pytest.mark.parametrize("workers", [2, 3, 16, 256])
@pytest.mark.parametrize(("classes", "sorted_files"), [(2, 1), (10, 1), (2, 64)])
def test_each_workers_part_has_the_tables_mix_of_classes(workers, classes, sorted_files):
    plan = Shuffled(rows=409_600, batch_size=16 * workers, seed=0)
    for part in (one.part for one in of_workers(plan, workers)):
        labels = part.row_numbers(np.arange(part.rows)) * classes * sorted_files // plan.rows
        mix = np.bincount(labels % classes, minlength=classes) / part.rows
        assert np.abs(mix - 1 / classes).sum() / 2 < (0.07 if sorted_files == 1 else 0.15)


def test_the_order_of_a_seed_is_fixed_across_releases():
    small = Shuffled(rows=11, batch_size=3, seed=1)
    assert one_pass(small).tolist() == [0, 1, 5, 6, 7, 2, 9, 4, 8, 3, 10]
    large = Shuffled(rows=1_100_000_000, batch_size=4096, seed=1)
    assert batch(large, 100_000, 2)[[0, -1]].tolist() == [276087104, 913588847]


@given(st.lists(st.integers(1, 9), max_size=6), st.integers(1, 12), st.booleans())
def test_a_cursor_hands_out_each_step_once_in_portions(counts, portion, reads_ahead):
    runs = [StepBlock(data=n, count=c, shares=(1,), rank=0, size=1) for n, c in enumerate(counts)]
    cursor, steps = (Prefetcher if reads_ahead else Cursor)(iter(runs)), []
    while taken := cursor.take(portion):
        assert sum(run.count for run in taken) <= portion
        steps += [(run.data, run.first + step) for run in taken for step in range(run.count)]
    assert steps == [(n, step) for n, count in enumerate(counts) for step in range(count)]


LENGTHS = np.random.default_rng(0).lognormal(3, 1, 50_000).astype(int) + 1


def by_length(rows, batch_size, seed=0):
    def read_buckets(part):
        return bucketed.buckets_of(LENGTHS[part.row_numbers(np.arange(part.rows))])

    return Bucketed(rows=rows, batch_size=batch_size, seed=seed, read_buckets=read_buckets)


def all_batches(plan, workers, pass_number=0, first_step=0):
    batches = []
    for span in plan.spans(first_step):
        shares = [rows_of(own, span, pass_number) for own in of_workers(plan, workers)]
        batches += np.hstack([rows.reshape(len(span), -1) for rows in shares]).tolist()
    return batches


@given(st.integers(1, 600), st.integers(1, 40), st.integers(1, 7), st.integers(0, 20))
def test_buckets_give_every_row_once_on_any_workers_from_any_step(rows, size, workers, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bucketed, "_SORTED_ROWS", 0)
        patch.setattr(bucketed, "_FEWEST_SORTED_STEPS", 9)
        plan = by_length(rows, min(size, rows))
        whole = all_batches(plan, 1, 1)
        assert sorted(row for batch in whole for row in batch) == list(range(rows))
        assert all_batches(plan, workers, 1, step) == whole[step:]


def test_buckets_pad_little_share_the_work_and_change_with_the_pass():
    plan = by_length(len(LENGTHS), 32)
    first, second = (np.array(all_batches(plan, 1, number)[:-1]) for number in (0, 1))
    lengths = LENGTHS[first]
    assert lengths.max(axis=1).sum() * 32 < 1.3 * lengths.sum()
    assert lengths[:, :16].sum() == pytest.approx(lengths[:, 16:].sum(), rel=0.03)
    assert abs(np.corrcoef(np.arange(len(first)), lengths.mean(axis=1))[0, 1]) < 0.1
    neighbours = [set(map(tuple, batches[:, :2].tolist())) for batches in (first, second)]
    assert len(neighbours[0] & neighbours[1]) < 0.05 * len(first)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 5))
def test_no_batch_holds_rows_of_two_runs(runs, size, workers):
    plan = InRuns(rows=sum(runs), batch_size=size, runs=np.array(runs))
    rows = np.split(np.arange(sum(runs)), np.cumsum(runs)[:-1])
    expected = [run[n : n + size].tolist() for run in rows for n in range(0, len(run), size)]
    assert all_batches(plan, workers) == expected


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=4))
def test_a_mixture_draws_evenly_and_gets_round_to_every_row(tables):
    rows, counts = zip(*tables, strict=True)
    draws = Draws(stored=None, rows=rows, draws=counts, seed=0)
    numbers = np.arange(draws.count)
    starts, stops = draws.spans(numbers)
    passes = np.array([draws.row_numbers(numbers, number) for number in range(40)])
    assert ((starts <= passes) & (passes < stops)).all()
    for first, size, count in zip(np.cumsum([0, *rows]), rows, counts, strict=False):
        seen = np.array([np.bincount(x, minlength=sum(rows))[first : first + size] for x in passes])
        assert set(seen.sum(axis=1)) == {count}
        assert np.ptp(seen, axis=1).max() <= 1
        assert seen[: -(-size // count)].sum(axis=0).all()
