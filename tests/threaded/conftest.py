"""The tests in this directory train on threads, and start neither Ray nor Spark."""

import pytest

import orcalike
from threaded.cluster import ThreadedCluster


@pytest.fixture(scope="package", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        cluster = ThreadedCluster(patch)
        with orcalike.init():
            yield cluster


@pytest.fixture
def context():
    return orcalike.init()
