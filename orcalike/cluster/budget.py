"""Divides a cluster's CPUs between Spark, the training workers and Ray's tasks.

Ray's CPUs are bookkeeping: a process holds its CPUs for as long as it lives, busy or not.
Spark's executors and warm workers both live long and work in turns, so all the CPUs for both
would leave one of them waiting for ever. Executors therefore hold none, and workers
always leave one CPU a node for tasks.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from orcalike.utils import checks

# A cluster that we start counts workers in this resource, so that they may outnumber the cores.
WORKER_SLOT = "orcalike_worker"
# Marks a head whose autoscaler only replaces lost nodes.
FIXED_SIZE = "orcalike_fixed_size"
_MIN_LOCAL_SLOTS = 8
_TOKEN_MEMORY = 2**27
_CPUS_FOR_TASKS = 1

Resources = dict[str, float]
Communication = Literal["auto", "strategy"]
Compression = Literal["bfloat16"] | None


@dataclass(frozen=True, kw_only=True)
class WorkerRequest:
    """The workers that a user asks for. `None` leaves the choice to the budget."""

    count: int | None = None
    min_count: int | None = None  # that will do, where `count` is the top of a range
    spares: int = 0
    cores: int | None = None
    memory: int | None = None
    use_gpu: bool = False
    communication: Communication = "auto"
    compression: Compression = None

    @classmethod
    def checked(cls, **given: Any) -> "WorkerRequest":
        """Takes the arguments of `from_keras`, and ignores those that are not about workers."""
        min_count, count = checks.check_count_or_range("num_workers", given.get("num_workers"))
        cores = checks.check_optional_int("cores_per_worker", given.get("cores_per_worker"))
        memory = given.get("memory_per_worker")
        if memory is not None:
            memory = checks.check_bytes("memory_per_worker", memory)
        communication = given.get("communication", "auto")
        compression = given.get("compression")
        return cls(
            count=count,
            min_count=min_count,
            spares=checks.check_int("spare_workers", given.get("spare_workers", 0), minimum=0),
            cores=cores,
            memory=memory,
            use_gpu=bool(given.get("use_gpu")),
            communication=checks.check_choice(
                "communication", communication, get_args(Communication)
            ),
            compression=checks.check_choice("compression", compression, (None, "bfloat16")),
        )

    @property
    def is_local(self) -> bool:
        return self.count == 0

    @property
    def least(self) -> int:
        return self.min_count or self.count or 1


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    """The size of a worker group, and what each of its workers gets."""

    count: int
    threads: int
    resources: Resources  # what each worker holds in Ray
    shares_memory: bool = True  # with the other workers of its node
    compression: Compression = None
    spares: int = 0  # processes beyond `count`, which wait to replace a worker

    @property
    def processes(self) -> int:
        return self.count + self.spares

    def has_workers_like(self, other: "WorkerPlan") -> bool:
        return replace(other, count=self.count, spares=self.spares) == self


def local_resources(cores: int) -> Resources:
    """What a Ray node that we start on `cores` cores offers."""
    return {"CPU": cores + 1, WORKER_SLOT: max(_MIN_LOCAL_SLOTS, 2 * cores)}


def usable_cores(node: Resources) -> int:
    return int(node.get("CPU", 0)) - (WORKER_SLOT in node)


def capacity(nodes: list[Resources]) -> Resources:
    """How much of each resource all worker groups together may hold."""
    names = {name for node in nodes for name in node}
    total = {name: sum(node.get(name, 0.0) for node in nodes) for name in names}
    total["CPU"] = sum(max(node.get("CPU", 0.0) - _CPUS_FOR_TASKS, 0.0) for node in nodes)
    return total


def room_for(request: WorkerRequest, nodes: list[Resources]) -> int:
    return sum(_workers_that_fit(request, node) for node in nodes)


def demand(request: WorkerRequest) -> list[Resources]:
    """What an autoscaler must provide for `room_for` to reach the request."""
    needs = {"CPU": request.cores or 1, "GPU": int(request.use_gpu), "memory": request.memory or 0}
    processes = (request.count or 1) + request.spares
    return [{name: size for name, size in needs.items() if size}] * processes


def plan_workers(request: WorkerRequest, nodes: list[Resources]) -> WorkerPlan | None:
    """Fills in the defaults. `None` where these nodes cannot hold enough workers."""
    room = room_for(request, nodes)
    if room < request.least:
        return None
    hosts = [node for node in nodes if _workers_that_fit(request, node)]
    default = max(room - request.spares, 1) if request.use_gpu else len(hosts)
    count = min(request.count or default, room)
    spares = min(request.spares, room - count)
    workers_per_node = math.ceil(count / len(hosts))
    smallest_host = min(map(usable_cores, hosts))
    threads = request.cores or max(smallest_host // workers_per_node, 1)

    resources: Resources = {}
    if any(WORKER_SLOT in node for node in nodes):
        resources = {"CPU": 0, WORKER_SLOT: 1}
    else:
        # On every node, since a task cannot use the leftovers of several.
        free = max(smallest_host - _CPUS_FOR_TASKS, 0) / math.ceil((count + spares) / len(hosts))
        cpus = min(request.cores or 1, free)
        resources["CPU"] = math.floor(cpus) or math.floor(cpus * 100) / 100
    if request.memory or not any(resources.values()):  # Ray cannot place what needs nothing
        resources["memory"] = request.memory or _TOKEN_MEMORY
    if request.use_gpu:
        resources["GPU"] = 1
    return WorkerPlan(
        count=count,
        threads=threads,
        resources=resources,
        shares_memory=request.communication == "auto" and not request.use_gpu,
        compression=request.compression,
        spares=spares,
    )


def room_on(node: Resources, request: WorkerRequest, plan: WorkerPlan) -> int:
    """The plan may have been made for other nodes, so what its workers hold is a limit too."""
    free = capacity([node])
    limits = [free.get(name, 0) / size for name, size in plan.resources.items() if size]
    return min(_workers_that_fit(request, node), math.floor(round(min(limits), 6)))


def groups_that_fit(plan: WorkerPlan, nodes: list[Resources]) -> int:
    """Side by side, by what they hold."""
    total = capacity(nodes)
    workers = min(total.get(name, 0) / size for name, size in plan.resources.items() if size)
    return max(math.floor(workers / plan.processes), 1)


def groups_with_own_cores(plan: WorkerPlan, nodes: list[Resources]) -> int:
    return max(sum(map(usable_cores, nodes)) // (plan.threads * plan.count), 1)


def _workers_that_fit(request: WorkerRequest, node: Resources) -> int:
    cores = request.cores or 1
    if WORKER_SLOT in node:
        limits = [node[WORKER_SLOT] if cores <= usable_cores(node) else 0]
    else:
        limits = [usable_cores(node) // cores]
    if request.memory:
        limits.append(node.get("memory", 0) // request.memory)
    if request.use_gpu:
        limits.append(node.get("GPU", 0))
    return int(min(limits))


def refusal(request: WorkerRequest, nodes: list[Resources]) -> str:
    limit = room_for(request, nodes)
    cores = sum(map(usable_cores, nodes))
    workers = (request.min_count, request.count) if request.min_count else request.least
    asked = [f"num_workers={workers}"]
    has = [checks.counted(len(nodes), "node"), checks.counted(cores, "core")]
    if request.spares:
        asked.append(f"spare_workers={request.spares}")
    if request.cores:
        asked.append(f"cores_per_worker={request.cores}")
    if request.memory:
        asked.append(f"memory_per_worker={checks.format_bytes(request.memory)}")
        has.append(f"{checks.format_bytes(capacity(nodes).get('memory', 0))} of memory")
    if request.use_gpu:
        asked.append("use_gpu=True")
        has.append(checks.counted(int(capacity(nodes).get("GPU", 0)), "GPU"))
    return (
        f"You asked for {', '.join(asked)}, but this cluster ({', '.join(has)}) can hold at most "
        f"{checks.counted(limit, 'such worker')}. Ask for less, or join a larger cluster with "
        "`orcalike.init(address=...)`."
    )
