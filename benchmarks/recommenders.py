"""What embedding tables cost, in a model of DLRM's shape at batch 4,096 with Adagrad.

Each side runs in a process of its own, and the sides take turns for three rounds. An epoch's time
includes its commit. Pass the names of some parts to run only those: speed, memory, checkpoints.
"""

import importlib
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import dlrm
import numpy as np
import psutil
from reporting import epoch_timer, print_table, run_script, save, spread

STEPS, EPOCHS, ROUNDS = 200, 3, 3
SMALL, MIDDLE, LARGE = 100_000, 4_000_000, 10_000_000
SIDES = {
    "100,000 rows": {"rows": SMALL},
    "10 million rows": {"rows": LARGE},
    "orcalike": {},
    "Keras 3": {"keras": "keras", "steps": 20},
    "tf_keras": {"keras": "tf_keras"},
    "tf_keras, legacy Adagrad": {"keras": "tf_keras", "is_legacy": True},
    "1 worker on 1 core": {"workers": 1},
    "2 workers": {"workers": 2},
    "dynamic, 1 worker on 1 core": {"workers": 1, "is_dynamic": True},
    "dynamic, 2 workers": {"workers": 2, "is_dynamic": True},
}
RATIOS = [
    ("10 million rows", "100,000 rows"),
    ("Keras 3", "orcalike"),
    ("tf_keras", "orcalike"),
    ("tf_keras, legacy Adagrad", "orcalike"),
    ("1 worker on 1 core", "2 workers"),
    ("dynamic, 1 worker on 1 core", "dynamic, 2 workers"),
]


def step_seconds(
    rows=MIDDLE, keras=None, workers=0, steps=STEPS, is_legacy=False, is_dynamic=False
):
    """The median over all epochs but the first."""
    data = dlrm.clicks(steps, rows)
    library = importlib.import_module(keras or "keras")
    if keras:
        optimizer = library.optimizers.legacy.Adagrad(0.05) if is_legacy else None
        model = dlrm.model(library, rows, optimizer=optimizer, steps_per_execution=10)
        timer = epoch_timer(library)
        model.fit(*data, dlrm.BATCH, EPOCHS, verbose=0, callbacks=[timer])
        return np.median(np.diff(timer.ends[1:])) / steps
    import orcalike

    def creator(config):
        if workers == 1 and os.getpid() != driver:
            for thread in psutil.Process().threads():
                os.sched_setaffinity(thread.id, [max(os.sched_getaffinity(0))])
        return dlrm.model(importlib.import_module("keras"), rows, is_dynamic=is_dynamic)

    driver, ends = os.getpid(), []
    options = {"num_workers": workers, "cores_per_worker": 1 if workers else None}
    est = orcalike.Estimator.from_keras(creator, **options)
    est.fit(
        data, EPOCHS, dlrm.BATCH, verbose=0, on_epoch=lambda *_: ends.append(time.perf_counter())
    )
    return np.median(np.diff(ends)) / steps


def worker_bytes(workers, ids):
    """The largest worker's own memory after the steps, and at its peak, for so many ids."""
    import keras

    import orcalike

    def own_bytes():
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("RssAnon:")[2].split()[0])

    class Watch(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            readings, done = [], threading.Event()

            def watch():
                while not done.wait(0.005):
                    readings.append(own_bytes())

            self.finish = lambda: (done.set(), max(readings))[1]
            threading.Thread(target=watch, daemon=True).start()

        def on_train_end(self, logs=None):
            result = [own_bytes(), self.finish()]
            Path(folder, str(orcalike.worker_context().rank)).write_text(json.dumps(result))

    x, y = dlrm.clicks(-(-MIDDLE // dlrm.COLUMNS // dlrm.BATCH), MIDDLE)
    every_id = np.arange(len(y)) % (ids // dlrm.COLUMNS)
    x |= {name: every_id for name in x if name != "numbers"}
    orcalike.init(cores=4)
    est = orcalike.Estimator.from_keras(
        lambda config: dlrm.model(keras, ids, is_dynamic=True),
        num_workers=workers,
        cores_per_worker=1,
    )
    with tempfile.TemporaryDirectory() as folder:
        est.fit((x, y), 1, dlrm.BATCH, callbacks=[Watch()], verbose=0)
        return np.max([json.loads(file.read_text()) for file in Path(folder).iterdir()], 0).tolist()


def checkpoint_bytes(is_dynamic):
    """Of a checkpoint with every row, and of the next, after 1% of them have changed."""
    import keras

    import orcalike

    def with_ids(count):
        x, y = dlrm.clicks(-(-count // dlrm.BATCH), MIDDLE)
        return x | {name: np.arange(len(y)) % count for name in x if name != "numbers"}, y

    with tempfile.TemporaryDirectory() as folder:
        est = orcalike.Estimator.from_keras(
            lambda config: dlrm.model(keras, MIDDLE, is_dynamic=is_dynamic),
            num_workers=0,
            model_dir=folder,
        )
        sizes = []
        for count in (MIDDLE // dlrm.COLUMNS, MIDDLE // dlrm.COLUMNS // 100):
            before = set(Path(folder).iterdir())
            est.fit(with_ids(count), 1, dlrm.BATCH, verbose=0)
            sizes.append(sum(x.stat().st_size for x in set(Path(folder).iterdir()) - before))
        return sizes


def in_process(function, **arguments):
    return run_script(Path(__file__).resolve(), function.__name__, json.dumps(arguments))


def speed():
    seconds = {name: [] for name in SIDES}
    for number in range(ROUNDS):
        for name in list(SIDES)[:: -1 if number % 2 else 1]:
            seconds[name].append(1e3 * in_process(step_seconds, **SIDES[name]))
    print_table(["Side", "Step, ms"], [(name, spread(own, 1)) for name, own in seconds.items()])
    for slow, fast in RATIOS:
        ratio = statistics.median(seconds[slow]) / statistics.median(seconds[fast])
        print(f"{slow}, over {fast}: {ratio:.2f}")
    return seconds


def memory():
    """Over the same fit with few ids."""
    added = {}
    for workers in (1, 4):
        many, few = (in_process(worker_bytes, workers=workers, ids=n) for n in (MIDDLE, 2600))
        added[workers] = np.subtract(many, few).tolist()
    rows = [
        (when, f"{one / 1e6:,.0f}", f"{four / 1e6:,.0f}", f"{four / one:.2f}")
        for when, one, four in zip(("After the fit", "At the peak"), *added.values(), strict=True)
    ]
    print_table(["Memory for 4 million ids, MB", "1 worker", "Each of 4", "Ratio"], rows)
    return added


def checkpoints():
    kinds = {"Embedding": False, "DynamicEmbedding": True}
    sizes = {kind: in_process(checkpoint_bytes, is_dynamic=x) for kind, x in kinds.items()}
    rows = [(k, f"{a / 1e6:,.0f}", f"{b / 1e6:.1f}", f"{b / a:.1%}") for k, (a, b) in sizes.items()]
    print_table(["Table", "Full, MB", "After 1% of the rows", "Ratio"], rows)
    return sizes


if __name__ == "__main__":
    if sys.argv[2:] and sys.argv[2].startswith("{"):
        print("RESULT", json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
    else:
        for part in sys.argv[1:] or ["speed", "memory", "checkpoints"]:
            save(f"recommenders_{part}", globals()[part]())
