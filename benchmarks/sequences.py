"""What uneven rows and windows cost, in one process.

The texts have log-normal lengths. Each side trains one epoch to trace its step, and the sides then
take turns for five epochs. Memory is measured in a process of its own.
"""

import ctypes
import json
import resource
import statistics
import sys
import time

import keras
import numpy as np
import psutil
import pyarrow as pa
import tensorflow as tf
from reporting import epoch_timer, print_table, run_script, save, spread

import orcalike

TEXTS, WORDS, LONGEST, BATCH, ROUNDS = 20_000, 2000, 400, 32, 5
BOUNDARIES = sorted({round(4 * 1.25**n) for n in range(21)})
SERIES, DAYS, FEATURES, LENGTH = 1000, 10_000, 4, 100
MODELS = {
    "Mean of embeddings": lambda: keras.layers.GlobalAveragePooling1D(),
    "GRU": lambda: keras.layers.GRU(32),
}


def model_creator(config):
    layers = [keras.layers.Embedding(WORDS, 32, mask_zero=True), MODELS[config["model"]]()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse", **config.get("options", {}))
    return model


def texts():
    generator = np.random.default_rng(0)
    lengths = np.minimum(generator.lognormal(3, 0.9, TEXTS).astype(int) + 1, LONGEST)
    return [generator.integers(1, WORDS, length, "int32") for length in lengths]


def ours(model, rows, **options):
    """Returns a function that gives the seconds of one epoch, without the reading of the table."""
    table = pa.table({"features": list(rows), "label": np.zeros(len(rows), "float32")})
    est = orcalike.Estimator.from_keras(model_creator, config={"model": model}, num_workers=0)
    return timed(lambda timer: est.fit(table, 1, BATCH, callbacks=[timer], verbose=0, **options))


def plain(model, rows, **options):
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(rows), list(map(len, rows)))
    data = tf.data.Dataset.from_tensor_slices(ragged).map(lambda x: (x, 0.0)).cache()
    data = data.shuffle(len(rows)).bucket_by_sequence_length(
        lambda x, _: tf.shape(x)[0], BOUNDARIES, [BATCH] * (len(BOUNDARIES) + 1)
    )
    net = model_creator({"model": model, "options": options})
    return timed(lambda timer: net.fit(data.prefetch(-1), callbacks=[timer], verbose=0))


def timed(fit):
    def seconds():
        timer = epoch_timer(keras)
        fit(timer)
        return timer.ends[1] - timer.ends[0]

    seconds()
    return seconds


def race(model):
    rows = texts()
    sides = {
        "shuffled": ours(model, rows),
        "with a row of 5,000": ours(model, [*rows[1:], np.ones(5000, "int32")]),
        "fixed padding": ours(model, keras.utils.pad_sequences(rows, LONGEST, padding="post")),
        "bucket_by_length": ours(model, rows, bucket_by_length=True),
        "tf.data's buckets": plain(model, rows),
        "the same, 32 steps a call": plain(model, rows, steps_per_execution=32),
    }
    seconds = {side: [] for side in sides}
    for number in range(ROUNDS):
        for side in list(sides)[:: -1 if number % 2 else 1]:
            seconds[side].append(sides[side]())
    return seconds


def resident():
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_full_info().rss


def memory_of_windows():
    """Beyond what the process holds with the table itself, after a fit on a few rows."""

    def creator(config):
        model = keras.Sequential([keras.Input((LENGTH, FEATURES)), keras.layers.Flatten()])
        model.add(keras.layers.Dense(1))
        model.compile("sgd", "mse")
        return model

    def fit(rows):
        examples = orcalike.datasets.windows(rows, LENGTH, time_col="day", series_col="series")
        noting = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: held.append(resident()))
        options = {"feature_cols": names, "label_cols": names[0], "steps_per_epoch": 200}
        est.fit(examples, 2, 256, callbacks=[noting], verbose=0, **options)

    generator = np.random.default_rng(0)
    names = [f"x{number}" for number in range(FEATURES)]
    columns = {name: generator.random(SERIES * DAYS, "float32") for name in names}
    series, day = np.divmod(generator.permutation(SERIES * DAYS), DAYS)
    table = pa.table({"series": series, "day": day, **columns})
    est = orcalike.Estimator.from_keras(creator, num_workers=0)
    held = []
    fit(table.filter(series == 0))
    before = resident()
    start = time.perf_counter()
    fit(table)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "table": table.nbytes,
        "held": (max(held[2:]) - before) / table.nbytes,
        "peak": (peak - before) / table.nbytes,
        "seconds": time.perf_counter() - start,
    }


def main():
    results = {model: race(model) for model in MODELS}
    rows = [[side, *(spread(x[side], 2) for x in results.values())] for side in results["GRU"]]
    print_table(["Seconds an epoch", *MODELS], rows)
    for model, seconds in results.items():
        usual, long, fixed, buckets, *theirs = map(statistics.median, seconds.values())
        print(
            f"{model}: the long row takes {long / usual:.2f} times as long. Buckets are "
            f"{fixed / buckets:.1f} times as fast as fixed padding, and "
            f"{min(theirs) / buckets:.2f} times as fast as the better plain Keras."
        )
    memory = run_script(__file__, "memory")
    print(
        f"Windows of {LENGTH} hold {memory['held']:.2f} times the table's "
        f"{memory['table'] / 1e6:.0f} MB, and {memory['peak']:.2f} times while they are sorted."
    )
    save("sequences", results | {"memory": memory})


if __name__ == "__main__":
    if sys.argv[1:] == ["memory"]:
        print("RESULT", json.dumps(memory_of_windows()))
    else:
        main()
