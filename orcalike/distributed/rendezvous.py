"""Gives each worker its rank, and connects it to its node's workers and to the other nodes.

Ray Train's controller runs `arrange`, which calls the functions below it on the workers. Each
worker then calls `connect`.
"""

import itertools
import json
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from orcalike.cluster.budget import Compression
from orcalike.cluster.ray_session import environment
from orcalike.distributed import shared_memory
from orcalike.distributed.communicator import Communicator, SingleProcessCommunicator
from orcalike.distributed.node import HierarchicalCommunicator, SharedMemoryCommunicator
from orcalike.distributed.shared_memory import Invitation, SharedMemory
from orcalike.distributed.strategy import StrategyCommunicator
from orcalike.utils.checks import format_bytes

# Calls a function on some workers at once. It gets their arguments, by the number of each worker.
CallWorkers = Callable[[Callable[..., Any], dict[int, tuple[Any, ...]]], dict[int, Any]]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The workers of one attempt. Those that cannot share memory count as nodes of their own."""

    attempt: str
    addresses: list[str]  # for TensorFlow, by rank
    node_sizes: list[int]
    notice: str | None = None  # for the user


@dataclass
class Seat:
    """What `arrange` has left in a worker's process."""

    memory: SharedMemory | None = None
    rank: int = field(init=False)
    layout: Layout = field(init=False)


seat = Seat()


def arrange(places: Sequence[tuple[str, str]], call: CallWorkers, *, share_memory: bool) -> None:
    """`places` gives each worker's node and address."""
    by_node: dict[str, list[int]] = {}
    for worker, (node_id, _) in enumerate(places):
        by_node.setdefault(node_id, []).append(worker)
    # The fullest first, so that sums keep their order when the nodes come back in another.
    nodes = sorted(by_node.values(), key=len, reverse=True)
    sharing = [node for node in nodes if share_memory and len(node) > 1]
    errors = _share_memory(sharing, call)
    sizes, notice = [], None
    for node in nodes:
        error = next((errors[worker] for worker in node if worker in errors), None)
        sizes += [len(node)] if node in sharing and error is None else [1] * len(node)
        if error is not None:
            notice = _fallback_notice(places[node[0]][1].rpartition(":")[0], len(node), error)
    order = list(itertools.chain(*nodes))
    addresses = [places[worker][1] for worker in order]
    layout = Layout(attempt=uuid.uuid4().hex, addresses=addresses, node_sizes=sizes, notice=notice)
    call(_take_seat, {worker: (rank, layout) for rank, worker in enumerate(order)})


def _share_memory(nodes: list[list[int]], call: CallWorkers) -> dict[int, OSError]:
    """Returns the errors of the workers that could not."""
    roles = {worker: (rank, len(node)) for node in nodes for rank, worker in enumerate(node)}
    answers = call(_invite, roles)
    invited = [node for node in nodes if all(isinstance(answers[n], Invitation) for n in node)]
    answers |= call(_join, {one: ([answers[n] for n in node],) for node in invited for one in node})
    return {worker: answer for worker, answer in answers.items() if isinstance(answer, OSError)}


def _fallback_notice(host: str, workers: int, error: OSError) -> str:
    needed = format_bytes(shared_memory.bytes_needed(workers))
    return (
        f"The workers on {host} cannot share memory ({error}), so they exchange gradients through "
        f"the network, which is slower. They need {needed} free in {shared_memory.DIRECTORY}; in "
        'Docker, raise `--shm-size`. `communication="strategy"` avoids this warning.'
    )


def _invite(rank: int, size: int) -> Invitation | OSError:
    try:
        seat.memory = SharedMemory(rank, size)
    except OSError as error:
        return error
    return seat.memory.invitation


def _join(invitations: list[Invitation]) -> OSError | None:
    assert seat.memory is not None
    try:
        seat.memory.join(invitations)
    except OSError as error:
        return error
    return None


def _take_seat(rank: int, layout: Layout) -> None:
    seat.rank, seat.layout = rank, layout
    os.environ["TF_CONFIG"] = _tf_config(layout.addresses, rank)  # for user code that reads it


def _tf_config(addresses: list[str], index: int) -> str:
    task = {"type": "worker", "index": index}
    return json.dumps({"cluster": {"worker": addresses}, "task": task})


def connect(node: str, *, has_gpu: bool, compression: Compression) -> Communicator:
    """Call it before any other TensorFlow operation."""
    rank, sizes, addresses = seat.rank, seat.layout.node_sizes, seat.layout.addresses
    firsts = [0, *itertools.accumulate(sizes[:-1])]
    between = inside = None
    if len(sizes) > 1 and rank in firsts:
        index = firsts.index(rank)
        with environment(TF_CONFIG=_tf_config([addresses[first] for first in firsts], index)):
            between = StrategyCommunicator(
                index, len(sizes), node, has_gpu=has_gpu, compression=compression
            )
    if rank in firsts and sizes[firsts.index(rank)] == 1:
        seat.memory = None
    if seat.memory is not None:
        inside = SharedMemoryCommunicator(seat.memory, node)
    if 1 < len(sizes) < len(addresses):
        return HierarchicalCommunicator(rank, sizes, inside, between)
    return inside or between or SingleProcessCommunicator(node, has_gpu=has_gpu)
