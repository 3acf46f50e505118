"""Fits the time of a step to measurements, checks it on other links, and projects a large job.

    step = rows a worker * seconds a row + rounds * latency + stretch * bytes sent / bandwidth

The three constants come from the wide model on two nodes, with a fast link and with one of
50 Mbit/s. The check uses other links. The projection adds the fetching of rows, and the CPU time
of the driver and of the coordinator with as many stand-ins. The nodes are network namespaces, so
this needs root.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray
from coordinator import load_with, print_loads
from reporting import NAMESPACES, has_namespaces, print_table, run_script, save
from workloads import WIDE

import orcalike
from orcalike.cluster.ray.tasks import RayRef
from orcalike.collectives.rounds import reduction_rounds
from orcalike.data.batches.keeping import Keeping
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.materialize import StoredBlock
from orcalike.data.batches.plans.shuffled import Shuffled
from orcalike.runtime.ray.blocks import RayBlocks

GRADIENT_BYTES, ROW_BYTES = 4 * 27_301, 4 * 70
ROWS, MEGABITS = 1_100_000_000, 10_000
CLUSTER = Path(__file__).parents[1] / "tests" / "multinode" / "cluster.sh"
# Workers, batch size, steps, and megabits a second.
FITTED = [(w, batch, 2**18 // max(batch, 1024), None) for w in (1, 2) for batch in (1024, 8192)]
FITTED += [(2, 256, 300, None), (2, 256, 50, 50), (2, 1024, 50, 50)]
CHECKED = [(2, batch, 40, rate) for rate in (100, 25) for batch in (512, 4096)]
BLOCKS, BLOCK_ROWS, TURNS = 64, 15_000, 10
PART_MEMORY = 2**23  # so that each part is in a file, in several segments, as in a large job
NODES = (4, 16, 64, 400)
AGREEMENTS = 3 / 0.4  # small reductions between blocks of steps, in each second of training


def terms(workers, batch, megabits):
    rounds = reduction_rounds(workers)
    return [batch / workers, rounds, rounds * GRADIENT_BYTES * 8 / ((megabits or np.inf) * 1e6)]


def step_seconds(constants, workers, batch, megabits):
    return np.dot(constants, terms(workers, batch, megabits))


def epoch_seconds(constants, load, nodes, batch):
    """Of a later epoch. The driver and the coordinator work beside it, and must keep up."""
    assert max(load["a second"]) < 1
    steps = ROWS / batch * step_seconds(constants, nodes, batch, MEGABITS)
    return steps * (1 + AGREEMENTS * reduction_rounds(nodes) * constants[1])


def start_seconds(fetching, load, nodes):
    """Before the first step: the command, and each worker's fetching of its part."""
    a_byte = max(fetching["seconds a byte"], 8 / (MEGABITS * 1e6))
    return sum(load["a command"]) + ROWS * ROW_BYTES / nodes * a_byte


def measure_fetching():
    """Two workers keep their parts of a table that lies on both nodes."""

    @ray.remote(num_cpus=0)
    def keep(table, rank, idle_s):
        if idle_s:
            return time.sleep(idle_s)
        plan = Shuffled(rows=table.rows, batch_size=8192, seed=0, rank=rank, workers=2)
        start = time.perf_counter()
        Keeping(PART_MEMORY, None).copy_of(table, plan.part, "data", lambda: None)
        return (time.perf_counter() - start) / table.bytes_of(plan.part.rows)

    def on_node(number, function):
        return function.options(resources={f"node:10.77.0.{number}": 0.01}).remote

    @ray.remote
    def block():
        values = pa.FixedSizeListArray.from_arrays(np.ones(BLOCK_ROWS * 70, "float32"), 70)
        return 0, pa.table({"0": values})

    homes = [2 + number // 4 % 2 for number in range(BLOCKS)]
    blocks = [on_node(home, block)() for home in homes]
    ray.wait(blocks, num_returns=BLOCKS, fetch_local=False)
    ids = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes()}
    store = RayBlocks(orcalike.init())
    references = store.for_workers(list(map(RayRef, blocks)))
    entries = [
        Entry(StoredBlock(reference, 0), BLOCK_ROWS, ids[f"10.77.0.{home}"])
        for reference, home in zip(references, homes, strict=True)
    ]
    size = BLOCKS * BLOCK_ROWS * ROW_BYTES
    table = Manifest(binding=None, entries=entries, size=size, locality=store.locality)

    def both(idle_s=0):
        return ray.get([on_node(2 + rank, keep)(table, rank, idle_s) for rank in range(2)])

    both()  # which starts the processes
    start = time.process_time()
    seconds_a_byte = np.median([both() for _ in range(TURNS)])
    middle = time.process_time()
    for _ in range(TURNS):  # what the driver spends on the same calls, if they fetch nothing
        both(idle_s=seconds_a_byte * size / 2)
    added = (middle - start) - (time.process_time() - middle)
    return {"seconds a byte": seconds_a_byte, "driver a block": added / (TURNS * BLOCKS)}


def measure():
    """On the head of the cluster."""
    import keras

    orcalike.init("10.77.0.1:6379", shuffle_memory=PART_MEMORY)
    while len(ray.nodes()) < 3:
        time.sleep(0.5)
    fetching = measure_fetching()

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
    return {"seconds": seconds, "fetching": fetching}


def report(seconds, fetching, loads):
    fitted, checked = seconds[: len(FITTED)], seconds[len(FITTED) :]
    design = np.array([terms(workers, batch, rate) for workers, batch, _, rate in FITTED])
    # Each measurement counts by its relative error.
    constants = np.linalg.lstsq(design / np.c_[fitted], np.ones(len(fitted)))[0]
    print("{:.2f} µs a row, {:.2f} ms a round, stretch {:.2f}".format(*constants * [1e6, 1e3, 1]))
    print(f"A worker keeps {1e-6 / fetching['seconds a byte']:.0f} MB a second")
    print(f"The driver's CPU time for a block: {1e6 * fetching['driver a block']:.0f} µs")
    print_loads(loads)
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

    def cell(nodes, batch):
        epoch = epoch_seconds(constants, loads[nodes], nodes, batch)
        return f"{ROWS / epoch:,.0f} ({epoch:.0f} s)"

    print("Projected rows a second, and time an epoch, with a one-core worker a node at 10 Gbit/s")
    rows = [
        (n, cell(n, 4096 * n), cell(n, 65_536), f"{start_seconds(fetching, loads[n], n):.0f} s")
        for n in NODES
    ]
    print_table(["Nodes", "4,096 rows a worker", "Batch 65,536", "Before the first step"], rows)
    measured = {"seconds": seconds, "fetching": fetching, "loads": loads}
    save("cost_model", {"constants": constants.tolist(), **measured})


if __name__ == "__main__":
    if "ADD_NODE" in os.environ:
        print("RESULT", json.dumps(measure()))
    elif has_namespaces("the cost model"):
        measured = run_script(Path(__file__).resolve(), wrapper=[*NAMESPACES, CLUSTER, "ray"])
        with orcalike.init():
            report(**measured, loads={nodes: load_with(nodes) for nodes in NODES})
