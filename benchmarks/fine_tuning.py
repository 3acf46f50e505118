"""Measures what a LoRA fit pays for its checkpoints, against plain Keras that writes none.

The model is a BERT with random weights of about 100 MB. Each side is a child of this process, and
the sides take turns. The first epoch, which traces the step, is left out.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from reporting import epoch_timer, print_table, run_script, save, spread

STEPS, BATCH, LENGTH, EPOCHS = 20, 16, 32, 5
WORDS = 30_522
SIDES = {"plain Keras": None, "`num_workers=0`": 0, "two workers": 2}


def model_creator(config):
    import keras
    from keras_hub import models

    backbone = models.BertBackbone(WORDS, 3, 8, 512, 2048, max_sequence_length=LENGTH)
    backbone.enable_lora(4)
    model = models.BertTextClassifier(backbone, 2, None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss, jit_compile=False)
    return model


def rows():
    tokens = np.random.default_rng(0).integers(WORDS, size=(STEPS * BATCH, LENGTH), dtype="int32")
    mask = np.ones_like(tokens)
    return {"token_ids": tokens, "padding_mask": mask, "segment_ids": 0 * mask}, tokens[:, 0] % 2


def megabytes(variables):
    return sum(variable.numpy().nbytes for variable in variables) / 1e6


def measure(workers):
    import keras

    timer = epoch_timer(keras)
    arguments = {"batch_size": BATCH, "epochs": EPOCHS, "callbacks": [timer], "verbose": 0}
    if workers is None:
        model = model_creator({})
        model.fit(*rows(), **arguments)
        trained = megabytes(model.trainable_weights + model.optimizer.variables)
        result = {"whole": megabytes(model.weights), "trained": trained}
    else:
        import orcalike

        with tempfile.TemporaryDirectory() as folder:
            options = {"num_workers": workers, "model_dir": folder, "seed": 0}
            history = orcalike.Estimator.from_keras(model_creator, **options).fit(
                rows(), **arguments
            )
            last = max(Path(folder).glob("checkpoint-*")).stat().st_size / 1e6
        result = {"checkpoint": last, "commit": statistics.median(history.checkpoint_seconds[1:])}
    return result | {"epoch": statistics.mean(np.diff(timer.ends)[1:])}


def main(rounds):
    results = {side: [] for side in SIDES}
    for _ in range(rounds):
        for side in SIDES:
            results[side].append(run_script(__file__, "--side", side))
    plain = results["plain Keras"]
    print(f"{plain[0]['whole']:.0f} MB of weights; {plain[0]['trained']:.2f} MB train, with Adam's")
    table = []
    for side, runs in results.items():
        seconds = [run["epoch"] for run in runs]
        speed = statistics.median(run["epoch"] for run in plain) / statistics.median(seconds)
        row = [side, spread(seconds, 2), f"{speed:.2f}", "", ""]
        if "checkpoint" in runs[0]:
            size = runs[0]["checkpoint"]
            row[3] = spread([1000 * run["commit"] for run in runs])
            row[4] = f"{size:.2f} MB, {size / plain[0]['trained']:.2f} times what trains"
        table.append(row)
    print_table(["Side", "Seconds an epoch", "Speed", "Commit, ms", "A later checkpoint"], table)
    save("fine_tuning", results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        print("RESULT", json.dumps(measure(SIDES[given.side])), flush=True)
    else:
        main(given.rounds)
