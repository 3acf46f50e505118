"""The self-check's part of a cold start: from a new process to the end of its first step."""

import argparse
import json
import sys
import time

import numpy as np
import psutil
from reporting import print_table, run_script, save, spread
from workloads import WIDE


def wide(keras):
    return WIDE.model(keras)


def recurrent(keras):
    layers = keras.layers.Embedding(1000, 32, mask_zero=True), keras.layers.LSTM(32)
    model = keras.Sequential([keras.Input((50,)), *layers, keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


def mobilenet(keras):
    model = keras.applications.MobileNetV2((96, 96, 3), weights=None, classes=2)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def transformer(keras):
    import keras_hub

    tokens = keras.Input((32,), dtype="int32")
    values = keras_hub.layers.TokenAndPositionEmbedding(30_000, 32, 384)(tokens)
    for _ in range(6):
        values = keras_hub.layers.TransformerEncoder(1536, 12, dropout=0.1)(values)
    model = keras.Model(tokens, keras.layers.Dense(2, "softmax")(values[:, 0]))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


MODELS = {build.__name__: build for build in (wide, recurrent, mobilenet, transformer)}


def cold_start(build):
    import orcalike

    def model_creator(config):
        import keras

        return build(keras)

    est = orcalike.Estimator.from_keras(model_creator, num_workers=2, check="raise")
    import keras

    class Clock(keras.callbacks.Callback):
        """The check runs between these two hooks, and so does the reading of the first rows."""

        def on_epoch_begin(self, epoch, logs=None):
            self.before = time.time()

        def on_train_batch_begin(self, batch, logs=None):
            self.after = time.time()

        def on_train_batch_end(self, batch, logs=None):
            self.end = time.time()

    shape, generator = est.get_model().input_shape[1:], np.random.default_rng(0)
    data = generator.integers(1, 9, (16, *shape)), generator.integers(2, size=16)
    est.fit(data, batch_size=16, callbacks=[clock := Clock()], verbose=0)
    return {"check": clock.after - clock.before, "all": clock.end - psutil.Process().create_time()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print("RESULT", json.dumps(cold_start(MODELS[options.models[0]])))
        return
    results = {
        name: [run_script(sys.argv[0], "--child", "--models", name) for _ in range(options.runs)]
        for name in options.models
    }
    print_table(
        ["Model", "Cold start, s", "Of which the check, s", "Added, %"],
        [
            (
                name,
                spread([run["all"] for run in runs], 1),
                spread([run["check"] for run in runs], 2),
                spread([100 * run["check"] / (run["all"] - run["check"]) for run in runs], 1),
            )
            for name, runs in results.items()
        ],
    )
    save("self_check", results)


if __name__ == "__main__":
    main()
