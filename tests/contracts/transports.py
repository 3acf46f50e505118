"""Needs the fixture `store`."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from support import on_every_rank

from orcalike.state import parcels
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
        Key("table", Placement.SHARDED, rank): np.array_split(TABLE, size)[rank],
    }
    return ModelState(arrays=COMMON | own, is_built=True, version="one")


class Recorder(Link):
    """Keeps the events in the order in which a driver would get them."""

    def __init__(self, store, events, rank=0, state=None):
        self._store, self._events, self._rank, self._state = store, events, rank, state

    def put(self, value):
        return self._store.put(value)

    def post(self, event):
        self._events.append(event)

    def report(self, event):
        if self._rank == 0:
            self.post(event)

    def ask_for_arrays(self):
        return stored_arrays(self._state, self.put)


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
            link = Recorder(store, [], group.rank, state)
            received = transport.completed(pickle.loads(sent), link)
            transport.release(group, link)
            assert received.version == state.version
            return of_rank(received.arrays, group.rank, size)

        for rank, own in enumerate(on_every_rank(size, receive)):
            expected = {key.name: array for key, array in COMMON.items()}
            expected["mean"] = np.full(3, float(rank) if size == 2 else 0.5)
            expected["table"] = np.array_split(TABLE, size)[rank]
            assert_same_arrays(own, expected)
