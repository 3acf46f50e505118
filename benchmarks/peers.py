"""The other ways to train the same model, each with its best documented settings.

Each returns the clock at the start and after every epoch, the last epoch's loss, and its updates.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import ray
from reporting import epoch_timer
from workloads import as_arrays

from orcalike.cluster.context import engine_environment

_STEPS_AT_ONCE = 50


def start_ray(cpus):
    """On loopback. Ray's CPUs are bookkeeping, so there may be more than cores."""
    os.environ.update(engine_environment(), SPARK_LOCAL_IP="127.0.0.1", RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", PYTHONPATH=str(Path(__file__).parent))
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)


def isolate_raydps_fetch():
    """In shared Ray workers, RayDP's fetch task makes Ray Train hang."""
    from raydp.spark import dataset

    fetch = dataset._fetch_arrow_table_from_executor._function
    apart = ray.remote(runtime_env={"env_vars": {"RAYDP_FETCH": "1"}})
    dataset._fetch_arrow_table_from_executor = apart(fetch)


def stock_dataset(df):
    """Converted once to Ray's tensor type, from which `to_tf` reads fastest."""
    return ray.data.from_spark(df).map_batches(as_arrays, batch_format="pyarrow").materialize()


def stock(case, dataset, *, save_to=None):
    """`from_spark`, `TensorflowTrainer`, `to_tf` and `tf_keras`.

    It runs many steps in one graph, reads further ahead, and has threads to match its cores.
    """
    from ray.train.tensorflow import TensorflowTrainer, prepare_dataset_shard

    def train():
        import tensorflow as tf
        import tf_keras

        tf.config.threading.set_intra_op_parallelism_threads(case.threads)
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = case.workload.model(tf_keras, _STEPS_AT_ONCE)
        shard, features = ray.train.get_dataset_shard("train"), case.workload.features
        ends = [time.perf_counter()]
        for _ in range(case.epochs):
            # The strategy takes this as the global size, and gives each worker its share.
            batches = shard.to_tf(
                features if len(features) > 1 else features[0],
                "label",
                batch_size=case.batch,
                prefetch_batches=8,
            )
            steps = case.rows // case.batch
            history = model.fit(prepare_dataset_shard(batches), steps_per_epoch=steps, verbose=0)
            ends.append(time.perf_counter())
        rank = ray.train.get_context().get_world_rank()
        if save_to:
            model.save(f"{save_to}/{rank}.keras")
        loss, updates = history.history["loss"][-1], int(model.optimizer.iterations.numpy())
        if rank == 0:
            result.write_text(json.dumps([ends, loss, updates]))

    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        TensorflowTrainer(
            train,
            scaling_config=ray.train.ScalingConfig(num_workers=case.workers),
            run_config=ray.train.RunConfig(storage_path=folder),
            datasets={"train": dataset},
        ).fit()
        return json.loads(result.read_text())


@ray.remote(num_cpus=0)
class Alone:
    """A process that has all its rows in memory and talks to nobody."""

    def __init__(self, threads):
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(threads)

    def keras_fit(self, case, folder, tuned):
        import keras
        import tensorflow as tf

        x, y = _arrays(case, folder)
        if isinstance(x, np.ndarray) and x.dtype.hasobject:
            x = tf.constant(x)  # Keras takes texts and bytes only as a tensor
        model = case.model(keras, _STEPS_AT_ONCE if tuned else 1)
        timer = epoch_timer(keras)
        history = model.fit(x, y, case.batch, case.epochs, verbose=0, callbacks=[timer])
        return timer.ends, history.history["loss"][-1], int(model.optimizer.iterations)

    def graph_loop(self, case, folder, rank):
        """This worker's share of each batch, unshuffled, with a whole epoch in one graph."""
        import keras
        import tensorflow as tf

        data = tf.nest.map_structure(
            lambda array: tf.constant(array[rank :: case.workers]), _arrays(case, folder)
        )
        model, rows = case.model(keras), case.batch // case.workers
        model.optimizer.build(model.trainable_variables)

        @tf.function
        def step(batch):
            model.train_step(batch)

        @tf.function
        def epoch(data):
            for start in tf.range(case.rows // case.batch) * rows:
                step(tf.nest.map_structure(lambda part, at=start: part[at : at + rows], data))

        step.get_concrete_function(tf.nest.map_structure(lambda part: part[:rows], data))
        ends = [time.perf_counter()]
        for _ in range(case.epochs):
            model.reset_metrics()
            epoch(data)
            ends.append(time.perf_counter())
        return ends, float(model.get_metrics_result()["loss"]), int(model.optimizer.iterations)


def _arrays(case, folder):
    x = as_arrays(pq.read_table(folder))
    y = x.pop("label")
    return x if len(x) > 1 else x.popitem()[1], y
