import functools
import importlib
import sys
import threading

import keras
import pytest
import tensorflow as tf

from orcalike import ShippingError
from orcalike.shipping.serialization import as_it_is_now, serialize

TABLE = tf.constant([1.0])


def uses_a_global():
    return [TABLE for _ in range(2)]


class Holder:
    def __init__(self):
        self.batches = [tf.data.Dataset.range(2)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: uses_a_global(), "holds `TABLE`, which is a tensor"),
        (lambda weights=TABLE: weights, "holds `weights`, which is a tensor"),
        (functools.partial(print, end=TABLE), "holds `end`"),
        ({"data": {"train": TABLE}}, r"holds `creator\['data'\]\['train'\]`"),
        (Holder(), r"holds `Holder\.batches\[0\]`, which is a tf\.data\.Dataset"),
        ([keras.optimizers.SGD()], "an optimizer"),
        ({"guard": threading.Lock()}, r"holds `creator\['guard'\]`.*cannot be pickled"),
    ],
)
def test_the_variable_that_cannot_travel_is_named(value, message):
    with pytest.raises(ShippingError, match=message):
        serialize(value, {"creator": value})


def test_the_users_own_modules_travel_by_value(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text("def units():\n    return 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    units = importlib.import_module("my_models").units
    code = serialize(units, {"units": units})
    (tmp_path / "my_models.py").unlink()
    del sys.modules["my_models"]
    assert code.load()() == 3


CELL = """
def scale():
    return FACTOR

class Layer:
    def call(self):
        return scale()

def creator(config):
    return scale()

FACTOR = 1
"""


def test_a_later_cell_changes_new_code_and_leaves_what_was_taken_before():
    exec(CELL, notebook := {"__name__": "__main__"})
    creator, copy = as_it_is_now(notebook["creator"]), serialize(notebook["Layer"], {}).load()
    exec("FACTOR = 2", notebook)
    assert (creator({}), serialize(creator, {}).load()({}), copy().call()) == (1, 1, 1)
    assert (notebook["creator"]({}), notebook["Layer"]().call()) == (2, 2)
