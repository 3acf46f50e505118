"""Keeps worker groups warm, and shares them between estimators."""

import threading
import weakref

from orcalike.cluster import budget, ray_session
from orcalike.cluster.context import Context
from orcalike.driver.worker_group import WorkerGroup

_pools: dict[Context, "WorkerPool"] = {}
_lock = threading.RLock()


def pool_of(context: Context) -> "WorkerPool":
    with _lock:
        if context not in _pools:
            _pools[context] = WorkerPool(context)
            context.on_shutdown(lambda: _pools.pop(context).close())
        return _pools[context]


class WorkerPool:
    """One context's groups. Workers hold nothing that the driver lacks, so idle ones may close."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._groups: dict[str, WorkerGroup] = {}  # the one that was used last comes last
        self._key_of_user: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

    def acquire(self, plan: budget.WorkerPlan, legacy_keras: bool, user: object) -> WorkerGroup:
        key = repr((plan, legacy_keras))
        with _lock:
            if self._key_of_user.get(user) != key:
                self.release(user)
            if (group := self._groups.pop(key, None)) is None or group.closed:
                self.make_room(plan)
                group = WorkerGroup(self._context, plan, legacy_keras)
            self._groups[key], self._key_of_user[user] = group, key
        group.refuse_nested_call()
        return group

    def release(self, user: object) -> None:
        """Closes the user's group, unless another user has it too."""
        with _lock:
            key = self._key_of_user.pop(user, None)
            if key in self._groups and key not in self._key_of_user.values():
                self._groups[key].close()

    def close(self, *, wait: bool = False) -> None:
        """A group's resources stay taken if this process ends before the group has closed."""
        for group in self._groups.values():
            group.close(wait=wait)

    def make_room(self, plan: budget.WorkerPlan, groups: int = 1) -> None:
        """Closes idle groups, the one unused for longest first, until so many new ones fit."""
        capacity = budget.capacity(ray_session.live_nodes())
        for candidate in list(self._groups.values()):
            plans = [plan] * groups + [one.plan for one in self._groups.values() if not one.closed]
            if all(
                sum(p.count * p.resources.get(name, 0) for p in plans) <= capacity.get(name, 0)
                for name in plan.resources
            ):
                return
            if candidate.is_idle:
                candidate.close()
