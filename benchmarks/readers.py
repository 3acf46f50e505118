"""How the readers and `predict` grow with columns and files, and how soon bad input is refused.

Each measurement has a process of its own. Memory is the peak of Python's heap and Arrow's pool,
which leaves out what the imports take.
"""

import argparse
import gzip
import json
import resource
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from reporting import print_table, run_script, save

from orcalike import DataError, Estimator
from orcalike.datasets import FileDataset, TabularDataset

SIZES = {"columns": (1000, 10_000), "files": (500, 5000)}
WORKLOADS = {
    "columns": ("csv", "json", "parquet", "predict"),
    "files": ("csv", "json", "parquet", "files"),
}
READERS = {
    "csv": TabularDataset.from_delimited_files,
    "json": TabularDataset.from_json_files,
    "parquet": TabularDataset.from_parquet_files,
}
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}
ROWS, CAP = 20, 3 * 2**30
MEBIBYTE = 2**20
COUNTING_POOL = pa.proxy_memory_pool(pa.default_memory_pool())
# The start of a file, and a mebibyte that follows it so many times.
BAD_INPUT = {
    "An unclosed quote, and short lines": (b'a,b\n1,"open\n', b"x\n" * (MEBIBYTE // 2), 1024),
    "An unclosed quote, and long lines": (b'a,b\n1,"open\n', b"x" * (MEBIBYTE - 1) + b"\n", 1024),
    "One line": (b"a,b\n1,", b"x" * MEBIBYTE, 1024),
    "Empty lines": (b"", b"\n" * MEBIBYTE, 1024),
    "A header of 50 million commas": (b"a", b"," * MEBIBYTE, 48),
    "A row of 50 million commas": (b"a,b\n1,2\n3,4\n", b"1," * (MEBIBYTE // 2), 48),
    "JSON: an unclosed string": (b'{"a": "', b"x" * MEBIBYTE, 1024),
    "JSON: nesting": (b'{"a": ', b"[" * MEBIBYTE, 1024),
    "JSON: a map keyed by id": (
        b"".join(b'{"by": {"u%d": 1}}\n' % n for n in range(20_000)),
        b"",
        0,
    ),
    "A preview": (b"a,b\n", b"1,2\n" * (MEBIBYTE // 4), 1024),
}


def prepared(workload, folder, columns, files):
    values = np.random.default_rng(0).normal(size=(ROWS, columns)).round(4)
    frame = pd.DataFrame(values).add_prefix("column ")
    if workload == "predict":
        import keras

        est = Estimator.from_keras(
            lambda _: keras.Sequential([keras.Input((columns,)), keras.layers.Dense(1)])
        )
        return lambda: len(est.predict(frame, feature_cols=list(frame)))
    folder.mkdir()
    for number in range(files):
        WRITERS.get(workload, WRITERS["csv"])(frame, folder / f"part-{number}")
    if workload == "files":
        return lambda: (
            ROWS * FileDataset.from_files(folder).as_source().lazy_table.to_arrow().num_rows
        )
    return lambda: READERS[workload](folder).to_arrow().num_rows


def measure(what, workload, axis, size, folder):
    shape = {"columns": 10, "files": 1, axis: int(size)}
    prepared(workload, folder / "warm-up", columns=3, files=1)()
    run = prepared(workload, folder / "data", **shape)
    if what == "memory":
        pa.set_memory_pool(COUNTING_POOL)
        tracemalloc.start()
    start = time.perf_counter()
    assert run() == ROWS * shape["files"]
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    print("RESULT", (peak + COUNTING_POOL.max_memory()) / MEBIBYTE if what == "memory" else seconds)


def refuse(name, folder):
    start, block, times = BAD_INPUT[name]
    (path := folder / "input.gz").write_bytes(gzip.compress(start) + gzip.compress(block) * times)
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    began, dataset = time.perf_counter(), READERS["json" if "JSON" in name else "csv"](path)
    try:
        shown = dataset._repr_html_() if name == "A preview" else dataset.to_arrow()
        assert "read at first use" in shown
    except DataError as error:
        assert "limit" in str(error), error
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print("RESULT", json.dumps([time.perf_counter() - began, peak]))


def growth(what, workload, axis, runs):
    command = __file__, "--measure", what, workload, axis
    rounds = [[run_script(*command, size) for size in SIZES[axis]] for _ in range(runs)]
    small, large = np.median(rounds, axis=0)
    return f"{small:.2f} to {large:.2f}", f"{large / small:.1f}"


def report(runs):
    rows = [
        [name, axis, *growth("time", name, axis, runs), *growth("memory", name, axis, 1)]
        for axis, names in WORKLOADS.items()
        for name in names
    ]
    print_table(["Workload", "10 times the", "Seconds", "Ratio", "MiB", "Ratio"], rows)
    refusals = {name: run_script(__file__, "--refuse", name) for name in BAD_INPUT}
    shown = [
        (name, f"{seconds:.1f}", f"{peak / MEBIBYTE:,.0f}")
        for name, (seconds, peak) in refusals.items()
    ]
    print_table(["Input", "Seconds", "Peak of the process, in MiB"], shown)
    save("readers", {"growth": rows, "refusals": refusals})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    parser.add_argument("--refuse", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.measure:
            measure(*arguments.measure, Path(scratch))
        elif arguments.refuse:
            refuse(arguments.refuse, Path(scratch))
        else:
            report(arguments.runs)
