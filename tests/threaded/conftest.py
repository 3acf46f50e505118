"""The tests in this directory train on threads, and start neither Ray nor Spark."""

import math

import pytest

import orcalike
from orcalike.reporting import progress
from threaded.cluster import ThreadedCluster


@pytest.fixture(scope="package", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        cluster = ThreadedCluster(patch)
        # At a low priority any input can take seconds, and the warning of that would fail a test.
        patch.setattr(progress, "_LONG_WAIT_S", math.inf)
        with orcalike.init():
            yield cluster


@pytest.fixture
def context():
    return orcalike.init()
