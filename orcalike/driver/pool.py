"""Keeps worker groups warm, and shares them between estimators."""

import collections
import threading
import weakref

from orcalike.cluster import budget, ray_session
from orcalike.cluster.context import Context
from orcalike.driver.worker_group import WorkerGroup

_pools: "weakref.WeakKeyDictionary[Context, WorkerPool]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def pool_of(context: Context) -> "WorkerPool":
    with _lock:
        if context not in _pools:
            _pools[context] = WorkerPool()
            context.on_shutdown(_pools[context].close)
        return _pools[context]


class WorkerPool:
    """Workers hold nothing that the driver lacks, so an idle group can be closed at any time."""

    def __init__(self) -> None:
        self._groups: collections.OrderedDict[str, WorkerGroup] = collections.OrderedDict()
        self._users: dict[str, weakref.WeakSet[object]] = collections.defaultdict(weakref.WeakSet)

    def acquire(
        self, context: Context, plan: budget.WorkerPlan, legacy_keras: bool, user: object
    ) -> WorkerGroup:
        """Returns at once; a new group starts in the background."""
        key = repr((plan, legacy_keras))
        with _lock:
            if key not in self._groups or self._groups[key].closed:
                self.make_room(plan)
                self._groups[key] = WorkerGroup(context, plan, legacy_keras)
            self._groups.move_to_end(key)
            self._users[key].add(user)
            return self._groups[key]

    def release(self, user: object) -> None:
        """Closes the groups that only this user still uses."""
        with _lock:
            for key, users in self._users.items():
                if user in users:
                    users.discard(user)
                    if not users:
                        self._groups[key].close()

    def close(self) -> None:
        for group in self._groups.values():
            group.close()

    def close_and_wait(self) -> None:
        self.close()
        for group in self._groups.values():
            group.await_closed()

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
            if not candidate.lock.locked():
                candidate.close()
