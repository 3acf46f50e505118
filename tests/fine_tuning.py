"""Pretrained models with their dropout and BatchNormalization live, and rows to fine-tune them on.

As a script, it trains one of them in plain Keras from the state in a file, and stores the result.
"""

import sys

import keras
import numpy as np
from pretrained import RESNET, folder_of

FIT = {"batch_size": 9, "epochs": 1, "shuffle": False, "verbose": 0}
ROWS = 40


def creator(config):
    from keras_hub import models

    if config["is_resnet"]:
        options = {"num_classes": 2, "dropout": 0.2, "preprocessor": None}
        model = models.ImageClassifier.from_preset(config["folder"], **options)
    else:
        model = models.DistilBertTextClassifier.from_preset(
            config["folder"], num_classes=2, preprocessor=None
        )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.001, momentum=0.9), loss, jit_compile=False)
    return model


def config_of(name):
    return {"folder": folder_of(name), "is_resnet": name == RESNET}


def rows_for(name):
    from sklearn.datasets import load_sample_images

    generator = np.random.default_rng(0)
    labels = np.arange(ROWS) % 2
    if name == RESNET:
        photos = np.stack(load_sample_images().images).astype("f4") / 64 - 2
        places = zip(labels, *generator.integers(350, size=(2, ROWS)), strict=True)
        return np.stack([photos[n, y : y + 64, x : x + 64] for n, y, x in places]), labels
    mask = np.arange(16) < generator.integers(4, 17, (ROWS, 1))
    tokens = generator.integers(2000, 9000, (ROWS, 16)) * mask
    return {"token_ids": tokens, "padding_mask": mask.astype("i4")}, labels


def store(model, path):
    """With the states of its generators. Each name begins with the variable's kind."""
    np.savez(path, **{f"{kind_of(x)} {n}": x.numpy() for n, x in enumerate(model.variables)})


def kind_of(variable):
    if variable.trainable:
        return "weights"
    return "statistics" if variable.dtype == "float32" else "generators"


if __name__ == "__main__":
    name, first, result = sys.argv[1:]
    plain = creator(config_of(name))
    for variable, value in zip(plain.variables, np.load(first).values(), strict=True):
        variable.assign(value)
    plain.fit(*rows_for(name), **FIT)
    store(plain, result)
