"""How a worker's peak memory and the time of a fit grow with ten times the rows.

Each size runs in a process and a cluster of its own: the wide table as a Spark DataFrame over
Parquet files, two epochs on two workers. The object store and the shuffle memory are smaller than
the smaller table. Time covers conversion and training, after a small fit has warmed everything up.
Memory leaves out the pages of mapped files, which the kernel takes back when it needs them.
"""

import argparse
import json
import tempfile
import time

import psutil
from reporting import run_script
from workloads import WIDE

ROWS_A_FILE = 50_000


def measure(folder):
    import keras

    import orcalike

    class PeakMemory(keras.callbacks.Callback):
        mebibytes = 0

        def on_train_batch_end(self, batch, logs=None):
            memory = psutil.Process().memory_info()
            self.mebibytes = max(self.mebibytes, (memory.rss - memory.shared) / 2**20)

    context = orcalike.init(object_store_memory="150m", shuffle_memory="64m")
    df = context.spark.read.parquet(folder)
    est = orcalike.Estimator.from_keras(lambda config: WIDE.model(keras), num_workers=2)
    est.fit(df.limit(8192), batch_size=4096, verbose=0)
    start = time.perf_counter()
    est.fit(df, epochs=2, batch_size=4096, callbacks=[peak := PeakMemory()], verbose=0)
    return time.perf_counter() - start, peak.mebibytes


def compare(rows):
    results = []
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            WIDE.write(folder, count, files=max(count // ROWS_A_FILE, 1))
            results.append(run_script(__file__, "--data", folder))
        print(f"{count:>11,} rows: {results[-1][0]:6.1f} s, peak {results[-1][1]:,.0f} MiB")
    (seconds, memory), (more_seconds, more_memory) = results
    print(f"time x{more_seconds / seconds:.1f}, peak memory {more_memory / memory - 1:+.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=600_000)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.data:
        print("RESULT", json.dumps(measure(arguments.data)))
    else:
        compare(arguments.rows)
