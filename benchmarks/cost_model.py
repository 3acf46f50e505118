"""Fits the time of a step to measurements, checks it on other links, and projects a large job.

    step = rows a worker * seconds a row + rounds * latency + stretch * bytes sent / bandwidth

The three constants come from the wide model on two nodes, with a fast link and with one of
50 Mbit/s. The check uses other links. The projection adds the fetching of rows, and the CPU time
of the driver and of the coordinator. The nodes are network namespaces, so this needs root.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import ray
from reporting import NAMESPACES, has_namespaces, print_table, run_script, save
from workloads import WIDE

from orcalike.collectives.rounds import reduction_rounds
from orcalike.data.batches.materialize import StoredBlocks
from orcalike.data.batches.shuffle import POOL_BYTES, WINDOW_BYTES, RowOrder, share_of
from orcalike.protocol.events import Progress
from orcalike.runtime.ray.coordinator import OrcalikeCoordinator
from orcalike.runtime.ray.members import seconds_between_checks

GRADIENT_BYTES, ROW_BYTES = 4 * 27_301, 4 * 70
ROWS, MEGABITS = 1_100_000_000, 10_000
CLUSTER = Path(__file__).parents[1] / "tests" / "multinode" / "cluster.sh"
# Workers, batch size, steps, and megabits a second.
FITTED = [(w, batch, 2**18 // max(batch, 1024), None) for w in (1, 2) for batch in (1024, 8192)]
FITTED += [(2, 256, 300, None), (2, 256, 50, 50), (2, 1024, 50, 50)]
CHECKED = [(2, batch, 40, rate) for rate in (100, 25) for batch in (512, 4096)]
CALLS = 500
AGREEMENTS = 3 / 0.4  # small reductions between blocks of steps, in each second of training


def terms(workers, batch, megabits):
    rounds = reduction_rounds(workers)
    return [batch / workers, rounds, rounds * GRADIENT_BYTES * 8 / ((megabits or np.inf) * 1e6)]


def step_seconds(constants, workers, batch, megabits):
    return np.dot(constants, terms(workers, batch, megabits))


def blocks_fetched(workers, batch, memory):
    """By one worker in an epoch, counted on the real order of the rows."""
    order = RowOrder(rows=ROWS, batch_size=batch, seed=(0, 0), row_bytes=ROW_BYTES, memory=memory)
    span, places = max(order.rows_in_memory // 2 // batch, 1), range(*share_of(batch, 0, workers))
    spans = [range(n * span, (n + 1) * span) for n in range(8)]
    blocks = [order.row_numbers(steps, places) // (WINDOW_BYTES // ROW_BYTES) for steps in spans]
    return np.mean([len(np.unique(own)) for own in blocks]) * order.steps / span


def epoch_seconds(constants, cpu, nodes, batch, memory):
    fetched = blocks_fetched(nodes, batch, memory)
    steps = ROWS / batch * step_seconds(constants, nodes, batch, MEGABITS)
    steps *= 1 + AGREEMENTS * reduction_rounds(nodes) * constants[1]
    of_a_worker = steps + fetched * WINDOW_BYTES * 8 / (MEGABITS * 1e6)
    pinging = nodes * cpu["ping"] / seconds_between_checks(nodes)
    of_the_driver = nodes * fetched * cpu["fetch"] / (1 - pinging)
    # Each worker asks the coordinator for the command, and tells it the outcome.
    return max(of_a_worker, of_the_driver) + 2 * nodes * cpu["coordinator"]


def cpu_seconds():
    """The driver's for a ping and for another node's fetch, and the coordinator's for a call."""

    def each(work, clock=time.process_time):
        start = clock()
        work()
        return (clock() - start) / CALLS

    def coordinators_clock():
        return ray.get(coordinator.__ray_call__.remote(lambda _: time.process_time()))

    def on_node(number, function, **options):
        return ray.remote(resources={f"node:10.77.0.{number}": 0.01}, **options)(function).remote

    coordinator = ray.remote(OrcalikeCoordinator).remote()
    event = Progress(epoch=0, steps=1, logs={})
    ray.get(coordinator.post.remote(0, event))
    blocks = on_node(2, lambda: [(0, np.zeros(2**14))] * CALLS, num_returns=CALLS)()
    ray.wait(blocks, num_returns=CALLS, fetch_local=False)
    fetch = on_node(3, lambda load, count: [len(load(n)) for n in range(count)])
    ray.get(fetch(StoredBlocks(), 0))
    return {
        "ping": each(lambda: ray.get([coordinator.__ray_ready__.remote() for _ in range(CALLS)])),
        "fetch": each(lambda: ray.get(fetch(StoredBlocks(blocks, [0] * CALLS), CALLS))),
        "coordinator": each(
            lambda: ray.get([coordinator.post.remote(0, event) for _ in range(CALLS)]),
            coordinators_clock,
        ),
    }


def measure():
    """On the head of the cluster."""
    import keras

    import orcalike

    orcalike.init("10.77.0.1:6379")
    while len(ray.nodes()) < 3:
        time.sleep(0.5)
    cpu = cpu_seconds()

    def creator(config):
        model = WIDE.model(keras)
        model.compile(model.optimizer, model.loss, jit_compile=False)  # as with several workers
        return model

    estimators = {
        n: orcalike.Estimator.from_keras(creator, num_workers=n, cores_per_worker=1) for n in (2, 1)
    }
    seconds = []
    for workers, batch, steps, megabits in FITTED + CHECKED:
        for port in ("port2", "port3") if megabits else ():
            limit = f"tc qdisc replace dev {port} root tbf rate {megabits}mbit burst 8kb latency 1s"
            subprocess.run(limit.split(), check=True)
        x = np.random.default_rng(0).standard_normal((batch * steps, 69), dtype="float32")
        history = estimators[workers].fit((x, x[:, 0]), 3, batch, verbose=0)
        seconds.append(batch / np.median(history.rows_per_second[1:]))
    return {"seconds": seconds, "cpu": cpu}


def report(seconds, cpu):
    fitted, checked = seconds[: len(FITTED)], seconds[len(FITTED) :]
    design = np.array([terms(workers, batch, rate) for workers, batch, _, rate in FITTED])
    # Each measurement counts by its relative error.
    constants = np.linalg.lstsq(design / np.c_[fitted], np.ones(len(fitted)))[0]
    print("{:.2f} µs a row, {:.2f} ms a round, stretch {:.2f}".format(*constants * [1e6, 1e3, 1]))
    print("CPU time:", ", ".join(f"{1e6 * cost:.0f} µs a {name}" for name, cost in cpu.items()))
    rows = [
        (
            w,
            batch,
            rate or "unlimited",
            f"{1e3 * step_seconds(constants, w, batch, rate):.1f}",
            f"{1e3 * s:.1f}",
        )
        for (w, batch, _, rate), s in zip(FITTED + CHECKED, fitted + checked, strict=True)
    ]
    print_table(["Workers", "Batch", "Mbit/s", "Model, ms", "Measured, ms"], rows)

    def cell(nodes, batch, pools):
        speed = ROWS / epoch_seconds(constants, cpu, nodes, batch, pools * POOL_BYTES)
        return f"{speed:,.0f} ({ROWS / speed / 60:.0f} min)"

    print("Projected rows a second, and time an epoch, with a one-core worker a node at 10 Gbit/s")
    print_table(
        ["Nodes", "Batch 65,536", "Batch 16,384 a node", "Batch 65,536, default shuffle_memory"],
        [
            (n, cell(n, 65_536, n), cell(n, 16_384 * n, n), cell(n, 65_536, 4))
            for n in (4, 16, 64, 400)
        ],
    )
    save("cost_model", {"constants": constants.tolist(), "seconds": seconds, "cpu": cpu})


if __name__ == "__main__":
    if "ADD_NODE" in os.environ:
        print("RESULT", json.dumps(measure()))
    elif has_namespaces("the cost model"):
        report(**run_script(Path(__file__).resolve(), wrapper=[*NAMESPACES, CLUSTER, "ray"]))
