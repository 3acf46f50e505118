"""What the benchmarks share: child processes, medians, and files of results."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

RESULTS = Path("outputs", "benchmarks")
NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def has_namespaces(benchmark):
    if refused := subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        print(f"Skipped {benchmark}: creating namespaces needs root.")
    return not refused


def run_script(*command, wrapper=()):
    """Returns what the script printed after the word RESULT."""
    command = list(map(str, [*wrapper, sys.executable, *command]))
    run = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if run.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{run.stderr[-4000:]}")
    return json.loads(run.stdout.rpartition("RESULT")[2].splitlines()[0])


def spread(values, digits=0):
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def print_race(seconds):
    """Of two sides, ours first."""
    print_table(["Side", "Seconds"], [(side, spread(own, 1)) for side, own in seconds.items()])
    ours, theirs = map(statistics.median, seconds.values())
    print(f"orcalike is {theirs / ours:.2f} times as fast")


def save(name, results):
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1))


def epoch_timer(keras):
    class EpochTimer(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.ends = [time.perf_counter()]

        def on_epoch_end(self, epoch, logs=None):
            self.ends.append(time.perf_counter())

    return EpochTimer()
