"""Moves a large state as bytes at offsets, apart from the pickle that describes it.

No process then needs a second whole copy, and each worker sends its share of a commit.
"""

import dataclasses
import io
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from orcalike.cluster.ray_session import fetch
from orcalike.distributed.communicator import Communicator
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Commit, CommitOutline, CommitPart
from orcalike.model.state import ModelState
from orcalike.utils.grouping import grouped_by_size

LARGE_BYTES = 16 * 2**20  # of variables; a smaller state travels inside a message
CHUNK_BYTES = 32 * 2**20  # Ray stores chunks of a quarter of this several times as slowly
_ALIGNMENT = 64

Piece = tuple[int, np.ndarray]  # an offset, and the bytes that belong there


def is_large(state: ModelState) -> bool:
    return state.nbytes >= LARGE_BYTES


class _Pickler(pickle.Pickler):
    """NumPy would put a type that it does not know, such as bfloat16, inside the pickle."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind == "V" and value.ndim:
            return np.ndarray.view, (value.view(np.uint8), value.dtype)
        return NotImplemented


def taken_apart(value: Any) -> tuple[bytes, list[np.ndarray]]:
    """Returns a pickle without the arrays' content, and views of that content as bytes."""
    output, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(output, protocol=5, buffer_callback=buffers.append).dump(value)
    return output.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def offsets_of(sizes: list[int]) -> list[int]:
    """Returns where each array starts, and then where the last one ends."""
    return [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


def pieces_of(buffers: list[np.ndarray], first: int = 0) -> Iterator[Piece]:
    offsets = offsets_of(list(map(len, buffers)))
    for offset, buffer in zip(offsets[first:], buffers[first:], strict=False):
        for start in range(0, len(buffer), CHUNK_BYTES):
            yield offset + start, buffer[start : start + CHUNK_BYTES]


def send_commit(commit: Commit, group: Communicator, driver: CoordinatorClient) -> None:
    """A collective. The variables must be equal on all workers, and all else is rank 0's."""
    assert commit.state is not None
    variables = commit.state.weights, commit.state.optimizer, commit.state.others
    _, common = taken_apart(variables)
    chunks = _in_chunks(pieces_of(common))[group.rank :: group.size]
    if group.rank == 0:
        pickled, buffers = taken_apart((variables, commit))  # so that `common` comes first
        chunks += _in_chunks(pieces_of(buffers, len(common)))
        driver.await_room()
    group.barrier("begin a commit")
    part = CommitPart(list(map(ray.put, chunks)))
    group.barrier("store a commit")  # or the driver would take a core from those that still copy
    driver.post(part)
    group.barrier("end a commit")
    if group.rank == 0:
        driver.post(CommitOutline(pickled, list(map(len, buffers))))


def with_fetched_variables(state: ModelState, driver: CoordinatorClient) -> ModelState:
    """Its arrays are in the node's object store, where all of the node's workers share them."""
    counts, *groups = (fetch(one, "the model") for one in driver.ask_for_variables())
    arrays = itertools.chain.from_iterable(groups)
    variables: dict[str, Any] = {
        name: list(itertools.islice(arrays, count)) for name, count in counts.items()
    }
    return dataclasses.replace(state, **variables)


def _in_chunks(pieces: Iterator[Piece]) -> list[tuple[Piece, ...]]:
    return list(grouped_by_size(pieces, CHUNK_BYTES, lambda piece: len(piece[1])))
