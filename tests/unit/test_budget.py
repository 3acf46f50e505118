import re

from hypothesis import assume, given
from hypothesis import strategies as st

from orcalike.cluster.budget import (
    WorkerRequest,
    demand,
    groups_that_fit,
    groups_with_own_cores,
    local_resources,
    plan_workers,
    refusal,
)


@given(st.lists(st.integers(1, 64), min_size=1, max_size=8), st.integers(1, 40))
def test_workers_always_leave_each_node_a_cpu_for_tasks(cpus, count):
    assume(count <= sum(cpus))
    plan = plan_workers(WorkerRequest(count=count), [{"CPU": n} for n in cpus])
    on_one_node = -(-plan.count // len(cpus)) * plan.resources["CPU"]
    assert min(cpus) - on_one_node >= 1 - 1e-9
    assert any(plan.resources.values())


def test_by_default_one_worker_a_node_or_a_gpu():
    nodes = [{"CPU": 0}, {"CPU": 8, "GPU": 2}, {"CPU": 16, "GPU": 2}]
    plan = plan_workers(WorkerRequest(), nodes)
    assert (plan.count, plan.threads) == (2, 8)
    plan = plan_workers(WorkerRequest(use_gpu=True), nodes)
    assert (plan.count, plan.threads, plan.resources["GPU"]) == (4, 4, 1)


def test_a_local_cluster_holds_more_workers_than_cores():
    plan = plan_workers(WorkerRequest(count=3), [local_resources(2)])
    assert (plan.threads, plan.resources["CPU"]) == (1, 0)


def test_groups_side_by_side_are_limited_by_what_they_hold_or_by_cores():
    for nodes, asked, expected in [
        ([local_resources(2)], {"count": 3}, (2, 1)),
        ([local_resources(8)], {"count": 2}, (8, 4)),
        ([{"CPU": 9}, {"CPU": 9}], {"count": 2}, (8, 9)),
        ([{"CPU": 9, "GPU": 3}], {"count": 1, "use_gpu": True}, (3, 9)),
    ]:
        plan = plan_workers(WorkerRequest(cores=1, **asked), nodes)
        assert (groups_that_fit(plan, nodes), groups_with_own_cores(plan, nodes)) == expected


def test_too_large_a_request_has_no_plan_and_says_why():
    request, nodes = WorkerRequest(count=3, cores=4), [{"CPU": 6}, {"CPU": 6}]
    assert plan_workers(request, nodes) is None
    assert "(2 nodes, 12 cores) can hold at most 2" in refusal(request, nodes)
    assert plan_workers(request, demand(request)).count == 3
    assert re.search(r"use_gpu=True.*0 GPUs", refusal(WorkerRequest(use_gpu=True), nodes))


@given(st.lists(st.integers(0, 8), max_size=6), st.integers(1, 6), st.integers(0, 6))
def test_a_range_gets_as_many_workers_as_fit(cpus, min_count, more):
    request = WorkerRequest(min_count=min_count, count=min_count + more, cores=2)
    plan = plan_workers(request, [{"CPU": n} for n in cpus])
    room = sum(n // 2 for n in cpus)
    assert (plan and plan.count) == (min(room, min_count + more) if room >= min_count else None)
