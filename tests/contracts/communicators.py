"""Every worker of a group calls `check_communicator`, in a thread or a process of its own."""

import numpy as np
import pytest
import tensorflow as tf

import orcalike
from orcalike.collectives.communicator import Cancelled
from orcalike.collectives.routing import Routed, rows_of_all, send_rows

LENGTHS = (1, 7, 300_001)  # the last goes round a ring, and through shared memory in pieces


def check_communicator(group):
    for check in (_tensors, _routed_rows, _values, _mistakes):
        check(group)
    return group.rank


def _tensors(group):
    def exchange(own):
        total, highest = group.all_reduce(own), group.all_reduce(own, "max")
        return total, highest, group.sum_gradients(own), group.all_gather(own)

    for length in LENGTHS:
        rows = np.random.default_rng(length).integers(-99, 99, (group.size, length)).astype("f4")
        expected = rows.sum(0), rows.max(0), rows.sum(0), rows
        for function in (exchange, tf.function(exchange, autograph=False)):
            for found, wanted in zip(
                function(tf.constant(rows[group.rank])), expected, strict=True
            ):
                np.testing.assert_array_equal(found, wanted)


def _routed_rows(group):
    def of_rank(rank):
        generator = np.random.default_rng(rank)
        rows = (90_001, 0, 5)[rank % 3]  # the first goes through shared memory in pieces
        words = np.array([b"", b"a\0", "é".encode() * rank], object)
        texts = generator.integers(group.size, size=3), words
        return generator.integers(-1, group.size, rows), generator.random((rows, 7), "f4"), *texts

    def route(ranks, values, ranks_of_texts, texts):
        sent = send_rows(group, [Routed(ranks, [values]), Routed(ranks_of_texts, [texts])])
        joined = (rows_of_all(group, [values, texts], with_own=x) for x in (True, False))
        return tf.nest.flatten([sent, *joined])

    parts = list(zip(*map(of_rank, range(group.size)), strict=True))
    expected = []
    for ranks, rows in (parts[:2], parts[2:]):
        senders = np.repeat(np.arange(group.size), list(map(len, ranks)))
        is_own = np.concatenate(ranks) == group.rank
        expected += [senders[is_own], np.concatenate(rows)[is_own]]
    others = [[x[: len(x) * (n != group.rank)] for n, x in enumerate(own)] for own in parts[1::2]]
    expected += map(np.concatenate, [*parts[1::2], *others])
    for function in (route, tf.function(route, autograph=False)) * (group.size > 1):
        results = function(*map(tf.constant, of_rank(group.rank)))
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(found.numpy(), wanted)


def _values(group):
    ranks = np.arange(group.size)
    for length in (0, 4, 9):  # up to four values fit in the header
        own, whole = np.arange(length) - group.rank, np.arange(length) - ranks[:, None]
        np.testing.assert_equal(group.min_max(own, "compare"), (whole.min(0), whole.max(0)))
        np.testing.assert_equal(group.sum([own], "add"), [whole.sum(0)])
    last = group.size - 1
    assert group.broadcast(b"\0" * group.rank, "send", sender=last) == b"\0" * last
    assert group.gather_values("x" * group.rank, "gather") == ["x" * rank for rank in ranks]


def _mistakes(group):
    """A worker that fails or disagrees stops the others, and the group stays usable."""
    if group.rank != group.size - 1:
        with pytest.raises(Cancelled):
            group.sum([np.ones(5)], "add")
    group.end_command(succeeded=False)
    if group.size > 1:
        with pytest.raises(orcalike.ModelError, match="disagreed on what to exchange"):
            group.sum([np.ones(group.rank)], "add")
        group.end_command(succeeded=False)
    assert group.sum([1], "count") == [group.size]
