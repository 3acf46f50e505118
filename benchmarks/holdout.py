"""How the time of `validation_split` grows with ten times the blocks, and so the rows.

The tables are Ray Datasets of 4 numbers and a label. The sizes take turns for three rounds.
"""

import itertools
import statistics
import time
from unittest import mock

import keras
import numpy as np
import pyarrow as pa
import ray
from reporting import print_table, save, spread

import orcalike
from orcalike.data.batches.holdout import Holdout

WIDTH, ROWS_A_BLOCK, ROUNDS = 4, 60_000, 3
BLOCKS = (15, 150, 1500)


def model_creator(config):
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def random_rows(batch):
    values = np.random.default_rng(batch["id"][0]).random((len(batch["id"]), WIDTH), "float32")
    features = pa.FixedSizeListArray.from_arrays(values.ravel(), WIDTH)
    return pa.table({"features": features, "label": values[:, 0]})


def seconds_to_split(est, blocks):
    ids = ray.data.range(blocks * ROWS_A_BLOCK, override_num_blocks=blocks)
    seconds, split = [], Holdout.split

    def timed(holdout, table, *arguments):
        assert len(table.entries) == blocks
        start = time.perf_counter()
        parts = split(holdout, table, *arguments)
        seconds.append(time.perf_counter() - start)
        return parts

    with mock.patch.object(Holdout, "split", timed):
        est.fit(ids.map_batches(random_rows, batch_size=None), 0, validation_split=0.1, verbose=0)
    return seconds[0]


if __name__ == "__main__":
    results = {blocks: [] for blocks in BLOCKS}
    with orcalike.init(), orcalike.Estimator.from_keras(model_creator, num_workers=1) as est:
        seconds_to_split(est, BLOCKS[0])
        for number in range(ROUNDS):
            for blocks in BLOCKS[:: -1 if number % 2 else 1]:
                results[blocks].append(seconds_to_split(est, blocks))
    save("holdout", results)
    rows = [(blocks, f"{blocks * ROWS_A_BLOCK:,}", spread(x, 1)) for blocks, x in results.items()]
    print_table(["Blocks", "Rows", "Seconds"], rows)
    for few, many in itertools.pairwise(map(statistics.median, results.values())):
        print(f"Ten times the blocks take {many / few:.1f} times as long")
