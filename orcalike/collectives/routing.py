"""Sends rows of many tensors to chosen workers, with two collectives for all of them.

The first tells how long the messages are. Through shared memory, the second then copies each row
straight to its place. Other collectives need equal lengths, so the messages are packed and padded.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from orcalike.collectives import messages
from orcalike.collectives.communicator import COLLECTIVE, Communicator
from orcalike.collectives.messages import Message, Part
from orcalike.collectives.node import SharedMemoryCommunicator
from orcalike.collectives.shared_memory import SharedMemory
from orcalike.utils.lazy_tf import Tensor, tf

NOBODY = -1


class Routed(NamedTuple):
    """Tensors with the same number of rows, and a rank for each row."""

    ranks: Tensor
    tensors: list[Tensor]


class _Post(NamedTuple):
    """A message for each rank, or one for all, and the one that the worker has for itself."""

    sent: list[Message]
    kept: Message


class _Received(NamedTuple):
    """One part of all senders' messages, and how many of its rows are from each."""

    rows: np.ndarray
    counts: Sequence[int]


def send_rows(group: Communicator, outgoing: Sequence[Routed]) -> list[Routed]:
    """Each row goes to its rank, or to `NOBODY`. Returns what has come, with its senders.

    Rows arrive in the order of their senders, and each sender's in the order that they had.
    """
    widths = [len(one.tensors) for one in outgoing]

    def post(arrays: Sequence[np.ndarray]) -> _Post:
        by_rank: list[Message] = [[] for _ in range(group.size)]
        for ranks, *columns in _in_runs(arrays, [1 + width for width in widths]):
            order = np.argsort(ranks.astype(np.int16), kind="stable")
            ends = np.cumsum(np.bincount(ranks + 1, minlength=group.size + 1))
            for message, start, stop in zip(by_rank, ends, ends[1:], strict=False):
                message += [Part(column, order[start:stop]) for column in columns]
        kept = by_rank[group.rank]
        by_rank[group.rank] = _without_rows(kept)
        return _Post(by_rank, kept)

    def with_senders(received: list[_Received]) -> list[np.ndarray]:
        firsts = (own[0] for own in _in_runs(received, widths))
        senders = [np.repeat(np.arange(group.size), first.counts) for first in firsts]
        return [*senders, *(part.rows for part in received)]

    inputs = [x for one in outgoing for x in (tf.cast(one.ranks, tf.int64), *one.tensors)]
    tensors = [tensor for one in outgoing for tensor in one.tensors]
    likes = [tf.TensorSpec([None], tf.int64)] * len(outgoing) + tensors
    results = _exchanged(group, inputs, post, with_senders, likes, is_to_all=False)
    received = _in_runs(results[len(outgoing) :], widths)
    return [Routed(*parts) for parts in zip(results, received, strict=False)]


def rows_of_all(
    group: Communicator, tensors: Sequence[Tensor], *, with_own: bool = True
) -> list[Tensor]:
    """Joins the workers' rows of each tensor, in the order of the ranks."""

    def post(arrays: Sequence[np.ndarray]) -> _Post:
        message = list(map(Part, arrays))
        return _Post([message], message if with_own else _without_rows(message))

    def rows(received: list[_Received]) -> list[np.ndarray]:
        return [part.rows for part in received]

    return _exchanged(group, tensors, post, rows, tensors, is_to_all=True)


def _exchanged(
    group: Communicator,
    inputs: Sequence[Tensor],
    post: Callable[[Sequence[np.ndarray]], _Post],
    results: Callable[[list[_Received]], list[np.ndarray]],
    likes: Sequence[Any],
    *,
    is_to_all: bool,
) -> list[Tensor]:
    pending: dict[str, list[Any]] = {}  # of the running step, since each call needs the one before

    def measure(*arrays: np.ndarray) -> list[np.ndarray]:
        sent, pending["kept"] = post(arrays)
        pending["sent"] = [[part.as_numbers() for part in message] for message in sent]
        return [np.array([max(map(messages.words_for, pending["sent"]))])]

    def pack(longest: np.ndarray) -> list[np.ndarray]:
        return [messages.packed(pending.pop("sent"), int(longest[0]))]

    def unpack(matrix: np.ndarray) -> list[np.ndarray]:
        kept = pending.pop("kept")
        by_sender = [
            kept if rank == group.rank else messages.unpacked(words, kept)
            for rank, words in enumerate(matrix)
        ]
        return results(list(map(_joined, zip(*by_sender, strict=True))))

    if isinstance(group, SharedMemoryCommunicator):

        def directly(*arrays: np.ndarray) -> list[np.ndarray]:
            return results(_through(group.memory, post(arrays)))

        return group.in_turn(lambda: _call(directly, inputs, likes))
    (longest,) = _call(measure, inputs, [tf.TensorSpec([1], tf.int64)])
    longest = group.all_reduce(tf.ensure_shape(longest, [1]), "max")
    (words,) = _call(pack, [longest], [tf.TensorSpec([None, None], tf.int64)])
    received = group.all_gather(tf.reshape(words, [-1])) if is_to_all else group.all_to_all(words)
    return _call(unpack, [received], likes)


def _through(memory: SharedMemory, post: _Post) -> list[_Received]:
    sent = [[part.as_numbers().values() for part in message] for message in post.sent]
    own_lengths = np.array([len(array) for message in sent for array in message])
    lengths = memory.gather(own_lengths).reshape(memory.size, len(sent), -1)
    likes = [part.like_numbers() for part in post.kept]
    longest = int((lengths @ list(map(messages.row_bytes, likes))).max())
    counts = lengths[:, memory.rank % len(sent)]
    counts[memory.rank] = [0 if part.is_text else len(part) for part in post.kept]
    ends = np.cumsum(counts, axis=0)
    wholes = list(map(messages.new_rows, ends[-1].tolist(), likes))
    targets = [
        [whole[start:stop] for whole, start, stop in zip(wholes, starts, stops, strict=True)]
        for starts, stops in zip((ends - counts).tolist(), ends.tolist(), strict=True)
    ]
    memory.pass_on(sent, targets, longest)
    received = []
    for number, kept in enumerate(post.kept):
        if kept.is_text:
            own = (by_part[number] for by_part in targets)
            texts = [kept if n == memory.rank else kept.from_numbers(x) for n, x in enumerate(own)]
            received.append(_joined(texts))
        else:
            kept.copy_to(targets[memory.rank][number])
            received.append(_Received(wholes[number], counts[:, number].tolist()))
    return received


def _joined(parts: Sequence[Part]) -> _Received:
    return _Received(messages.joined(parts), list(map(len, parts)))


def _without_rows(message: Message) -> Message:
    return [Part(part.array[:0]) for part in message]


def _call(function: Callable[..., Any], inputs: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    results = tf.numpy_function(function, inputs, [x.dtype for x in likes], name=COLLECTIVE)
    results = tf.nest.flatten(results)
    return [tf.ensure_shape(x, [None, *y.shape[1:]]) for x, y in zip(results, likes, strict=True)]


def _in_runs(values: Sequence[Any], lengths: Sequence[int]) -> Iterator[list[Any]]:
    rest = iter(values)
    return (list(itertools.islice(rest, length)) for length in lengths)
