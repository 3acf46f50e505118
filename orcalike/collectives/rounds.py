"""Who sends to whom in the collectives that take a logarithmic number of rounds.

A ring needs `2 * (size - 1)` messages, one after another, and for a small tensor their latency is
all that counts. These functions know nothing of how a message is sent.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from orcalike.utils.lazy_tf import Tensor, tf

T = TypeVar("T")

# What a link could have carried in the time that one message takes to arrive.
_LATENCY_BYTES = 2**18


class Links(Protocol):
    """One member's connections to the others."""

    rank: int
    size: int

    def send(self, value: Tensor, to: int) -> None: ...

    def receive(self, like: Tensor, sender: int) -> Tensor: ...


def reduction_rounds(size: int) -> int:
    doublings = size.bit_length() - 1
    return doublings + 2 * (size > 2**doublings)


def doubling_beats_ring(tensor_bytes: int, size: int) -> bool:
    """Each round of doubling carries the whole tensor, and each of a ring only a part."""
    doubling = reduction_rounds(size) * (_LATENCY_BYTES + tensor_bytes)
    return doubling <= 2 * (size - 1) * (_LATENCY_BYTES + tensor_bytes / size)


def reduce_by_doubling(value: T, combine: Callable[[T, T], T], links: Links) -> T:
    """Recursive doubling. Partners combine in the same order, so all get the same bits.

    The members beyond the largest power of two hand their value to a partner, and get the result.
    """
    rank = links.rank
    doublings = links.size.bit_length() - 1
    core = 2**doublings
    if rank >= core:
        links.send(value, rank - core)
        return links.receive(value, rank - core)
    has_extra = rank + core < links.size
    if has_extra:
        value = combine(value, links.receive(value, rank + core))
    for partner in (rank ^ 2**number for number in range(doublings)):
        links.send(value, partner)
        other = links.receive(value, partner)
        value = combine(value, other) if rank < partner else combine(other, value)
    if has_extra:
        links.send(value, rank + core)
    return value


def gather_by_doubling(vector: Tensor, links: Links) -> Tensor:
    """Bruck's algorithm, which sends no more bytes than a ring. Returns a row for each rank."""
    rank = links.rank
    size = links.size
    rows = vector[None]
    for distance in (2**number for number in range((size - 1).bit_length())):
        part = rows[: size - distance]
        links.send(part, (rank - distance) % size)
        rows = tf.concat([rows, links.receive(part, (rank + distance) % size)], 0)
    return tf.concat([rows[size - rank :], rows[: size - rank]], 0) if rank else rows


def all_to_all_by_doubling(matrix: Tensor, links: Links) -> Tensor:
    """Bruck's algorithm. It uses only the links of `gather_by_doubling`, which are open already.

    Row `n` goes to rank `n`. Each round moves the rows whose distance has that round's bit.
    """
    rank = links.rank
    size = links.size
    rows = tf.gather(matrix, [(rank - distance) % size for distance in range(size)])
    for bit in (2**number for number in range((size - 1).bit_length())):
        moving = [[distance] for distance in range(size) if distance & bit]
        part = tf.gather_nd(rows, moving)
        links.send(part, (rank - bit) % size)
        rows = tf.tensor_scatter_nd_update(rows, moving, links.receive(part, (rank + bit) % size))
    return tf.gather(rows, [(sender - rank) % size for sender in range(size)])
