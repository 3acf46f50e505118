"""Fits the time of a step to measurements, checks it on other links, and projects a large job.

    step = rows a worker * seconds a row + messages * latency + stretch * bytes sent / bandwidth

The three constants come from the wide model on two nodes, with a fast link and with one of
200 Mbit/s. The check uses slower links. The nodes are network namespaces, so this needs root.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from reporting import print_table, run_script, save
from workloads import WIDE

from orcalike.distributed.strategy import is_gathered

WEIGHTS = 27_301
ROWS = 1_100_000_000
CLUSTER = Path(__file__).parents[1] / "tests" / "multinode" / "cluster.sh"
NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Workers, batch size, steps, and megabits a second.
FITTED = [(w, batch, 2**18 // max(batch, 1024), None) for w in (1, 2) for batch in (1024, 8192)]
FITTED += [(2, 256, 300, None), (2, 256, 50, 200), (2, 1024, 50, 200)]
CHECKED = [(2, batch, 40, rate) for rate in (100, 25) for batch in (512, 4096)]


def messages_and_bytes(workers):
    """That each worker sends in a step, one after another."""
    if is_gathered(WEIGHTS, workers):
        return workers - 1, 4 * WEIGHTS * (workers - 1)
    return 2 * (workers - 1), 8 * WEIGHTS * (workers - 1) / workers


def terms(workers, batch, megabits):
    messages, sent = messages_and_bytes(workers)
    return [batch / workers, messages, sent * 8 / ((megabits or np.inf) * 1e6)]


def step_seconds(constants, workers, batch, megabits):
    return np.dot(constants, terms(workers, batch, megabits))


def measure():
    """On the head of the cluster."""
    import keras
    import ray

    import orcalike

    orcalike.init("10.77.0.1:6379")
    while len(ray.nodes()) < 3:
        time.sleep(0.5)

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
    return seconds


def report(seconds):
    fitted, checked = seconds[: len(FITTED)], seconds[len(FITTED) :]
    design = np.array([terms(workers, batch, rate) for workers, batch, _, rate in FITTED])
    # Each measurement counts by its relative error.
    constants = np.linalg.lstsq(design / np.c_[fitted], np.ones(len(fitted)))[0]
    print("{:.2f} µs a row, {:.2f} ms a message, stretch {:.2f}".format(*constants * [1e6, 1e3, 1]))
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
        speed = batch / step_seconds(constants, nodes, batch, 10_000)
        return f"{speed:,.0f} ({ROWS / speed / 60:.0f} min)"

    print("Projected rows a second, and time an epoch, with a one-core worker a node at 10 Gbit/s")
    print_table(
        ["Nodes", "Batch 65,536", "Batch 16,384 a node"],
        [(n, cell(n, 65_536), cell(n, 16_384 * n)) for n in (4, 16, 64, 400)],
    )
    save("cost_model", {"constants": constants.tolist(), "seconds": seconds})


if __name__ == "__main__":
    if "ADD_NODE" in os.environ:
        print("RESULT", json.dumps(measure()))
    elif subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        print("Skipped the cost model: creating namespaces needs root.")
    else:
        report(run_script(Path(__file__).resolve(), wrapper=[*NAMESPACES, CLUSTER, "ray"]))
