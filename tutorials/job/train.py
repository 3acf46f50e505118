"""Trains on a registered dataset with a column `label`, and registers the model.

Run `register.py` first. Then any of these:

    orcalike submit tutorials/job/train.py --input iris --experiment flowers -- iris
    ray job submit --working-dir tutorials/job -- python train.py iris
    python tutorials/job/train.py iris
"""

import argparse
from pathlib import Path

import keras

import orcalike
from orcalike.datasets import named_input


def model_creator(config):
    classes = config["classes"]
    model = keras.Sequential(
        [
            keras.Input((config["features"],)),
            keras.layers.Normalization(),
            keras.layers.Dense(16, activation="relu"),
            keras.layers.Dense(len(classes), "softmax") if classes else keras.layers.Dense(1),
        ]
    )
    loss, metric = ("sparse_categorical_crossentropy", "accuracy") if classes else ("mse", "mae")
    model.compile(keras.optimizers.Adam(config["lr"]), loss, metrics=[metric])
    return model


def main(name, epochs, lr):
    table = named_input(name)
    features = [column for column in table.schema.names if column != "label"]
    labels = table.keep_columns("label").to_pandas()["label"]
    classes = sorted(set(labels)) if isinstance(labels[0], str) else None

    config = {"features": len(features), "classes": classes, "lr": lr}
    est = orcalike.Estimator.from_keras(model_creator, config=config, classes=classes, seed=0)
    train, test = table.random_split(0.8, seed=0)
    history = est.fit(train, epochs, 16, feature_cols=features, validation_data=test)

    Path("outputs").mkdir(exist_ok=True)
    history.to_pandas().to_csv("outputs/history.csv")
    print(f"Registered {est.register(name).uri}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name", help="of the input, and of the model")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.05)
    main(**vars(parser.parse_args()))
