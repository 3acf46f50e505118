"""Warm training speed on the wide table: orcalike beside the stock recipe, in one run.

The table has 69 float32 features and a label; the model is Dense 100-100-100-1 with MSE and SGD
with momentum. Each side runs in a process and a cluster of its own, in turns, from the same
Parquet files, with two workers. A side's figure is the median over its epochs but the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FEATURES = 69
WORKERS = 2


def write_table(folder, rows, files=8):
    generator = np.random.default_rng(0)
    slopes = generator.normal(size=FEATURES).astype("float32") / FEATURES**0.5
    for number in range(files):
        x = generator.standard_normal((rows // files, FEATURES), dtype="float32")
        features = pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES)
        table = pa.table({"features": features.cast(pa.list_(pa.float32())), "label": x @ slopes})
        pq.write_table(table, Path(folder, f"{number}.parquet"))


def wide_model(keras):
    hidden = [keras.layers.Dense(100, activation="relu") for _ in range(3)]
    model = keras.Sequential([keras.Input((FEATURES,)), *hidden, keras.layers.Dense(1)])
    # The same first weights in both versions of Keras, so that losses can be compared.
    generator = np.random.default_rng(0)
    for layer in model.layers:
        kernel, bias = layer.get_weights()
        limit = (6 / sum(kernel.shape)) ** 0.5
        layer.set_weights([generator.uniform(-limit, limit, kernel.shape), bias])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model


def epoch_timer(keras):
    class EpochTimer(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.ends = [time.perf_counter()]

        def on_epoch_end(self, epoch, logs=None):
            self.ends.append(time.perf_counter())

    return EpochTimer()


def run_orcalike(options):
    import keras

    import orcalike

    df = orcalike.init().spark.read.parquet(options.data)
    est = orcalike.Estimator.from_keras(lambda config: wide_model(keras), num_workers=WORKERS)
    timer = epoch_timer(keras)
    history = est.fit(df, options.epochs, options.batch, callbacks=[timer], verbose=0)
    return timer.ends, history["loss"][-1], int(est.get_model().optimizer.iterations)


def run_stock(options):
    """`from_spark`, `TensorflowTrainer`, `to_tf` and `tf_keras`, with the fixes it needs to run."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray
    import raydp
    from ray.train.tensorflow import TensorflowTrainer, prepare_dataset_shard

    from orcalike.cluster.context import engine_environment
    from orcalike.cluster.spark import spark_settings

    os.environ.update(engine_environment(), SPARK_LOCAL_IP="127.0.0.1")
    cores = os.cpu_count()
    ray.init(num_cpus=cores + WORKERS + 1, include_dashboard=False)
    spark = raydp.init_spark("stock", 1, cores, "6g", configs=spark_settings({}))
    # In shared Ray workers, RayDP's fetch task makes Ray Train hang.
    conversion = raydp.spark.dataset
    conversion._fetch_arrow_table_from_executor = ray.remote(runtime_env={"env_vars": {"A": "1"}})(
        conversion._fetch_arrow_table_from_executor._function
    )

    def as_tensors(table):
        x = table["features"].combine_chunks().flatten().to_numpy().reshape(-1, FEATURES)
        return {"features": x, "label": table["label"].to_numpy()}

    # Converted once to Ray's tensor type, from which `to_tf` reads fastest.
    dataset = ray.data.from_spark(spark.read.parquet(options.data))
    dataset = dataset.map_batches(as_tensors, batch_format="pyarrow").materialize()
    result_file = Path(options.data, "stock.json")

    def train():
        import tensorflow as tf
        import tf_keras

        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = wide_model(tf_keras)
        shard = ray.train.get_dataset_shard("train")
        ends = [time.perf_counter()]
        for _ in range(options.epochs):
            # The strategy takes this as the global size, and gives each worker its share.
            batches = shard.to_tf("features", "label", batch_size=options.batch)
            history = model.fit(prepare_dataset_shard(batches), verbose=0)
            ends.append(time.perf_counter())
        if ray.train.get_context().get_world_rank() == 0:
            loss, updates = history.history["loss"][-1], int(model.optimizer.iterations.numpy())
            result_file.write_text(json.dumps([ends, loss, updates]))

    with tempfile.TemporaryDirectory() as storage:
        TensorflowTrainer(
            train,
            scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
            run_config=ray.train.RunConfig(storage_path=storage),
            datasets={"train": dataset},
        ).fit()
    result = json.loads(result_file.read_text())
    result_file.unlink()
    return result


SIDES = {"stock": run_stock, "orcalike": run_orcalike}


def run_script(*command):
    """Returns what the script printed after the word RESULT."""
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=1800)
    if run.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{run.stderr[-4000:]}")
    return json.loads(run.stdout.rpartition("RESULT")[2].splitlines()[0])


def compare(options):
    speeds, losses, updates = {side: [] for side in SIDES}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        write_table(folder, options.rows)
        for side in list(SIDES) * options.rounds:
            result = run_script(__file__, *sys.argv[1:], "--side", side, "--data", folder)
            ends, losses[side], updates[side] = result
            speeds[side] += list(options.rows / np.diff(ends)[1:])

    print(f"{options.rows:,} rows, batch {options.batch:,}, {WORKERS} workers")
    for side, values in speeds.items():
        print(
            f"{side:9} {statistics.median(values):9,.0f} rows/s "
            f"({min(values):,.0f} to {max(values):,.0f}), "
            f"loss {losses[side]:.4f} after {updates[side]:,} updates"
        )
    ratio = statistics.median(speeds["orcalike"]) / statistics.median(speeds["stock"])
    print(f"orcalike is {ratio:.2f} times as fast")
    if losses["orcalike"] > 1.5 * losses["stock"]:
        sys.exit("orcalike's loss is worse, so the comparison does not count")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print("RESULT", json.dumps(SIDES[arguments.side](arguments)))
    else:
        compare(arguments)
