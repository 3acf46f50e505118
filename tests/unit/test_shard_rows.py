import os
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcalike import ModelError
from orcalike.compat.data import rows
from orcalike.compat.learn.tf2.checkpoints import restore_orcas

KINDS = [
    np.asarray,
    list,
    lambda values: pd.DataFrame({"a": values}),
    lambda values: {"x": [np.array(values), np.array(values)[:, None]], "y": (np.array(values),)},
]


@given(st.lists(st.integers(0, 9), min_size=2), st.sampled_from(KINDS), st.data())
def test_cutting_and_joining_keeps_every_row(values, kind, data):
    shard, at = kind(values), data.draw(st.integers(1, len(values) - 1))
    parts = [rows.cut(shard, 0, at), rows.cut(shard, at, len(values))]
    assert list(map(rows.count, parts)) == [at, len(values) - at]
    assert repr(rows.joined(parts)) == repr(shard)


def test_an_old_checkpoint_can_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ModelError, match="mkdir"):
        restore_orcas(pickle.dumps({"weights": Trap()}), "old.pkl", None)
    assert not (tmp_path / "made").exists()
