"""Keeps worker groups warm, and shares them between estimators."""

import threading
import weakref
from collections.abc import Callable

from orcalike.cluster import budget
from orcalike.cluster.context import Context
from orcalike.cluster.ray.nodes import live_nodes
from orcalike.runtime.ray.blocks import RayBlocks
from orcalike.runtime.ray.group import WorkerGroup

_of_context: dict[Context, "WarmGroups"] = {}
_lock = threading.RLock()


def warm_groups_of(context: Context) -> "WarmGroups":
    with _lock:
        if context not in _of_context:
            _of_context[context] = WarmGroups(context)
            context.on_shutdown(lambda: _of_context.pop(context).close())
        return _of_context[context]


class WarmGroups:
    """One context's groups. Workers hold nothing that the driver lacks, so idle ones may close."""

    def __init__(self, context: Context) -> None:
        self.blocks = RayBlocks(context)
        self._context = context
        self._groups: list[WorkerGroup] = []  # the one that was used last comes last
        self._group_of_user: weakref.WeakKeyDictionary[object, WorkerGroup] = (
            weakref.WeakKeyDictionary()
        )

    def acquire(
        self,
        plan: budget.WorkerPlan,
        legacy_keras: bool,
        user: object,
        serves: Callable[[WorkerGroup], bool],
    ) -> WorkerGroup:
        """Returns the user's group if that still `serves`, or else one with this plan."""
        with _lock:
            group = self._group_of_user.get(user)
            if group is None or group.closed or not serves(group):
                self.release(user)
                group = self._group_with(plan, legacy_keras, serves)
            self._groups = [one for one in self._groups if not one.closed and one is not group]
            self._groups.append(group)
            self._group_of_user[user] = group
        group.turns.refuse_nested_call()
        return group

    def release(self, user: object) -> None:
        """Closes the user's group, unless another user has it too."""
        with _lock:
            group = self._group_of_user.pop(user, None)
            if group is not None and group not in self._group_of_user.values():
                group.close()

    def close(self, *, wait: bool = False) -> None:
        """A group's resources stay taken if this process ends before the group has closed."""
        for group in self._groups:
            group.close(wait=wait)

    def make_room(self, plan: budget.WorkerPlan, groups: int = 1) -> None:
        """Closes idle groups, the one unused for longest first, until so many new ones fit."""
        capacity = budget.capacity(live_nodes())
        for candidate in list(self._groups):
            held = [(one.runs.slots, one.plan) for one in self._groups if not one.closed]
            held.append((groups * plan.processes, plan))
            if all(
                sum(count * p.resources.get(name, 0) for count, p in held) <= capacity.get(name, 0)
                for name in plan.resources
            ):
                return
            if candidate.is_idle:
                candidate.close()

    def _group_with(
        self, plan: budget.WorkerPlan, legacy_keras: bool, serves: Callable[[WorkerGroup], bool]
    ) -> WorkerGroup:
        for group in self._groups:
            if not group.closed and (group.plan, group.legacy_keras) == (plan, legacy_keras):
                if serves(group):
                    return group
                if group.is_idle:  # or another thread's call is using it
                    group.close()
        self.make_room(plan)
        return WorkerGroup(self._context, plan, legacy_keras)
