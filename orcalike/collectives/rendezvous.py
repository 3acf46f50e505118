"""Gives each worker its rank, and connects it to its node's workers and to the other nodes.

The driver runs `arrange` whenever the group forms, which calls the functions below it on the
workers. Each worker then connects when it takes its next command.
"""

import itertools
import json
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from orcalike.cluster.budget import Compression
from orcalike.collectives import ports, shared_memory
from orcalike.collectives.communicator import Communicator, SingleProcessCommunicator
from orcalike.collectives.node import HierarchicalCommunicator, SharedMemoryCommunicator
from orcalike.collectives.shared_memory import Invitation, SharedMemory
from orcalike.collectives.strategy import StrategyCommunicator
from orcalike.errors import ClusterError
from orcalike.patches import tensorflow as tf_runtime
from orcalike.patches.tensorflow import close_port, configure
from orcalike.utils.checks import format_bytes
from orcalike.utils.environment import environment
from orcalike.utils.timeouts import CONNECT_TIMEOUT, timeout

# Calls a function on some workers at once. It gets their arguments, by the number of each worker.
CallWorkers = Callable[[Callable[..., Any], dict[int, tuple[Any, ...]]], dict[int, Any]]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The workers of one formation. Those that cannot share memory count as nodes of their own."""

    formation: str
    workers: list[int]  # their numbers in `arrange`, by rank
    addresses: list[str]  # for TensorFlow, by rank
    node_sizes: list[int]
    notice: str | None = None  # for the user

    @property
    def firsts(self) -> list[int]:
        """The rank of each node's first worker."""
        return [0, *itertools.accumulate(self.node_sizes[:-1])]


@dataclass(frozen=True)
class Seat:
    """One worker's place in a formation."""

    rank: int
    layout: Layout
    memory: SharedMemory | None

    @property
    def uses_strategy(self) -> bool:
        return len(self.layout.firsts) > 1 and self.rank in self.layout.firsts


class ThisWorker:
    """What `arrange` leaves in a worker's process."""

    seat: Seat
    invited: SharedMemory | None = None
    communicator: Communicator | None = None
    is_connecting = False


this_worker = ThisWorker()


def arrange(places: Sequence[tuple[str, str]], call: CallWorkers, *, share_memory: bool) -> Layout:
    """`places` gives each worker's node and address. On one node, the ranks follow their order."""
    by_node: dict[str, list[int]] = {}
    for worker, (node_id, _) in enumerate(places):
        by_node.setdefault(node_id, []).append(worker)
    # The fullest first, so that sums keep their order when the nodes come back in another.
    nodes = sorted(by_node.values(), key=len, reverse=True)
    sharing = [node for node in nodes if share_memory and len(node) > 1]
    errors = _share_memory(sharing, call)
    sizes = []
    notice = None
    for node in nodes:
        error = next((errors[worker] for worker in node if worker in errors), None)
        sizes += [len(node)] if node in sharing and error is None else [1] * len(node)
        if error is not None:
            notice = _fallback_notice(ports.host_of(places[node[0]][1]), len(node), error)
    order = list(itertools.chain(*nodes))
    addresses = [places[worker][1] for worker in order]
    layout = Layout(
        formation=uuid.uuid4().hex,
        workers=order,
        addresses=addresses,
        node_sizes=sizes,
        notice=notice,
    )
    firsts = [order[rank] for rank in layout.firsts]
    failures = _try_ports({worker: places[worker][1] for worker in firsts}, call)
    # Before any error, because this call shows if a worker has died, and not been walled off.
    call(_take_seat, {worker: (rank, layout) for rank, worker in enumerate(order)})
    for worker, failure in failures.items():
        raise ClusterError(
            f"The worker on {ports.host_of(places[worker][1])} cannot connect to the one at "
            f"{failure}. Each listens on a random TCP port while the group forms, so let the "
            f"firewall pass all ports between the nodes. To wait longer, set {CONNECT_TIMEOUT}."
        )
    return layout


def _try_ports(addresses: dict[int, str], call: CallWorkers) -> dict[int, str]:
    """Each worker tries the first one's and the next one's. Returns what has failed, by worker."""
    if len(addresses) < 2:
        return {}
    every = list(addresses.values())
    limit = timeout(CONNECT_TIMEOUT)
    call(ports.listen, dict.fromkeys(addresses, (len(every),)))
    following = dict(zip(addresses, every[1:] + every[:1], strict=True))
    targets = {worker: ([every[0], address], limit) for worker, address in following.items()}
    answers = call(ports.first_failure, targets)
    return {worker: failure for worker, failure in answers.items() if failure is not None}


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


def reserve_address(host: str) -> str | None:
    """Returns `None` on a worker that must be replaced.

    Such a one still waits for the members of an earlier formation, or has been in too many.
    """
    if this_worker.is_connecting or tf_runtime.is_worn_out():
        return None
    return ports.reserve(host)


def abort() -> bool:
    """Ends the collective that this worker is in. Nothing ends its wait to connect: then False."""
    communicator = this_worker.communicator
    if communicator is not None:
        communicator.abort()
    return not this_worker.is_connecting


def _invite(rank: int, size: int) -> Invitation | OSError:
    try:
        this_worker.invited = SharedMemory(rank, size)
    except OSError as error:
        return error
    return this_worker.invited.invitation


def _join(invitations: list[Invitation]) -> OSError | None:
    assert this_worker.invited is not None
    try:
        this_worker.invited.join(invitations)
    except OSError as error:
        return error
    return None


def _take_seat(rank: int, layout: Layout) -> None:
    ports.stop_listening()
    size_of_node = [size for size in layout.node_sizes for _ in range(size)][rank]
    memory = this_worker.invited
    this_worker.invited = None
    this_worker.seat = Seat(rank, layout, memory if size_of_node > 1 else None)
    os.environ["TF_CONFIG"] = _tf_config(layout.addresses, rank)  # for user code that reads it


def _tf_config(addresses: list[str], index: int) -> str:
    task = {"type": "worker", "index": index}
    return json.dumps({"cluster": {"worker": addresses}, "task": task})


def connect(seat: Seat, node: str, *, has_gpu: bool, compression: Compression) -> Communicator:
    """For a seat that uses the strategy, call it before any other TensorFlow operation."""
    sizes = seat.layout.node_sizes
    addresses = seat.layout.addresses
    firsts = seat.layout.firsts
    between = inside = None
    if seat.uses_strategy:
        index = firsts.index(seat.rank)
        configure()
        try:
            with environment(TF_CONFIG=_tf_config([addresses[first] for first in firsts], index)):
                between = StrategyCommunicator(
                    index, len(sizes), node, has_gpu=has_gpu, compression=compression
                )
            between.open_all_links()
        finally:
            close_port(ports.port_of(addresses[seat.rank]))
    if seat.memory is not None:
        inside = SharedMemoryCommunicator(seat.memory, node)
    if 1 < len(sizes) < len(addresses):
        return HierarchicalCommunicator(seat.rank, sizes, inside, between)
    return inside or between or SingleProcessCommunicator(node, has_gpu=has_gpu)
