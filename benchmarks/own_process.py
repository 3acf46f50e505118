"""A whole program on a small pandas table, with `num_workers=0` and with plain Keras."""

import argparse
import json
import statistics
import sys
import time

from reporting import print_table, run_script, save, spread

ROWS, COLUMNS, EPOCHS, BATCH = 5_000, 20, 5, 32
_MOST_RATIO = 1.3


def model_creator(config):
    import keras

    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((COLUMNS,)), *layers])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


def small_table():
    import numpy as np
    import pandas as pd

    values = np.random.default_rng(0).normal(size=(ROWS, COLUMNS))
    features = [f"x{number}" for number in range(COLUMNS)]
    return pd.DataFrame(values, columns=features).assign(label=values.sum(1) > 0), features


def ours():
    import orcalike

    table, features = small_table()
    est = orcalike.Estimator.from_keras(model_creator, num_workers=0)
    return est.fit(table, EPOCHS, BATCH, feature_cols=features, verbose=0)


def plain_keras():
    table, features = small_table()
    x, y = table[features].to_numpy("float32"), table["label"].to_numpy("float32")
    return model_creator({}).fit(x, y, BATCH, EPOCHS, verbose=0).history


SIDES = {"orcalike": ours, "plain Keras": plain_keras}


def compare(rounds):
    results = {side: {"seconds": []} for side in SIDES}
    for side in list(SIDES) * rounds:
        start = time.monotonic()
        results[side] |= run_script(__file__, "--run", side)
        results[side]["seconds"].append(time.monotonic() - start)
    save("own_process", results)
    rows = [(side, spread(x["seconds"], 1), f"{x['loss']:.3f}") for side, x in results.items()]
    print_table(["Side", "Seconds", "Last loss"], rows)
    own, plain = (statistics.median(one["seconds"]) for one in results.values())
    print(f"orcalike takes {own / plain:.2f} times as long")
    if results["orcalike"]["has_ray"]:
        sys.exit("Ray has been imported")
    if own / plain > _MOST_RATIO:
        sys.exit(f"That is more than {_MOST_RATIO} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--run", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        loss = SIDES[options.run]()["loss"][-1]
        print("RESULT", json.dumps({"loss": loss, "has_ray": "ray" in sys.modules}))
    else:
        compare(options.rounds)
