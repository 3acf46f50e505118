"""How many workers an estimator gets from the nodes that are up."""

import time
import uuid

from orcalike.cluster import budget
from orcalike.cluster.ray import autoscaling
from orcalike.cluster.ray.nodes import live_nodes, live_nodes_by_id
from orcalike.errors import ClusterError
from orcalike.reporting.progress import tell_user
from orcalike.utils.checks import counted
from orcalike.utils.timeouts import START_TIMEOUT, timeout

_POLL_S = 1
_ASK_EVERY_S = autoscaling.REQUEST_LASTS_S / 4


class Scaling:
    """Compares a request for workers with the nodes, and asks an autoscaler for more."""

    def __init__(self, request: budget.WorkerRequest) -> None:
        self.request = request
        self._name = f"orcalike-{uuid.uuid4().hex}"
        self._asked: float | None = None

    def plan(self) -> budget.WorkerPlan | None:
        """`None` where the nodes cannot hold enough workers."""
        return budget.plan_workers(self.request, live_nodes())

    def expected_workers(self) -> int:
        """Refuses a request that the cluster can never meet."""
        request = self.request
        nodes = live_nodes()
        has_room = budget.room_for(request, nodes) >= request.least + request.spares
        if not has_room and not autoscaling.autoscaler_present():
            raise ClusterError(budget.refusal(request, nodes))
        plan = budget.plan_workers(request, nodes)
        return request.least if plan is None else plan.count

    def groups_at_once(self, wanted: int | None) -> int:
        """Of a search's trials. One without room would wait for ever for workers that stay warm."""
        self.expected_workers()
        nodes = live_nodes()
        plan = budget.plan_workers(self.request, nodes)
        if plan is None:
            return wanted or 1
        if wanted is not None and autoscaling.autoscaler_present():
            return wanted
        limit = wanted or budget.groups_with_own_cores(plan, nodes)
        return min(limit, budget.groups_that_fit(plan, nodes))

    def await_plan(self) -> budget.WorkerPlan:
        """Waits for nodes, from the autoscaler or in place of one that was lost."""
        deadline = time.monotonic() + timeout(START_TIMEOUT)
        plan = self.plan()
        if plan is None:
            source = "the autoscaler" if autoscaling.autoscaler_present() else "a node to join"
            tell_user(
                f"Waiting up to {timeout(START_TIMEOUT):.0f} s for {source}: the cluster has room "
                f"for {budget.room_for(self.request, live_nodes())} of "
                f"{counted(self.request.least, 'worker')}"
            )
        while plan is None:
            if time.monotonic() > deadline:
                self.withdraw()
                raise ClusterError(
                    f"{budget.refusal(self.request, live_nodes())} No node came in "
                    f"{timeout(START_TIMEOUT):.0f} s; set {START_TIMEOUT} to wait longer."
                )
            self._ask()
            time.sleep(_POLL_S)
            plan = self.plan()
        return plan

    def ask_for_more(self, plan: budget.WorkerPlan) -> None:
        """Call often: keeps an autoscaler informed while the nodes hold fewer than are wanted."""
        if plan.processes < (self.request.count or 0) + self.request.spares:
            self._ask()

    def room_by_node(self, plan: budget.WorkerPlan) -> dict[str, int]:
        """How many workers of a group that was started with this plan each node can hold."""
        nodes = live_nodes_by_id().items()
        return {name: budget.room_on(node, self.request, plan) for name, node in nodes}

    def withdraw(self) -> None:
        if self._asked is not None:
            self._asked = None
            autoscaling.withdraw(self._name)

    def _ask(self) -> None:
        due = self._asked is None or time.monotonic() - self._asked > _ASK_EVERY_S
        if due and autoscaling.autoscaler_present():
            self._asked = time.monotonic()
            autoscaling.ask_for(self._name, budget.demand(self.request))
