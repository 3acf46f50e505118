"""The collectives between nodes take a logarithmic number of rounds, for any number of nodes."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

from orcalike.collectives import rounds


@dataclass
class SimulatedLinks:
    """A message arrives one round after it was sent. Receiving an unsent one raises `KeyError`."""

    rank: int
    size: int
    messages: dict
    clock: int = 0

    def send(self, value, to):
        self.messages[self.rank, to] = value, self.clock + 1

    def receive(self, like, sender):
        value, arrival = self.messages[sender, self.rank]
        self.clock = max(self.clock, arrival)
        return value


def simulate(size, collective):
    """Returns each node's result, and the rounds until the last had it."""
    messages, results, clocks = {}, {}, []
    for _ in range(2 * size.bit_length() + 2):
        for rank in sorted(set(range(size)) - set(results)):
            with contextlib.suppress(KeyError):
                links = SimulatedLinks(rank, size, messages)
                results[rank] = collective(links)
                clocks.append(links.clock)
    return [results[rank] for rank in range(size)], max(clocks)


def test_a_reduction_over_2_to_400_nodes():
    def combine(a, b):
        return a[0] + b[0], hash((a[1], b[1]))  # which shows the order of all additions

    def reduce(links):
        return rounds.reduce_by_doubling((2**links.rank, links.rank), combine, links)

    for size in range(2, 401):
        results, count = simulate(size, reduce)
        assert results == [(2**size - 1, results[0][1])] * size
        assert count <= rounds.reduction_rounds(size) <= math.log2(size) + 2
        assert rounds.doubling_beats_ring(4 * 27_301, size) or size == 3
    assert rounds.reduction_rounds(8) == simulate(8, reduce)[1] == 3


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7, 8, 13, 33])
def test_a_gather(size):
    whole = np.arange(2 * size).reshape(size, 2)
    results, count = simulate(
        size, lambda x: rounds.gather_by_doubling(tf.constant(whole[x.rank]), x)
    )
    np.testing.assert_array_equal(results, [whole] * size)
    assert count == math.ceil(math.log2(size))


@pytest.mark.parametrize("size", [2, 3, 5, 8, 13])
def test_all_to_all_takes_the_rounds_and_the_links_of_a_gather(size):
    def swap(links):
        all_links.append(links)
        return rounds.all_to_all_by_doubling(tf.constant(whole[links.rank]), links)

    whole, all_links = np.arange(2 * size**2).reshape(size, size, 2), []
    results, count = simulate(size, swap)
    np.testing.assert_array_equal(results, whole.transpose(1, 0, 2))
    assert count == math.ceil(math.log2(size))
    distances = {(sender - to) % size for sender, to in all_links[0].messages}
    assert distances == {2**number for number in range(count)}


def test_a_large_tensor_goes_round_the_ring():
    assert not rounds.doubling_beats_ring(2**22, 8)
