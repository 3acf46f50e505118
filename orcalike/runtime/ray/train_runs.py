"""The Ray Train runs of one worker group, and the node of each of their slots.

Ray Train replaces a dead worker in its slot, but it cannot add a slot to a living run, and a slot
stays on its node. A group therefore grows, or makes up for a lost node, by starting another run.
"""

import collections
import dataclasses
import itertools
import uuid
from collections.abc import Collection, Mapping

import ray

from orcalike.cluster.budget import WorkerPlan
from orcalike.runtime.ray.messages import Joined


class TrainRuns:
    """Starts the first run at once, wherever Ray finds room. A `room` counts workers by node."""

    def __init__(
        self, coordinator: "ray.actor.ActorHandle", plan: WorkerPlan, directory: str
    ) -> None:
        self.name = f"orcalike-{uuid.uuid4().hex}"
        self._coordinator = coordinator
        self._plan = plan
        self._directory = directory
        self._names = (f"{self.name}-{number:06d}" for number in itertools.count())
        self._node_of_slot: dict[tuple[str, int], str | None] = {}  # `None` until it is known
        self._launch(plan, [])

    @property
    def slots(self) -> int:
        return len(self._node_of_slot)

    def note(self, member: Joined) -> None:
        if member.slot in self._node_of_slot:
            self._node_of_slot = {**self._node_of_slot, member.slot: member.node_id}

    def reach(self, room: Mapping[str, int]) -> int:
        """How many workers the group can have on these nodes."""
        load = self._load()
        return sum(max(load[node], workers) for node, workers in room.items())

    def provide(self, plan: WorkerPlan, room: Mapping[str, int]) -> None:
        """Starts the workers and spares that are missing, as far as the nodes can hold them."""
        load = self._load()
        nodes = list[str]()
        for _ in range(min(plan.processes, self.reach(room)) - sum(load[node] for node in room)):
            nodes.append(min((x for x in room if load[x] < room[x]), key=load.__getitem__))
            load[nodes[-1]] += 1
        if nodes:
            more = dataclasses.replace(self._plan, count=len(nodes), spares=0)
            self._launch(more, nodes)

    def end_stranded(self, nodes: Collection[str]) -> None:
        """Ends each run that has no slot on these nodes, or Ray Train would start it again."""
        places = self._node_of_slot
        kept = {run for (run, _), node in places.items() if node is None or node in nodes}
        for run in {run for run, _ in places} - kept:
            self._coordinator.end_run.remote(run)
        self._node_of_slot = {slot: node for slot, node in places.items() if slot[0] in kept}

    def with_lost_node(self, nodes: Collection[str]) -> set[str]:
        places = self._node_of_slot.items()
        return {run for (run, _), node in places if node is not None and node not in nodes}

    def has_stalled(self, nodes: Collection[str], alive: Collection[Joined]) -> bool:
        """Whether a slot is empty in a run that waits for a lost node, and so fills no other."""
        places = self._node_of_slot.items()
        filled = {member.slot for member in alive}
        waiting = self.with_lost_node(nodes)
        return any(s[0] in waiting and node in nodes and s not in filled for s, node in places)

    def _load(self) -> collections.Counter[str | None]:
        return collections.Counter(self._node_of_slot.values())

    def _launch(self, plan: WorkerPlan, nodes: list[str]) -> None:
        name = next(self._names)
        new = {(name, n): nodes[n] if nodes else None for n in range(plan.processes)}
        self._node_of_slot = {**self._node_of_slot, **new}  # not in place: other threads read it
        self._coordinator.launch.remote(name, plan, nodes, self._directory)
