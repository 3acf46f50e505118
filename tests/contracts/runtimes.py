"""Needs the fixtures `workers`, which is a value of `num_workers`, and `store`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pyarrow as pa
import pytest
from support import (
    assert_like_keras,
    assert_same_logs,
    assert_same_weights,
    classified_rows,
    classifier,
    estimator,
    regressor,
)

import orcalike
from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.blocks import Block
from orcalike.data.sources.sorting import numbered

X, Y = classified_rows(30)
OPTIONS = {"batch_size": 10, "verbose": 0}


class RuntimeContract:
    def test_a_task_gets_values_for_references_and_may_have_several_results(self, store):
        (total,) = store.submit(lambda a, b: a + b, store.put(1), 2)
        both = store.submit(lambda a: [a, -a], total, results=2)
        assert [one.get() for one in store.for_workers(both)] == [3, -3]

    def test_a_tasks_error_reaches_the_driver(self, store):
        def refuse():
            raise orcalike.DataError("A bad row.")

        with pytest.raises(orcalike.DataError, match="A bad row"), explaining_task_failures("x"):
            store.submit(refuse)[0].get()

    def test_reading_keeps_the_rows_and_their_order(self, store):
        tables = [pa.table({"n": np.arange(first, first + 5)}) for first in range(0, 30, 5)]
        parts = [tables[:2], [], tables[2:]]
        blocks = list(store.read([(functools.partial(iter, part), 99) for part in parts]))
        found = [block.ref.get() for block in blocks if block.rows]
        assert [len(table) for table in found] == [block.rows for block in blocks if block.rows]
        assert pa.concat_tables(found) == pa.concat_tables(tables)

    def test_sorting_keeps_the_order_of_rows_with_equal_keys(self, store):
        number, letter = np.random.default_rng(0).integers(3, size=(2, 900))
        table = pa.table({"a": number, "b": np.array(list("xyz"))[letter], "row": np.arange(900)})
        parts = [numbered(table[first : first + 300], first) for first in (0, 300, 600)]
        blocks = [Block(store.put(part), len(part), part.nbytes) for part in parts]
        found = pa.concat_tables(block.ref.get() for block in store.sorted(blocks, ["a", "b"]))
        assert found.select(table.column_names) == table.take(np.lexsort([letter, number]))

    def test_it_trains_as_keras_does_and_goes_on_after_a_shutdown(self, workers):
        est, plain = assert_like_keras(classifier, (X, Y), workers)
        if workers == 0:  # others would take their shared group along
            est.shutdown()
        expected = plain.fit(X, Y, shuffle=False, **OPTIONS).history
        assert_same_logs(est.fit((X, Y), shuffle=False, **OPTIONS), expected)
        assert_same_weights(est, plain)

    def test_an_error_in_on_epoch_ends_the_fit_at_that_epochs_commit(self, workers):
        def stop(epoch, logs):
            kept.append(est.get_model())
            with pytest.raises(orcalike.ArgumentError, match="made from `on_epoch`"):
                est.evaluate((X, Y))
            raise KeyboardInterrupt

        est, kept = estimator(regressor, workers), []
        with pytest.raises(KeyboardInterrupt):
            est.fit((X, Y), 5, on_epoch=stop, **OPTIONS)
        assert_same_weights(est, kept[0], 0)
        loss = kept[0].evaluate(X, Y, verbose=0)
        assert est.evaluate((X, Y), verbose=0)["loss"] == pytest.approx(loss, 1e-5)

    def test_a_workers_error_leaves_the_last_good_state(self, workers):
        def spoil(epoch, logs):
            raise orcalike.DataError("Spoilt.")

        est = estimator(regressor, workers)
        before = est.evaluate((X, Y), verbose=0)
        hook = keras.callbacks.LambdaCallback(on_epoch_end=spoil)
        with pytest.raises(orcalike.DataError, match="Spoilt"):
            est.fit((X, Y), callbacks=[hook], **OPTIONS)
        assert est.evaluate((X, Y), verbose=0) == before

    def test_calls_from_two_threads_take_turns(self, workers):
        est = estimator(regressor, workers)
        expected = [est.evaluate((X, Y + n), verbose=0) for n in range(4)]
        with ThreadPoolExecutor(2) as threads:
            found = threads.map(lambda n: est.evaluate((X, Y + n), verbose=0), range(4))
            assert list(found) == expected
