import io
import json
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcalike import ModelError
from orcalike.shipping.user_objects import is_plain
from orcalike.state.checkpoint import DamagedCheckpoint, from_bytes, to_bytes

CONTENT = (Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.npz").read_bytes()


def test_callback_state_of_any_plain_kind_survives():
    checkpoint = from_bytes(CONTENT, "old")
    state = {"best": float("inf"), "seen": {3: (1, "a")}, "weights": [np.float32([[1, 2]])]}
    others = [{1}, frozenset("a"), deque([0.5], 3), Counter("aab"), OrderedDict(b=1, a=2), b"x"]
    others += [defaultdict(list, a=[1]), datetime.now(UTC), date.today(), timedelta(1, 2, 3)]
    assert is_plain(others)
    checkpoint.position.callbacks.extend([state, {"others": others}])
    *_, first, second = from_bytes(to_bytes(checkpoint), "new").position.callbacks
    np.testing.assert_equal(first, state)
    assert repr(second["others"]) == repr(others)


@given(st.integers(0, len(CONTENT) - 1), st.integers(0, 7))
def test_a_flipped_bit_is_noticed_or_changes_nothing(position, bit):
    damaged = bytearray(CONTENT)
    damaged[position] ^= 1 << bit
    try:
        checkpoint = from_bytes(bytes(damaged), "damaged")
    except DamagedCheckpoint:
        return
    assert repr(checkpoint) == repr(from_bytes(CONTENT, "whole"))


def test_a_newer_format_is_refused():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("index.json", json.dumps({"format_version": 99}))
    with pytest.raises(ModelError, match=r"format version 99.*Upgrade"):
        from_bytes(content.getvalue(), "new.npz")
