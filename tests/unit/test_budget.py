import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from orcalike import ClusterError
from orcalike.cluster.budget import WorkerRequest, local_resources, plan_workers


@given(st.lists(st.integers(1, 64), min_size=1, max_size=8), st.integers(1, 40))
def test_workers_always_leave_each_node_a_cpu_for_tasks(cpus, count):
    assume(count <= sum(cpus))
    plan = plan_workers(WorkerRequest(count=count), [{"CPU": n} for n in cpus], can_grow=False)
    on_one_node = -(-plan.count // len(cpus)) * plan.resources["CPU"]
    assert min(cpus) - on_one_node >= 1 - 1e-9
    assert any(plan.resources.values())


def test_by_default_one_worker_a_node_or_a_gpu():
    nodes = [{"CPU": 0}, {"CPU": 8, "GPU": 2}, {"CPU": 16, "GPU": 2}]
    plan = plan_workers(WorkerRequest(), nodes, can_grow=False)
    assert (plan.count, plan.threads) == (2, 8)
    plan = plan_workers(WorkerRequest(use_gpu=True), nodes, can_grow=False)
    assert (plan.count, plan.threads, plan.resources["GPU"]) == (4, 4, 1)


def test_a_local_cluster_holds_more_workers_than_cores():
    plan = plan_workers(WorkerRequest(count=3), [local_resources(2)], can_grow=False)
    assert (plan.threads, plan.resources["CPU"]) == (1, 0)


def test_too_large_a_request_is_refused_unless_the_cluster_can_grow():
    request, nodes = WorkerRequest(count=3, cores=4), [{"CPU": 6}, {"CPU": 6}]
    with pytest.raises(ClusterError, match=r"\(2 nodes, 12 cores\) can hold at most 2"):
        plan_workers(request, nodes, can_grow=False)
    assert plan_workers(request, nodes, can_grow=True).resources == {"CPU": 4}
    with pytest.raises(ClusterError, match=r"use_gpu=True.*0 GPUs"):
        plan_workers(WorkerRequest(use_gpu=True), nodes, can_grow=False)
