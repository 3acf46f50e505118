"""Data, models and comparisons that several test modules share."""

import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import ray
import tensorflow as tf
from thread_communicator import ThreadCommunicator

from orcalike import Estimator, worker_context
from orcalike.cluster.budget import WORKER_SLOT
from orcalike.collectives.communicator import SingleProcessCommunicator
from orcalike.collectives.node import SharedMemoryCommunicator
from orcalike.collectives.shared_memory import SharedMemory
from orcalike.data.batches.plans.shuffled import Shuffled
from orcalike.patches.keras.api import keras_api_of

SEED = 7
DEFAULTS = {"seed": SEED, "num_workers": 2}  # of `estimator`


def classified_rows(rows, width=4, classes=3):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, width)).astype("float32")
    return x, generator.integers(classes, size=rows)


def frame(spark, **columns):
    return spark.createDataFrame(table(**columns))


def table(**columns):
    return pd.DataFrame({name: list(values) for name, values in columns.items()})


def batches_of(*arrays):
    """A data creator over these arrays, in their order."""

    def data_creator(config, batch_size):
        return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)

    return data_creator


def classifier(config, keras=keras):
    model = keras.Sequential(
        [
            keras.Input((4,), name="features"),
            keras.layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(0.01)),
            keras.layers.Dense(3, "softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.01, global_clipnorm=0.3),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def small_regressor(*layers, optimizer="sgd", loss="mse", **compile_options):
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, loss, **compile_options)
    return model


def smooth_classifier(config):
    """`config` holds options for the optimizer."""
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    optimizer = keras.optimizers.SGD(0.02, momentum=0.5, **config)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def smooth_regressor(config):
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", metrics=["mae"])
    return model


def with_dropout(config):
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def regressor(config):
    model = keras.Sequential([keras.Input((4,), name="features"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(config.get("rate", 0.05)), "mse")
    return model


def embedder(config):
    """Adam keeps an embedding's gradient sparse. `config` holds options for `compile`."""
    layers = [keras.layers.Embedding(32, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,), dtype="int64"), *layers])
    model.compile(keras.optimizers.Adam(0.02), "mse", metrics=["mae"], **config)
    return model


def with_trackers(way="plain", *, renames=True, keras=keras):
    """A creator of a model whose steps log as Keras's example of an autoencoder does, and more."""

    class Tracked(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, "sigmoid")
            self.total = keras.metrics.Mean(name="total_loss")
            self.recall = keras.metrics.Recall(name="recall")

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss, logs = self.score(*data)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return logs

        def test_step(self, data):
            return self.score(*data)[1]

        def score(self, x, y):
            p = self(x)
            loss = tf.reduce_mean(tf.square(y - p))
            if way == "decorated" and loss < 0:  # which only autograph can trace
                loss = -loss
            self.total.update_state(loss)
            self.recall.update_state(y, p)
            logs = self.compute_metrics(x, y, p, None)
            if not renames:
                return loss, {"total_loss": logs["total_loss"], "recall": logs["recall"]}
            both = logs["precision"] * self.recall.result()
            return loss, {"mean": logs["total_loss"], "exp": tf.exp(self.total.result()), "f": both}

        if way == "decorated":
            train_step, test_step = tf.function(train_step), tf.function(test_step)

    def creator(config):
        model = Tracked()
        model(np.zeros((1, 4), "f4"))
        metrics = [keras.metrics.Precision(name="precision")]
        model.compile(keras.optimizers.SGD(0.5), metrics=metrics, run_eagerly=way == "eager")
        return model

    return creator


def visit_counter(config):
    """Each time that training sees id i, weight i falls by exactly 1."""

    class Total(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return y_pred[:, 0]

    ids = keras.Input((), dtype="int64", name="id")
    table = keras.layers.Embedding(config["ids"], 1, embeddings_initializer="zeros")
    model = keras.Model(ids, table(ids))
    model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
    return model


def visits(est):
    return np.round(-est.get_model().get_weights()[0].ravel(), 3).tolist()


def estimator(creator, workers=None, **options):
    chosen = {} if workers is None else {"num_workers": workers}
    return Estimator.from_keras(creator, **DEFAULTS | chosen | options)


def plain_twin(est, creator, config=None):
    """A model that plain Keras made, with the estimator's present weights and random states."""
    model, ours = creator(config or {}), est.get_model()
    model.set_weights(ours.get_weights())
    states = keras_api_of(model).random_states
    for state, own in zip(states(model), states(ours), strict=False):
        state.assign(own.numpy())
    return model


def assert_same_weights(actual, expected, tolerance=1e-5):
    weights = [m.get_model() if isinstance(m, Estimator) else m for m in (actual, expected)]
    for ours, theirs in zip(*(model.get_weights() for model in weights), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def assert_same_logs(actual, expected):
    assert set(actual) == set(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5, rtol=1e-5, err_msg=name)


def assert_like_keras(creator, data, workers, batch_size=8, **options):
    """Fits and evaluates both ways from the same weights, and returns both models."""
    est = estimator(creator, workers, **options)
    est.fit(data, 0, batch_size, verbose=0)
    plain = plain_twin(est, creator)
    arguments = {"batch_size": batch_size, "epochs": 2, "shuffle": False, "verbose": 0}
    assert_same_logs(est.fit(data, **arguments), plain.fit(*data, **arguments).history)
    assert_same_weights(est, plain)
    expected = plain.evaluate(*data, batch_size=batch_size, verbose=0, return_dict=True)
    assert_same_logs(est.evaluate(data, verbose=0), expected)
    return est, plain


def on_every_rank(size, function):
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(function, ThreadCommunicator.group(size)))


def sharing_memory(size, function):
    """The same on the real shared memory."""
    if size == 1:
        return [function(SingleProcessCommunicator())]
    members = [SharedMemory(rank, size) for rank in range(size)]
    try:
        for member in members:
            member.join([one.invitation for one in members])
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(function, [SharedMemoryCommunicator(m, "") for m in members]))
    finally:
        for member in members:
            member.close()


def logged_steps(folder, tag):
    """What TensorBoard has under this tag, by step."""
    files = map(str, folder.glob("*/events*"))
    events = (event for file in files for event in tf.compat.v1.train.summary_iterator(file))
    values = [(e.step, v.tensor) for e in events for v in e.summary.value if v.tag == tag]
    return {step: float(tf.make_ndarray(tensor)) for step, tensor in values}


def predictions(df, column="prediction"):
    return np.array([row[column] for row in df.collect()])


def await_free_slots(count):
    deadline = time.monotonic() + 60
    while (free := ray.available_resources().get(WORKER_SLOT, 0)) != count:
        assert time.monotonic() < deadline, f"{free} are free"
        time.sleep(0.2)


def hosts_of(kind):
    """Where the live actors run whose class or name contains this text."""
    actors = [one for one in ray._private.state.actors().values() if one["State"] == "ALIVE"]
    chosen = [one for one in actors if kind in one["ActorClassName"] + one["Name"]]
    return sorted(one["Address"]["IPAddress"] for one in chosen)


def struck_together(ranks, iteration, folder, strike):
    """A callback in which these workers wait for each other, once, and then all call `strike`."""

    class Strike(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            mark = folder / f"struck {(rank := worker_context().rank)}"
            is_due = rank in ranks and int(self.model.optimizer.iterations) == iteration
            if is_due and not mark.exists():
                mark.touch()
                while len(list(folder.glob("struck *"))) < len(ranks):
                    time.sleep(0.001)
                time.sleep(0.1)
                strike()

    return Strike()


def in_row_order_2(monkeypatch, passes):
    """Gives the first passes over a small table the order in which the fixtures were trained."""

    def positions(plan, pass_number, steps, in_todays_order=Shuffled.positions):
        if pass_number >= passes:
            return in_todays_order(plan, pass_number, steps)
        order = np.random.default_rng((plan.seed, pass_number, 0, 1)).permutation(plan.rows)
        return order[steps.start * plan.batch_size : steps.stop * plan.batch_size]

    monkeypatch.setattr(Shuffled, "positions", positions)
