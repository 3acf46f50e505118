"""An estimator's way to its cluster and to its worker group."""

from orcalike.cluster.budget import WorkerRequest
from orcalike.cluster.context import init
from orcalike.distributed.fit_plan import CheckMode
from orcalike.driver.pool import WorkerPool, pool_of
from orcalike.driver.scaling import Scaling
from orcalike.driver.worker_group import Need, WorkerGroup
from orcalike.model.keras_api import legacy_keras_chosen


class Workers:
    """The workers that one estimator asks for. Nothing starts before a call needs them.

    Attributes:
        count: How many the estimator had at its last call, or expects to get.
        max_failures: How many losses one call survives.
        commit_seconds: How often they commit their state to the driver inside an epoch.
        check: What they do if the self-check finds a difference.
    """

    def __init__(
        self, request: WorkerRequest, max_failures: int, commit_seconds: float, check: CheckMode
    ) -> None:
        self.check = check
        self.scaling, self.max_failures = Scaling(request), max_failures
        self.count, self.commit_seconds = request.least, commit_seconds
        self._legacy_keras = legacy_keras_chosen()
        self._pool: WorkerPool | None = None

    def connect(self) -> WorkerPool:
        """Starts Ray if nobody has, and refuses a request that the cluster can never meet."""
        pool = pool_of(init())
        if self._pool is None:
            self.count = self.scaling.expected_workers()
        self._pool = pool
        return pool

    def start_early(self) -> None:
        if self.scaling.plan() is not None:  # or `acquire` would wait for nodes
            self.acquire()

    def acquire(self, *, is_recovering: bool = False) -> tuple[WorkerGroup, Need]:
        """Returns a group that fits the nodes that are up. A new one starts in the background.

        A call that is recovering keeps its survivors, even if they were planned for other nodes.
        """
        pool, plan = self.connect(), self.scaling.await_plan()

        def need_of(group: WorkerGroup) -> Need:
            least = self.scaling.request.min_count if is_recovering else None
            return Need(plan, least or plan.count, self.scaling.room_by_node(group.plan))

        def serves(group: WorkerGroup) -> bool:
            is_fit = is_recovering or plan.has_workers_like(group.plan)
            return is_fit and group.can_meet(need_of(group))

        group = pool.acquire(plan, self._legacy_keras, self, serves)
        if not is_recovering:
            self.count = plan.count
        return group, need_of(group)

    def release(self) -> None:
        if self._pool is not None:
            self._pool.release(self)
