"""A digest follows the user's code and values, and nothing that differs from run to run."""

import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from orcalike.shipping.digests import digest

VALUES = st.recursive(
    st.integers() | st.text("abc") | st.binary() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc"), inner, min_size=1),
    max_leaves=6,
)


def using(value):
    return lambda batch: value


class Scaler:
    def __init__(self, factor):
        self.factor, self.lock, self.itself = factor, threading.Lock(), [self]

    def __call__(self, batch):
        return batch * self.factor


@given(VALUES, VALUES)
def test_functions_are_equal_if_and_only_if_their_values_are(one, other):
    assert (digest(using(one)) == digest(using(other))) == (one == other)


def test_each_way_of_holding_a_value_counts():
    ways = [
        Scaler,
        lambda n: Scaler(n).__call__,
        lambda n: [Scaler(1), Scaler(n)],
        lambda n: functools.partial(using, n),
        lambda n: lambda batch, factor=n: factor,
        lambda n: using(np.full(3, n)),
        lambda n: using(pd.DataFrame({"word": ["a", str(n)]})),
    ]
    for way in ways:
        assert digest(way(2)) == digest(way(2)) != digest(way(3))
    assert digest(lambda x: x + 1) != digest(lambda x: x - 1)


def test_another_process_and_working_directory_give_the_same(tmp_path):
    script = (
        "import os; from orcalike.shipping.digests import digest\n"
        "words, path = {'a', 'b', 'c'}, os.path.abspath('words.txt')\n"
        "print(digest(lambda word: word in words and word in {'x', 'y', 'z'} and path))"
    )
    shown = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=cwd, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed, cwd in (("1", tmp_path), ("2", Path.home()))
    }
    assert len(shown) == 1
