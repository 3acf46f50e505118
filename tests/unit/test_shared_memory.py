"""The collectives inside a node, on real shared memory, with threads as its members."""

import functools
import os
import threading

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import sharing_memory

import orcalike
from orcalike.collectives.communicator import PeerLost
from orcalike.collectives.shared_memory import SLOT_BYTES, OpenFile

LENGTHS = st.integers(1, 40) | st.integers(SLOT_BYTES // 8 - 2, SLOT_BYTES // 2)


@settings(max_examples=20)
@given(st.integers(2, 9), LENGTHS, st.sampled_from(["float32", "float64", "int64"]))
@example(9, SLOT_BYTES // 4 + 1, "float32")
def test_every_member_gets_the_bits_of_a_sum_in_the_order_of_the_ranks(size, length, dtype):
    rows = (np.random.default_rng(length).normal(size=(size, length)) * 1e3).astype(dtype)

    def exchange(group):
        own = rows[group.rank]
        reduced = group.all_reduce(own), group.all_reduce(own, "max")
        return *reduced, group.all_gather(own), group.from_first(own)

    expected = functools.reduce(np.add, rows), rows.max(0), rows, rows[0]
    for found in sharing_memory(size, exchange):
        assert [part.tobytes() for part in found] == [part.tobytes() for part in expected]


def test_a_fast_member_never_overwrites_what_a_slow_one_reads():
    def exchange(group):
        return [group.all_reduce(np.full(5000, turn + group.rank)).max() for turn in range(300)]

    assert sharing_memory(4, exchange) == [[4 * turn + 6 for turn in range(300)]] * 4


def test_collectives_keep_their_order_around_a_branch():
    def exchange(group):
        flag = tf.Variable(True)

        @tf.function(autograph=False)
        def both(x):
            slow = tf.reduce_max(tf.sort(tf.random.uniform([1 + 10**6 * group.rank]))) * 0 + x
            first = tf.cond(
                flag, lambda: group.all_reduce(slow * tf.cast(flag, x.dtype)), lambda: x
            )
            return first, group.all_reduce(100 * x)

        return [float(total) for total in both(tf.constant(1.0))]

    assert sharing_memory(2, exchange) == [[2, 200]] * 2


def test_tensors_of_different_sizes_give_no_member_a_result():
    def exchange(group):
        with pytest.raises(orcalike.OrcalikeError) as caught, group.running_collectives("summing"):
            group.all_reduce(np.ones(3 + (group.rank == 2)))
        return type(caught.value)

    errors = set(sharing_memory(6, exchange))
    assert orcalike.ModelError in errors <= {orcalike.ModelError, PeerLost}


def test_a_wait_has_a_limit_and_ends_the_others_too():
    has_given_up = threading.Event()

    def exchange(group):
        group.timeout = 0.3 if group.rank == 0 else 60
        if group.rank == 2:
            assert has_given_up.wait(60)
        with pytest.raises(orcalike.ClusterError) as caught:
            group.barrier("meet")
            group.barrier("meet")  # the late one may find that all had come to the first
        has_given_up.set()
        return str(caught.value)

    first, *others = sharing_memory(3, exchange)
    assert "gave up after 0 s of waiting for the other workers to meet" in first
    assert others == ["Another worker on this node has died or given up."] * 2


def test_another_processs_file_of_the_same_number_is_never_opened(tmp_path):
    with (tmp_path / "meant").open("wb") as meant, (tmp_path / "other").open("wb") as other:
        known = OpenFile.of(meant)
        os.dup2(other.fileno(), meant.fileno())
        with pytest.raises(OSError, match="do not see each other's processes"):
            known.open("r+b")
