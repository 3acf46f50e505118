"""The CPU time of the driver and of the coordinator, with up to 400 workers.

Both are the real ones, on real Ray. The workers are threads in a few processes. Each runs the real
loop that takes commands, and then only waits, while rank 0 reports as it does in a fit.
"""

import threading
import time
import uuid
from types import SimpleNamespace
from unittest import mock

import ray
from reporting import print_table, save

import orcalike
from orcalike.protocol.events import Progress
from orcalike.runtime.ray import group as worker_group
from orcalike.runtime.ray import process
from orcalike.runtime.ray.execution import Execution
from orcalike.runtime.ray.messages import Joined

SIZES = (4, 16, 64, 400)
HOSTS, TRAINING_S, REPORT_EVERY_S = 4, 20, 0.4


class StandIn:
    """In the place of a worker, of its connection and of its communicator."""

    node = "here"

    def __init__(self, rank=0, size=1, has_gpu=False):
        self.rank = rank
        self.seat = SimpleNamespace(rank=rank, layout=SimpleNamespace(workers=range(size)))
        self.seat.layout.formation = "only"

    def run(self, command, group, driver):
        end = time.monotonic() + command.task
        while time.monotonic() < end:
            time.sleep(REPORT_EVERY_S)
            driver.report(Progress(epoch=0, steps=None, logs={"loss": 0.0}))

    def communicator_for(self, seat, drop_models):
        return self

    def drop_replicas(self, *, succeeded=True):
        pass

    drop_altered_replicas = end_command = drop_replicas


@ray.remote(num_cpus=0)
class Host:
    def start(self, coordinator, ranks, size):
        process.Worker = StandIn
        actor = ray.get_runtime_context().current_actor
        for rank in ranks:
            places = {"slot": ("", rank), "node_id": "here", "node": "here"}
            me = Joined(id=uuid.uuid4().hex, actor=actor, has_gpu=False, **places)
            server = process.Server(coordinator, StandIn(rank, size), False)
            threading.Thread(target=server.serve, args=[me], daemon=True).start()


def load_with(workers):
    """The driver's and the coordinator's CPU seconds: for a command, and for a second of it."""
    plan = SimpleNamespace(processes=workers, resources={})
    with mock.patch.object(worker_group, "TrainRuns"):
        group = worker_group.WorkerGroup(orcalike.init(), plan, legacy_keras=False)
    hosts = [Host.remote() for _ in range(HOSTS)]
    for number, host in enumerate(hosts):
        host.start.remote(group.coordinator, range(number, workers, HOSTS), workers)
    members = group.members
    while len(members.alive) < workers:
        list(group.events())
    members.seated = sorted(members.alive.values(), key=lambda member: member.slot)
    members.formation = "only"

    def clocks():
        of_coordinator = group.coordinator.__ray_call__.remote(lambda _: time.process_time())
        return time.process_time(), ray.get(of_coordinator)

    def cpu_seconds(training_s):
        before = clocks()
        execution = Execution(group, SimpleNamespace(task=training_s), None)
        execution.run(on_event=lambda event: None, wants_pause=lambda: False)
        return [now - then for now, then in zip(clocks(), before, strict=True)]

    _, short, long = map(cpu_seconds, (0, 0, TRAINING_S))
    group.close(wait=True)
    for host in hosts:
        ray.kill(host)
    a_second = [(whole - fixed) / TRAINING_S for whole, fixed in zip(long, short, strict=True)]
    return {"a command": short, "a second": a_second}


def print_loads(loads):
    header = [
        "Workers",
        "Driver, ms a command",
        "Coordinator",
        "Driver, ms a second",
        "Coordinator",
    ]
    rows = [
        (workers, *(f"{1e3 * x:.1f}" for x in (*load["a command"], *load["a second"])))
        for workers, load in loads.items()
    ]
    print_table(header, rows)


if __name__ == "__main__":
    with orcalike.init():
        results = {workers: load_with(workers) for workers in SIZES}
    save("coordinator", results)
    print_loads(results)
