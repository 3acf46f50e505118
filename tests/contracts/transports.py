"""Needs the fixture `store`."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from support import on_every_rank

from orcalike.embeddings.hashing import buckets_of
from orcalike.embeddings.rows import Rows
from orcalike.state import parcels, segments
from orcalike.state.arrays import Key, Placement, of_rank
from orcalike.state.model_state import ModelState
from orcalike.state.position import TrainingPosition
from orcalike.state.transport import (
    Commit,
    CommitReceiver,
    InMessages,
    Link,
    ThroughStore,
    stored_arrays,
)

TABLE = np.arange(70.0).reshape(14, 5)
COMMON = {
    Key("kernel"): np.arange(60, dtype="f4").reshape(6, 10),
    Key("transposed"): np.arange(12).reshape(3, 4).T,
    Key("half"): np.arange(7).astype(ml_dtypes.bfloat16),
    Key("steps"): np.array(3),
    Key("empty"): np.zeros((0, 2)),
}


def state_of(rank, size):
    own = {
        Key("mean", Placement.PER_RANK, rank): np.full(3, float(rank)),
    }
    ids = np.array_split(np.arange(len(TABLE)), size)[rank]
    own |= segments.as_arrays("vectors/0", Rows.of(ids, {"vectors": TABLE[ids]}), 0, rank, size)
    return ModelState(arrays=COMMON | own, is_built=True, version="one")


class Recorder(Link):
    """Keeps the events in the order in which a driver would get them."""

    def __init__(self, store, events, rank=0, state=None, size=1):
        self._size = size
        self._store, self._events, self._rank, self._state = store, events, rank, state

    def put(self, value):
        return self._store.put(value)

    def post(self, event):
        self._events.append(event)

    def report(self, event):
        if self._rank == 0:
            self.post(event)

    def ask_for_arrays(self):
        return stored_arrays(self._state, self.put, self._size)


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape)
        assert actual[name].tobytes() == array.tobytes()


@pytest.mark.parametrize(
    "transport", [InMessages(), ThroughStore()], ids=lambda x: type(x).__name__
)
class TransportContract:
    @pytest.fixture(autouse=True)
    def small_chunks(self, monkeypatch):
        monkeypatch.setattr(parcels, "CHUNK_BYTES", 50)

    @pytest.mark.parametrize("size", [1, 2, 3])
    def test_each_commit_brings_every_workers_arrays_and_rank_0s_position(
        self, transport, store, size
    ):
        def commit_twice(group):
            for epoch in (1, 2):
                position = TrainingPosition(epoch=epoch, pass_number=group.rank)
                commit = Commit(state_of(group.rank, size), position)
                transport.commit(commit, group, Recorder(store, events, group.rank))

        events = []
        on_every_rank(size, commit_twice)
        commits = list(filter(None, map(CommitReceiver().take, events)))

        assert [(one.position.epoch, one.position.pass_number) for one in commits] == [
            (1, 0),
            (2, 0),
        ]
        whole = {key: x for rank in range(size) for key, x in state_of(rank, size).arrays.items()}
        for commit in commits:
            assert commit.state.version == "one"
            assert_same_arrays(commit.state.arrays, whole)

    @pytest.mark.parametrize("size", [1, 2, 3])
    def test_any_number_of_workers_takes_up_what_two_have_left(self, transport, store, size):
        state = state_of(0, 2).changed(arrays=state_of(0, 2).arrays | state_of(1, 2).arrays)
        sent = pickle.dumps(transport.for_command(state))

        def receive(group):
            link = Recorder(store, [], group.rank, state, size)
            received = transport.completed(pickle.loads(sent), link, group.rank)
            transport.release(group, link)
            assert received.version == state.version
            return received

        for rank, received in enumerate(on_every_rank(size, receive)):
            expected = {key.name: array for key, array in COMMON.items()}
            expected["mean"] = np.full(3, float(rank) if size == 2 else 0.5)
            assert_same_arrays(of_rank(received.arrays, rank, size), expected)
            pieces = [rows for _, rows in received.segments_by_table["vectors/0"]]
            ids = np.concatenate([rows.ids for rows in pieces])
            vectors = np.concatenate([rows.columns["vectors"] for rows in pieces])
            np.testing.assert_array_equal(vectors, TABLE[ids])
            is_its_own = buckets_of(tf.range(len(TABLE), dtype=tf.int64), size).numpy() == rank
            is_needed = is_its_own | isinstance(transport, InMessages)
            assert sorted(ids) == np.flatnonzero(is_needed).tolist()
