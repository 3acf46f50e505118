"""Tables and models for thresholds, lists of labels, and labels that are missing."""

import keras
import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(61, 3)).astype("f4")
FLAGS = X + GENERATOR.normal(0, 0.7, X.shape) > 0.6
TAGS = ["red", "round", "ripe"]
VERDICTS = ["fine", "fraud"]
ROWS = pd.DataFrame({"features": list(X), "label": np.where(FLAGS[:, 0], "fraud", "fine")})
TAGGED = ROWS.assign(
    label=[[tag for tag, has in zip(TAGS, row, strict=True) if has] for row in FLAGS]
)


def classifier(config):
    units, activation = config.get("units", 1), config.get("activation", "sigmoid")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(units, activation)])
    losses = keras.losses
    loss = losses.SparseCategoricalCrossentropy if units == 2 else losses.BinaryCrossentropy
    model.compile(keras.optimizers.SGD(0.5), loss(from_logits=activation is None))
    return model


def best_threshold(labels, probabilities, min_precision=None, weights=None):
    """By scikit-learn's curve."""
    curve = precision_recall_curve(labels, probabilities, sample_weight=weights)
    precisions, recalls, thresholds = (values[: len(curve[2])] for values in curve)
    if min_precision is None:
        return thresholds[np.argmax(precisions * recalls / (precisions + recalls + 1e-30))]
    reached = np.where(precisions >= min_precision, recalls, 0)
    return thresholds[reached == reached.max()].max()
