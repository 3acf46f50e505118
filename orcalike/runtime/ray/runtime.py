"""An estimator's way to a group of Ray Train workers that fits the nodes which are up."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orcalike.cluster.budget import WorkerRequest
from orcalike.cluster.context import init
from orcalike.cluster.ray.nodes import live_node_ids
from orcalike.data.blocks import BlockStore
from orcalike.patches.ray import draining_node_ids
from orcalike.protocol.commands import Command
from orcalike.reporting.progress import tell_user
from orcalike.runtime.base import Dispatch, Lease, Runtime
from orcalike.runtime.ray.execution import Execution
from orcalike.runtime.ray.group import Need, WorkerGroup
from orcalike.runtime.ray.members import seconds_between_checks
from orcalike.runtime.ray.scaling import Scaling
from orcalike.runtime.ray.warm_groups import WarmGroups, warm_groups_of
from orcalike.utils.phases import phase


class RayRuntime(Runtime):
    """Starts Ray whenever it is needed and nobody has."""

    def __init__(self, request: WorkerRequest, *, legacy_keras: bool) -> None:
        self._scaling = Scaling(request)
        self._legacy_keras = legacy_keras
        self._groups: WarmGroups | None = None

    def blocks(self) -> BlockStore:
        return warm_groups_of(init()).blocks

    def expected_workers(self) -> int:
        init()
        return self._scaling.expected_workers()

    def lease(self, *, is_recovering: bool = False) -> "RayLease":
        """A call that is recovering keeps its survivors, even if they were for other nodes."""
        scaling = self._scaling
        self._groups = warm_groups_of(init())
        plan = scaling.await_plan()
        least = (is_recovering and scaling.request.min_count) or plan.count

        def need_of(group: WorkerGroup) -> Need:
            return Need(plan, least, scaling.room_by_node(group.plan))

        def serves(group: WorkerGroup) -> bool:
            is_fit = is_recovering or plan.has_workers_like(group.plan)
            return is_fit and group.can_meet(need_of(group))

        group = self._groups.acquire(plan, self._legacy_keras, self, serves)
        return RayLease(plan.count, group, need_of(group), scaling)

    def start_early(self) -> None:
        if self._scaling.plan() is not None:
            self.lease()

    def end_call(self) -> None:
        self._scaling.withdraw()

    def release(self) -> None:
        if self._groups is not None:
            self._groups.release(self)


@dataclass
class RayLease(Lease):
    """It pauses a fit for a node that is about to go, and for room for more workers."""

    planned: int
    group: WorkerGroup
    _need: Need
    _scaling: Scaling
    _next_check: float = 0.0
    _announced: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[list[str] | None]:
        def nodes_are_unchanged() -> bool:
            """A worker's connection breaks at once, but Ray needs seconds to give its node up."""
            return live_node_ids() == self._need.room.keys()

        with self.group.reserved():
            with phase("waiting for the workers to start"):
                has_formed = self.group.await_workers(self._need, nodes_are_unchanged)
            yield [one.node for one in self.group.members.seated] if has_formed else None

    def run(self, dispatch: Dispatch) -> list[Any]:
        wants_pause = dispatch.wants_pause

        def pauses() -> bool:
            return wants_pause is not None and (wants_pause() or self._nodes_call_for_pause())

        return Execution(self.group, dispatch.command, dispatch.state).run(
            dispatch.on_event, pauses
        )

    def offer(self, command: Command) -> None:
        self.group.offer(command)

    def has_survivor(self) -> bool:
        members = self.group.members
        return any(one.id in members.alive for one in members.seated)

    def _nodes_call_for_pause(self) -> bool:
        """Call it often. It also starts the workers and spares for which there is new room."""
        group = self.group
        scaling = self._scaling
        if time.monotonic() < self._next_check:
            return False
        self._next_check = time.monotonic() + seconds_between_checks(group.size)
        draining = draining_node_ids()
        leaving = {one.node for one in group.members.seated if one.node_id in draining}
        new = sorted(leaving - self._announced)
        if new:
            tell_user(f"Committing, because {' and '.join(new)} will leave the cluster")
        self._announced |= leaving
        is_elastic = scaling.request.min_count is not None
        plan = scaling.plan() if is_elastic or scaling.request.spares else None
        if leaving or plan is None:
            return bool(leaving)
        scaling.ask_for_more(plan)
        room = scaling.room_by_node(group.plan)
        group.runs.provide(plan, room)
        return is_elastic and min(len(group.members.on_nodes(room)), plan.count) > group.size
