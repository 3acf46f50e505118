"""Trains on a folder of JSON files, which never has to fit in memory, with no Spark.

Usage: python tutorials/json_folder.py [FOLDER]

It first fills the folder with synthetic sensor traces, one file a day.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np

import orcalike
from orcalike.datasets import FileDataset

LENGTH = 32


def write_traces(folder, days=20, a_day=100):
    generator = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for day in range(days):
        traces = generator.normal(0, 0.3, (a_day, LENGTH))
        faulty = generator.random(a_day) < 0.5
        traces[faulty, generator.integers(LENGTH, size=faulty.sum())] += 3
        events = [
            {"sensor": {"trace": trace.round(3).tolist()}, "state": "faulty" if bad else "sound"}
            for trace, bad in zip(traces, faulty, strict=True)
        ]
        (folder / f"day-{day}.json").write_text(json.dumps({"events": events}))


def decode(path, content):
    """A file's rows. Where they outgrow the cluster's memory, each epoch reads the files again."""
    events = json.loads(content)["events"]
    return [{"features": one["sensor"]["trace"], "label": one["state"]} for one in events]


def model_creator(config):
    model = keras.Sequential(
        [
            keras.Input((LENGTH, 1)),
            keras.layers.Conv1D(8, 3, activation="relu"),
            keras.layers.GlobalMaxPooling1D(),
            keras.layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    return model


def main(folder="outputs/traces"):
    write_traces(Path(folder))
    paths = FileDataset.from_files(f"{folder}/*.json").paths
    train, test = (FileDataset.from_files(part, decode) for part in (paths[:-4], paths[-4:]))
    est = orcalike.Estimator.from_keras(
        model_creator, num_workers=2, classes=["sound", "faulty"], seed=0
    )
    est.fit(train, epochs=5, batch_size=64)
    return est.evaluate(test)["accuracy"]


if __name__ == "__main__":
    main(*sys.argv[1:2])
