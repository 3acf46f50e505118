"""The contracts on every kind that needs no cluster."""

import keras
import numpy as np
import pyarrow as pa
import pytest
from contracts.communicators import check_communicator
from contracts.runtimes import RuntimeContract
from contracts.sources import IN_FILES, IN_MEMORY, Reference, SourceContract, X, Y
from contracts.transports import TransportContract
from support import batches_of, on_every_rank, sharing_memory

pytestmark = pytest.mark.low_priority


class TestLocalRuntime(RuntimeContract):
    @pytest.fixture
    def workers(self):
        return 0


class TestTransports(TransportContract):
    pass


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("kind", [sharing_memory, on_every_rank])
def test_communicators(kind, size):
    assert kind(size, check_communicator) == list(range(size))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(0, tmp_path_factory.mktemp("start"))


class TestSources(SourceContract):
    @pytest.fixture(params=[*IN_MEMORY, *IN_FILES])
    def data(self, request, tmp_path):
        return (IN_MEMORY | IN_FILES)[request.param](tmp_path)

    def result_type(self, data):
        return pa.Table if type(data).__module__.startswith("orcalike") else type(data)


class Batches(keras.utils.PyDataset):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def __len__(self):
        return -(-len(X) // self.size)

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        return X[rows], Y[rows]


def generator(config, batch_size):
    for start in range(0, len(X), batch_size):
        yield X[start : start + batch_size], Y[start : start + batch_size]


WITHOUT_COLUMNS = {
    "numpy": (X, Y),
    "numpy dict": ({"features": X}, Y, np.ones(23)),
    "tf.data": batches_of(X, Y),
    "PyDataset": lambda config, size: Batches(size),
    "generator": generator,
}


@pytest.mark.parametrize("kind", WITHOUT_COLUMNS)
def test_arrays_and_creators_train_as_in_keras(reference, kind):
    assert isinstance(reference.check(WITHOUT_COLUMNS[kind]), np.ndarray)
