"""Kills a worker every minute of a long fit with a spare, and measures the throughput that is left.

The host's speed drifts, so the calm throughput comes from the same fit: from the epochs that lie
wholly in the second half of a minute, when the next spare has long been started.
"""

import argparse
import itertools
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

from recovery import model_creator, wait_until, wide_arrays
from reporting import save

import orcalike

PERIOD_S, ROWS, BATCH = 60, 2**17, 256


def notes(folder, seconds):
    import keras

    class Notes(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            (folder / f"rank {orcalike.worker_context().rank}").write_text(str(os.getpid()))

        def on_epoch_end(self, epoch, logs=None):
            self.ends = [*getattr(self, "ends", []), time.time()]
            (folder / "has begun").touch()
            self.model.stop_training = self.ends[-1] - self.ends[0] > seconds

    return Notes()


def kill_every_minute(folder, count, moments):
    wait_until((folder / "has begun").exists)
    for number in range(count):
        time.sleep(max(moments[0] + number * PERIOD_S - time.time(), 0) if moments else 1)
        moments.append(time.time())
        os.kill(int((folder / f"rank {number % 2}").read_text()), signal.SIGKILL)


def measure(folder, kills, communication):
    options = {"spare_workers": 1, "max_failures": kills, "communication": communication}
    est = orcalike.Estimator.from_keras(model_creator, num_workers=2, **options)
    moments, noted = [], notes(folder, kills * PERIOD_S)
    threading.Thread(target=kill_every_minute, args=(folder, kills, moments), daemon=True).start()
    est.fit(wide_arrays(ROWS), 10**6, BATCH, callbacks=[noted], verbose=0)
    epochs = list(itertools.pairwise(noted.ends))
    calm = [
        end - start
        for start, end in epochs
        if any(kill + PERIOD_S / 2 < start and end < kill + PERIOD_S for kill in moments)
    ]
    return {
        "kills": len(moments),
        "with kills": ROWS * len(epochs) / (noted.ends[-1] - noted.ends[0]),
        "calm": ROWS * len(calm) / sum(calm),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--communication", default="auto")
    options = parser.parse_args()
    with orcalike.init(), tempfile.TemporaryDirectory() as scratch:
        found = measure(Path(scratch), options.kills, options.communication)
    save("repeated_kills", found)
    print(
        f"With {found['kills']} kills: {found['with kills']:,.0f} rows a second, which is "
        f"{found['with kills'] / found['calm']:.1%} of the calm {found['calm']:,.0f}"
    )
