"""A text classifier in BigDL Orca's style, from a `data_creator`.

Usage: python tutorials/orca/text.py [FOLDER]

The reviews are synthetic: one word among ten gives each away.
"""

import sys

import numpy as np
import tensorflow as tf

from orcalike.compat import init_orca_context, stop_orca_context
from orcalike.compat.learn.tf2 import Estimator

PLAIN = ["the", "film", "plot", "cast", "was", "quite", "and", "very", "long", "score"]
TELLING = [["dull", "awful", "clumsy"], ["superb", "moving", "witty"]]


def data_creator(config, batch_size):
    generator = np.random.default_rng(config["split"])
    labels = generator.integers(2, size=config["rows"])
    words = ([*generator.choice(PLAIN, 9), generator.choice(TELLING[label])] for label in labels)
    texts = [" ".join(generator.permutation(review)) for review in words]
    return tf.data.Dataset.from_tensor_slices((texts, labels)).shuffle(1000).batch(batch_size)


def model_creator(config):
    layers, words = tf.keras.layers, [*PLAIN, *TELLING[0], *TELLING[1]]
    return tf.keras.Sequential(
        [
            tf.keras.Input(shape=1, dtype="string"),
            layers.experimental.preprocessing.TextVectorization(vocabulary=words),
            layers.Embedding(len(words) + 2, 8),
            layers.GlobalMaxPooling1D(),
            layers.Dense(1, activation="sigmoid"),
        ]
    )


def compile_args_creator(config):
    optimizer = tf.keras.optimizers.Adam(0.02)
    return {"optimizer": optimizer, "loss": "binary_crossentropy", "metrics": ["accuracy"]}


def main(folder="outputs/reviews"):
    est = Estimator.from_keras(
        model_creator=model_creator,
        compile_args_creator=compile_args_creator,
        config={"rows": 1000},
        workers_per_node=2,
    )
    est.fit(data_creator, epochs=3, batch_size=50, data_config={"split": 0})
    est.save(folder)  # a SavedModel

    est = Estimator.from_keras(config={"rows": 200}, workers_per_node=2)
    est.load(folder)
    return est.evaluate(data_creator, batch_size=50, data_config={"split": 1})[
        "validation_accuracy"
    ]


if __name__ == "__main__":
    init_orca_context(runtime="ray", cores=2)
    main(*sys.argv[1:2])
    stop_orca_context()
