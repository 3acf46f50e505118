"""`adapt` beside Keras's own, on a table of 13 numeric and 26 string columns.

Both sides start from the same Parquet files, and must end with the same state. Keras gets each
column as one array, which is its fastest form.
"""

import argparse
import sys
import tempfile
import time

import keras
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from reporting import print_race, save

import orcalike
from orcalike.datasets import TabularDataset

NUMBERS, STRINGS = [f"n{i}" for i in range(13)], [f"s{i}" for i in range(26)]
MOST_TERMS = 10_000


def write_table(folder, rows, files=8):
    """From 10 to a million possible values a column, a few of them frequent."""
    generator, count = np.random.default_rng(0), rows // files
    for number in range(files):
        columns = {name: generator.lognormal(size=count).astype("float32") for name in NUMBERS}
        for name, size in zip(STRINGS, np.geomspace(10, 10**6, 26).astype(int), strict=True):
            ids = generator.zipf(1.1, count) % size + 10**7
            columns[name] = pc.cast(pa.array(ids), pa.string())
        pq.write_table(pa.table(columns), f"{folder}/{number}.parquet")


def preprocessing():
    lookups = {name: keras.layers.StringLookup(MOST_TERMS, name=f"{name}_ids") for name in STRINGS}
    return keras.layers.Normalization(name="scale"), lookups


def model_creator(config):
    scale, lookups = preprocessing()
    inputs = [keras.Input((13,)), *(keras.Input((), dtype="string") for _ in STRINGS)]
    ids = [lookup(x) for lookup, x in zip(lookups.values(), inputs[1:], strict=True)]
    parts = [scale(inputs[0]), *(keras.layers.Embedding(MOST_TERMS, 2)(x) for x in ids)]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))
    model.compile("sgd", "mse")
    return model


def plain_keras(folder):
    table, (scale, lookups) = pq.read_table(folder), preprocessing()
    scale.adapt(np.stack([table[name].to_numpy() for name in NUMBERS], axis=1))
    for name, lookup in lookups.items():
        lookup.adapt(table[name].to_numpy())
    return scale, lookups


def compare(folder, rounds):
    est = orcalike.Estimator.from_keras(model_creator, num_workers=2)
    table, columns = TabularDataset.from_parquet_files(folder), [NUMBERS, *STRINGS]
    est.adapt(table, feature_cols=columns, max_rows=1000)  # waits for the workers
    seconds = {"orcalike": [], "Keras": []}
    for _ in range(rounds):
        start = time.perf_counter()
        est.adapt(table, feature_cols=columns)
        between = time.perf_counter()
        scale, lookups = plain_keras(folder)
        seconds["orcalike"].append(between - start)
        seconds["Keras"].append(time.perf_counter() - between)
    ours = est.get_model()
    same = [ours.get_layer(x.name).get_vocabulary() == x.get_vocabulary() for x in lookups.values()]
    if not all(same) or not np.allclose(ours.get_layer("scale").mean, scale.mean, rtol=1e-3):
        sys.exit("The two sides learned different states")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_table(scratch, options.rows)
        results = compare(scratch, options.rounds)
    save("adapt", results)
    print_race(results)
