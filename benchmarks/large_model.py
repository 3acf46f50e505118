"""Measures the memory and the commits of a model with 1 GB of weights and optimizer state.

Memory is the peak of the proportional set size, in which a page that n processes share counts 1/n
for each. Growth is over the same program with a tiny model. Each side is a child of this process.
"""

import argparse
import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
from reporting import print_table, save

STEPS, BATCH, LAYERS = 6, 32, 5
WIDTH, TINY_WIDTH = 4096, 16
_SAMPLE_EVERY_S = 0.1
DRIVER = "driver and coordinator"
_ROLES = {"ray::RayTrainWorker": "worker {}", "ray::OrcalikeCoordinator": DRIVER}


def model_creator(config):
    import keras

    layers = [keras.layers.Dense(config["width"], "tanh") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((config["width"],)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    return model


def rows(width):
    x = np.random.default_rng(0).normal(size=(STEPS * BATCH, width)).astype("float32")
    return x, x[:, 0]


def end_sampling():
    """Reading a process's pages stalls it, so nothing is timed before this."""
    print("SAMPLED", flush=True)
    time.sleep(1)


def plain_keras(width):
    model = model_creator({"width": width})
    model.fit(*rows(width), BATCH, 3, verbose=0)
    end_sampling()
    variables, seconds = model.weights + model.optimizer.variables, []
    for _ in range(7):
        start = time.perf_counter()
        state = [variable.numpy() for variable in variables]
        seconds.append(time.perf_counter() - start)
        size, state = sum(values.nbytes for values in state), None
    return {"state": size, "copy": statistics.median(seconds)}


def ours(width):
    import keras

    import orcalike

    class Pauses(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.seconds, self.end = [], None

        def on_train_batch_begin(self, batch, logs=None):
            if batch == 0 and self.end:
                self.seconds.append(time.time() - self.end)

        def on_train_batch_end(self, batch, logs=None):
            self.end = time.time()

    with orcalike.init(), tempfile.TemporaryDirectory() as folder:
        options = {"config": {"width": width}, "num_workers": 2, "model_dir": folder}
        est = orcalike.Estimator.from_keras(model_creator, **options)
        est.fit(rows(width), 3, BATCH, verbose=0)
        est.evaluate(rows(width), verbose=0)
        end_sampling()
        est.fit(rows(width), 8, BATCH, callbacks=[pauses := Pauses()], verbose=0)
    return {"pauses": pauses.seconds}


def sample(child):
    """Returns the bytes of each role now."""
    found = collections.Counter()
    for process in [child, *child.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            size, title = process.memory_full_info().pss, " ".join(process.cmdline())
            role = next((role for name, role in _ROLES.items() if title.startswith(name)), "others")
            found["driver and coordinator" if process is child else role.format(process.pid)] += (
                size
            )
    return found


def run(side, width):
    command = [sys.executable, __file__, "--side", side, "--width", str(width)]
    peaks, output = collections.Counter(), b""
    with psutil.Popen(command, stdout=subprocess.PIPE) as child:
        os.set_blocking(child.stdout.fileno(), False)
        while b"SAMPLED" not in output and child.poll() is None:
            peaks |= sample(child)
            time.sleep(_SAMPLE_EVERY_S)
            output += child.stdout.read() or b""
        os.set_blocking(child.stdout.fileno(), True)
        output += child.communicate(timeout=1800)[0]
    return peaks, json.loads(output.rpartition(b"RESULT")[2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--width", type=int, default=WIDTH)
    options = parser.parse_args()
    if options.side:
        sys.exit(print("RESULT", json.dumps(globals()[options.side](options.width))))
    (alone, plain), (tiny, _) = run("plain_keras", options.width), run("ours", TINY_WIDTH)
    peaks, timed = run("ours", options.width)
    state = plain["state"]
    worker = max(size for role, size in peaks.items() if role.startswith("worker"))
    grown, others = peaks[DRIVER] - tiny[DRIVER], peaks["others"] - tiny["others"]
    pause = statistics.median(timed["pauses"])
    print(f"The state has {state / 1e9:.2f} GB, and a copy of it takes {plain['copy']:.2f} s")
    print_table(
        ["Measure", "Value", "Ratio"],
        [
            ("Plain Keras", f"{alone[DRIVER] / 1e9:.2f} GB", ""),
            ("The larger worker", f"{worker / 1e9:.2f} GB", f"{worker / alone[DRIVER]:.2f} Keras"),
            (f"Growth of the {DRIVER}", f"{grown / 1e9:.2f} GB", f"{grown / state:.2f} states"),
            ("Growth of Ray's processes", f"{others / 1e9:.2f} GB", f"{others / state:.2f} states"),
            ("A commit's pause", f"{pause:.2f} s", f"{pause / plain['copy']:.1f} copies"),
        ],
    )
    print("Pauses:", np.round(timed["pauses"], 2))
    save("large_model", {"plain": plain | alone, "tiny": tiny, "ours": timed | peaks})
