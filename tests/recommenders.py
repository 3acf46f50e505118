"""Models with embedding tables, and their twins in plain Keras with a plain Embedding."""

from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf
from support import assert_same_logs, estimator, table

from orcalike.layers import DynamicEmbedding

WIDTH = 4
USERS = np.array([0, -1, 2**63 - 1, -(2**63), 2**53 + 1, 2**53, *range(7, 7 * 35, 7)])
ITEMS = np.array(["", "a", "a ", "é", "日本", *(f"item {number}" for number in range(25))], object)
VOCABULARIES = {"users": USERS, "items": ITEMS}


def initializer(name):
    return keras.initializers.RandomNormal(stddev=0.5, seed=len(name) + ord(name[0]))


def first_vectors(name, ids=None):
    ids = VOCABULARIES[name] if ids is None else ids
    layer = DynamicEmbedding(WIDTH, embeddings_initializer=initializer(name))
    return layer(tf.constant(ids), training=True).numpy()


@dataclass(frozen=True)
class Recommender:
    """A creator. The table of items is used twice, for a history and for a candidate."""

    is_dynamic: bool = True
    optimizer: str = "Adagrad"
    options: dict = field(default_factory=dict)
    model_class: type = keras.Model
    compiling: dict = field(default_factory=dict)
    min_count: int = 1

    def __call__(self, config=None):
        kind = "string" if self.is_dynamic else "int64"
        inputs = {
            "user": keras.Input((), dtype="int64", name="user"),
            "item": keras.Input((), dtype=kind, name="item"),
            "history": keras.Input((3,), dtype=kind, name="history"),
        }
        users, items = map(self._table, VOCABULARIES)
        seen = keras.layers.GlobalAveragePooling1D()(items(inputs["history"]))
        both = keras.layers.Concatenate()([users(inputs["user"]) * items(inputs["item"]), seen])
        head = keras.layers.Dense(1, kernel_initializer=initializer("head"), name="head")
        model = self.model_class(inputs, head(both))
        optimizer = getattr(keras.optimizers, self.optimizer)(0.05, **self.options)
        model.compile(optimizer, "mse", metrics=["mae"], **self.compiling)
        return model

    def _table(self, name):
        if self.is_dynamic:
            return DynamicEmbedding(WIDTH, self.min_count, initializer(name), name=name)
        rows = len(VOCABULARIES[name])
        return keras.layers.Embedding(rows, WIDTH, weights=[first_vectors(name)], name=name)


def clicks(rows, seed=0):
    """By the ids' numbers in their vocabularies. A few ids make most of the rows."""
    generator = np.random.default_rng(seed)

    def skewed(count, *shape):
        return (count * generator.random((rows, *shape)) ** 3).astype("int64")

    x = {"user": skewed(len(USERS)), "item": skewed(len(ITEMS)), "history": skewed(len(ITEMS), 3)}
    return x, generator.normal(size=(rows, 1)).astype("float32")


def raw(data):
    x, y = data
    return {"user": USERS[x["user"]], "item": ITEMS[x["item"]], "history": ITEMS[x["history"]]}, y


def as_table(data):
    x, y = raw(data)
    return table(**x, label=y[:, 0])


def vectors_of(est, name):
    ids, vectors = est.embeddings(name).to_arrow().to_pydict().values()
    assert len(set(ids)) == len(ids)
    return dict(zip(ids, vectors, strict=True))


def assert_same_tables(est, plain, data, *, is_dynamic=True, tolerance=1e-5):
    """A DynamicEmbedding must have a row for each id in the data, and no other."""
    used = {"users": data[0]["user"], "items": np.c_[data[0]["item"], data[0]["history"]]}
    for name, ids in VOCABULARIES.items():
        rows = plain.get_layer(name).get_weights()[0]
        expected = (
            {ids[n]: rows[n] for n in used[name].flat} if is_dynamic else dict(enumerate(rows))
        )
        assert_same_vectors(vectors_of(est, name), expected, tolerance)
    heads = (model.get_layer("head").get_weights() for model in (est.get_model(), plain))
    for ours, theirs in zip(*heads, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def assert_same_vectors(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    rows = ([one[key] for key in expected] for one in (actual, expected))
    np.testing.assert_allclose(*rows, atol=tolerance, rtol=0)


def assert_trains_like_keras(creator, workers, data, batch_size, plain=None, **options):
    plain = plain or Recommender(**vars(creator) | {"is_dynamic": False})()
    own = raw(data) if creator.is_dynamic else data
    est = estimator(creator, workers, **options)
    arguments = {"batch_size": batch_size, "epochs": 2, "shuffle": False, "verbose": 0}
    assert_same_logs(est.fit(own, **arguments), plain.fit(*data, **arguments).history)
    assert_same_tables(est, plain, data, is_dynamic=creator.is_dynamic)
    return est, plain
