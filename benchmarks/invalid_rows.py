"""What `on_invalid="null"` costs when half of the rows are bad, as a ratio to clean rows.

It predicts an Arrow table on the driver, so that no engine's own cost hides the difference.
"""

import argparse
import time
import warnings

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf
from reporting import print_table, save

import orcalike

IDS = 1000
# The column that each kind of fault is in, and its value there.
FAULTS = {
    "A null": ("numbers", None),
    "An infinite value": ("numbers", [np.inf] * 8),
    "An array of another length": ("numbers", [1.0]),
    "An id that its dtype cannot hold": ("id", 2**40),
    "An id that the embedding lacks": ("id", IDS),
    "A text on which the transform raises": ("amount", "n/a"),
    "A text that an operation in the model refuses": ("text", "n/a"),
}


def creator(config):
    ids = keras.Input((), dtype="int32", name="id")
    numbers = keras.Input((8,), name="numbers")
    amount = keras.Input((1,), name="parsed")
    text = keras.Input((1,), dtype="string", name="text")
    parsed = keras.layers.Lambda(tf.strings.to_number, output_shape=(1,))(text)
    joined = keras.layers.concatenate(
        [keras.layers.Embedding(IDS, 8)(ids), numbers, amount, parsed]
    )
    output = keras.layers.Dense(1)(keras.layers.Dense(32, "relu")(joined))
    model = keras.Model([ids, numbers, amount, text], output)
    model.compile("sgd", "mse")
    return model


def transform(batch):
    return {"parsed": [float(text) for text in batch["amount"]]}


def measure(rows, rounds, batch_size):
    generator = np.random.default_rng(0)
    clean = {
        "id": generator.integers(IDS, size=rows).tolist(),
        "numbers": generator.normal(size=(rows, 8)).tolist(),
        "amount": [f"{x:.2f}" for x in generator.normal(size=rows)],
        "text": ["1.5"] * rows,
        "label": [0.0] * rows,
    }
    est = orcalike.Estimator.from_keras(creator, num_workers=1, transform=transform)
    est.fit(pa.table(clean), 0, verbose=0)
    is_bad = generator.permutation(rows) < rows // 2

    def timed(table, nulls):
        start = time.perf_counter()
        scored = est.predict(table, batch_size, on_invalid="null")
        assert scored["prediction"].null_count == nulls
        return time.perf_counter() - start

    results = {}
    for fault, (name, value) in FAULTS.items():
        column = [value if bad else own for bad, own in zip(is_bad, clean[name], strict=True)]
        sides = (pa.table(clean), 0), (pa.table(clean | {name: column}), rows // 2)
        seconds = [[timed(*side) for side in sides] for _ in range(rounds + 1)][1:]
        results[fault] = np.median(seconds, axis=0).tolist()
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    warnings.simplefilter("ignore", orcalike.OrcalikeWarning)
    results = measure(options.rows, options.rounds, options.batch_size)
    save("invalid_rows", results)
    lines = [(name, f"{a:.3f}", f"{b:.3f}", f"{b / a:.1f}") for name, (a, b) in results.items()]
    print_table(["Half of the rows have", "Clean rows, s", "With those, s", "Ratio"], lines)
