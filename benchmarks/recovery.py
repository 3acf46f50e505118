"""Kills processes at seeded random moments of a fit, and measures what that and checkpoints cost.

This process holds the Ray cluster and does the killing. A child is the driver: it runs one fit
for each line that it reads, and is started again, to resume, where it was the victim.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import statistics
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

BOTH, REFORMING = "both workers at once", "a worker, and another while the group forms again"
WRITING = "the driver, while it writes a checkpoint"
VICTIMS = ["rank 0", "rank 1", BOTH, REFORMING] * 2 + ["the driver", WRITING]
GROUPS = {
    "2 workers": {"num_workers": 2},
    "2 workers and a spare": {"num_workers": 2, "spare_workers": 1},
    "1 to 2 workers": {"num_workers": (1, 2)},
}
EPOCHS, STEPS, BATCH = 3, 200, 64
HANG_S = 240
NEW_ATTEMPT = "begin"

Step = collections.namedtuple("Step", "pid attempt number moment")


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


def step_notes(folder):
    import keras

    def note(*words):
        with open(folder / f"rank {orcalike.worker_context().rank}", "a") as log:
            print(*words, file=log)

    class StepNotes(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            note(NEW_ATTEMPT)  # in the file, because a recovery restores the callback's variables

        def on_train_batch_end(self, batch, logs=None):
            note(os.getpid(), int(self.model.optimizer.iterations), time.time())

    return StepNotes()


def drive(address):
    orcalike.init(address)
    for line in sys.stdin:
        folder, steps, options = json.loads(line)
        folder, began = Path(folder), time.time()
        (folder / "began").write_text(str(began))
        options |= {"model_dir": folder / "run", "seed": 1}
        est = orcalike.Estimator.from_keras(model_creator, **options)
        data, notes = wide_arrays(BATCH * steps), step_notes(folder)
        history = est.fit(data, EPOCHS, BATCH, callbacks=[notes], resume=True, verbose=0)
        np.savez(folder / "draft.npz", history["loss"], *est.get_model().get_weights())
        (folder / "draft.npz").rename(folder / "result.npz")


def steps_of(folder, rank="rank 0"):
    lines = (folder / rank).read_text().split("\n")[:-1] if (folder / rank).exists() else []
    steps = []
    attempt = 0
    for line in lines:
        if line == NEW_ATTEMPT:
            attempt += 1
        else:
            pid, number, moment = line.split()
            steps.append(Step(int(pid), attempt, int(number), float(moment)))
    return steps


def wait_until(condition, pause=0.05):
    deadline = time.monotonic() + HANG_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"A run hung for {HANG_S} s")
        time.sleep(pause)


class Killer:
    def __init__(self, steps, **options):
        self._driver, self._steps, self._options = None, steps, options

    def run(self, folder, victim=None, step=0, delay=0.0):
        """Returns the seconds from the kill to the next step, those repeated, and the results."""
        folder.mkdir()
        self._order(folder)
        pause = repeated = None
        if victim:
            wait_until(lambda: len(steps_of(folder)) >= step)
            killed = self._kill(folder, victim, delay)
        wait_until((folder / "result.npz").exists, 0.5)
        if victim:
            first, *_ = steps = steps_of(folder)
            resumed = next(one for one in steps if one.attempt != first.attempt)
            lost = [x for x in steps if x.attempt == first.attempt and x.number >= resumed.number]
            pause, repeated = resumed.moment - killed, killed - lost[0].moment if lost else 0
        return pause, repeated, list(np.load(folder / "result.npz").values())

    def close(self):
        if self._driver is not None:
            self._driver.stdin.close()
            self._driver.wait(HANG_S)

    def _kill(self, folder, victim, delay):
        if victim == WRITING:
            self._stop_inside_a_write(folder)
        ranks = {name: [steps_of(folder, name)[-1].pid] for name in ("rank 0", "rank 1")}
        both = dict.fromkeys((BOTH, REFORMING), ranks["rank 1"] + ranks["rank 0"])
        killed = time.time()
        for pid in (ranks | both).get(victim, [self._driver.pid]):
            os.kill(pid, signal.SIGKILL)
            time.sleep(delay * (victim == REFORMING))
        if "driver" in victim:
            self._driver.wait()
            self._order(folder)
        return killed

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
        print(json.dumps([str(folder), self._steps, self._options]), file=self._driver.stdin)
        self._driver.stdin.flush()


def exactness(folder, count):
    """Half of the runs have a spare, with which the group forms again within a second."""
    moments, pauses, calm = random.Random(0), collections.defaultdict(list), None
    for spares in (0, 1):
        options = {"num_workers": 2, "spare_workers": spares, "checkpoint_seconds": 1.5}
        with contextlib.closing(Killer(STEPS, **options)) as killer:
            calm = calm or killer.run(folder / "calm")[-1]
            for number in range(count // 2):
                victim = VICTIMS[number % len(VICTIMS)]
                step = moments.randrange(2, (EPOCHS - 1) * STEPS - 50)
                delay = moments.random() * (0.5 if spares else 5)
                pause, _, results = killer.run(folder / f"{spares}-{number}", victim, step, delay)
                print(f"Killed {victim} after step {step}: {pause:.1f} s", flush=True)
                if not all(map(np.array_equal, results, calm)):
                    sys.exit("That run ended with other weights or losses than the calm one")
                pauses[victim].append(pause)
    return pauses


def latency(folder, rounds):
    """Each fit has a new driver and new workers, and so measures a cold start too."""
    moments, found = random.Random(0), {name: collections.defaultdict(list) for name in GROUPS}
    for number in range(rounds):
        for name, options in GROUPS.items():
            run, steps = folder / f"{name} {number}", 5 * STEPS
            with contextlib.closing(Killer(steps, **options)) as killer:
                step = moments.randrange(steps // 2, steps - 50)
                pause, repeated, _ = killer.run(run, f"rank {number % 2}", step)
            cold = steps_of(run)[0].moment - float((run / "began").read_text())
            print(f"{name}: cold {cold:.1f} s, pause {pause:.1f} s, {repeated:.1f} s repeated")
            for measure, value in {"cold": cold, "pause": pause, "repeated": repeated}.items():
                found[name][measure].append(value)
    return found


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
    parser.add_argument("--rounds", type=int, default=3, help="of one timed kill in each group")
    parser.add_argument("--epochs", type=int, default=15, help="of the run without a kill")
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        sys.exit(drive(options.drive))
    with orcalike.init(), tempfile.TemporaryDirectory() as scratch:
        timed = latency(Path(scratch), options.rounds)
        cold = statistics.median(timed["2 workers"]["cold"])  # a spare would lengthen it
        print_table(
            ["Group", "Seconds to the next step", f"Of a cold start of {cold:.1f} s", "Repeated"],
            [
                (
                    name,
                    spread(one["pause"], 1),
                    f"{statistics.median(one['pause']) / cold:.2f}",
                    spread(one["repeated"], 1),
                )
                for name, one in timed.items()
            ],
        )
        seconds = exactness(Path(scratch), options.kills)
        print_table(
            ["Killed", "Runs", "Seconds to the next step"],
            [(victim, len(values), spread(values, 1)) for victim, values in seconds.items()],
        )
        cost = checkpoint_cost(Path(scratch, "long"), options.epochs)
    save("recovery", {"latency": timed, "seconds_to_next_step": seconds, "cost": cost})
    print(json.dumps(cost))
    print(f"Checkpoints cost {(cost['pauses'] + cost['writing']) / cost['training']:.1%}")
