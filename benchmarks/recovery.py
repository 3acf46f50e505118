"""Kills a process at seeded random moments of a fit, and measures what checkpoints cost.

This process holds the Ray cluster and does the killing. A child is the driver: it runs one fit
for each line that it reads, and is started again, to resume, where it was the victim.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import ray
from reporting import print_table, save, spread
from workloads import WIDE

import orcalike

WRITING = "driver, while it writes a checkpoint"
VICTIMS = ["worker 0", "worker 1"] * 4 + ["driver", WRITING]
EPOCHS, STEPS = 4, 25
HANG_S = 240


def model_creator(config):
    import keras

    layers = [keras.layers.Dense(512, "relu"), keras.layers.Dropout(0.2)]
    layers += [keras.layers.Dense(512, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((69,)), *layers])
    model.compile("adam", "mse")
    return model


def wide_arrays(rows):
    columns = WIDE.rows(np.random.default_rng(0), rows)
    return columns["features"].flatten().to_numpy().reshape(rows, -1), columns["label"]


def drive(address):
    orcalike.init(address)
    options = {"num_workers": 2, "seed": 1, "checkpoint_seconds": 0.3}
    for line in sys.stdin:
        folder = Path(line.strip())
        est = orcalike.Estimator.from_keras(model_creator, model_dir=folder / "run", **options)
        import keras

        def note_step(batch, logs, folder=folder):
            with open(folder / f"worker {orcalike.worker_context().rank}", "a") as log:
                print(os.getpid(), time.time(), file=log)

        notes = keras.callbacks.LambdaCallback(on_train_batch_end=note_step)
        data = wide_arrays(64 * STEPS)
        history = est.fit(data, EPOCHS, 64, callbacks=[notes], resume=True, verbose=0)
        np.savez(folder / "draft.npz", history["loss"], *est.get_model().get_weights())
        (folder / "draft.npz").rename(folder / "result.npz")


def steps_of(folder, worker="worker 0"):
    lines = (folder / worker).read_text().split("\n")[:-1] if (folder / worker).exists() else []
    return [(int(pid), float(moment)) for pid, moment in map(str.split, lines)]


def wait_until(condition, pause=0.002):
    deadline = time.monotonic() + HANG_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"A run hung for {HANG_S} s")
        time.sleep(pause)


class Killer:
    def __init__(self):
        self._driver = None

    def run(self, folder, victim=None, step=0, delay=0.0):
        """Returns the seconds from the kill to the next step, and the results."""
        folder.mkdir()
        self._order(folder)
        pause = None
        if victim:
            wait_until(lambda: len(steps_of(folder)) >= step)
            time.sleep(delay)
            if victim == WRITING:
                self._stop_inside_a_write(folder)
            pid = steps_of(folder, victim)[-1][0] if "worker" in victim else self._driver.pid
            before = steps_of(folder)[-1][0]
            os.kill(pid, signal.SIGKILL)
            killed = time.time()
            if "driver" in victim:
                self._driver.wait()
                self._order(folder)
        wait_until((folder / "result.npz").exists, 0.2)
        if victim:
            pause = next(moment for pid, moment in steps_of(folder) if pid != before) - killed
        return pause, list(np.load(folder / "result.npz").values())

    def close(self):
        self._driver.stdin.close()
        self._driver.wait(HANG_S)

    def _stop_inside_a_write(self, folder):
        def has_draft():
            return any(name.endswith(".tmp") for name in os.listdir(folder / "run"))

        while True:
            wait_until(has_draft, 0.0002)
            self._driver.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if has_draft():
                return
            self._driver.send_signal(signal.SIGCONT)

    def _order(self, folder):
        if self._driver is None or self._driver.poll() is not None:
            command = [sys.executable, __file__, "--drive", ray.get_runtime_context().gcs_address]
            self._driver = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
        print(folder, file=self._driver.stdin, flush=True)


def kill_runs(folder, count):
    killer, moments, pauses = Killer(), random.Random(0), {}
    _, calm = killer.run(folder / "calm")
    for number in range(count):
        victim = VICTIMS[number % len(VICTIMS)]
        step = moments.randrange(2, (EPOCHS - 2 if victim == WRITING else EPOCHS) * STEPS - 15)
        pause, results = killer.run(folder / str(number), victim, step, moments.random() / 25)
        error = max(np.abs(a - b).max() for a, b in zip(results, calm, strict=True))
        print(f"{victim}, after step {step}: {pause:.1f} s, off by {error:.1g}", flush=True)
        if error > 1e-5:
            sys.exit("That run ended with other weights or another history than the calm one")
        pauses.setdefault(victim.rstrip(" 01"), []).append(pause)
    killer.close()
    return pauses


def checkpoint_cost(folder, epochs):
    """Two runs differ by more than 3% through noise, so the parts of the cost are timed."""
    import keras

    est = orcalike.Estimator.from_keras(
        lambda config: WIDE.model(keras), num_workers=2, model_dir=folder
    )
    history = est.fit(wide_arrays(2**20), epochs, 4096, verbose=0)
    (writer,) = (t for t in threading.enumerate() if t.name.startswith("orcalike-checkpoints"))
    return {
        "checkpoints": epochs,
        "training": sum(2**20 / speed for speed in history.rows_per_second),
        "pauses": sum(history.checkpoint_seconds),
        "writing": time.clock_gettime(time.pthread_getcpuclockid(writer.ident)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=15, help="of the run without a kill")
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        sys.exit(drive(options.drive))
    with orcalike.init(), tempfile.TemporaryDirectory() as scratch:
        seconds = kill_runs(Path(scratch), options.kills)
        print_table(
            ["Killed", "Runs", "Seconds to the next step"],
            [(victim, len(values), spread(values, 1)) for victim, values in seconds.items()],
        )
        cost = checkpoint_cost(Path(scratch, "long"), options.epochs)
    save("recovery", {"seconds_to_next_step": seconds, "cost": cost})
    print(json.dumps(cost))
    print(f"Checkpoints cost {(cost['pauses'] + cost['writing']) / cost['training']:.1%}")
