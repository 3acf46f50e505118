"""The tests in this directory train on threads, and start neither Ray nor Spark."""

import math

import pytest

import orcalike
from orcalike.reporting import progress
from orcalike.runtime.ray.warm_groups import warm_groups_of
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


@pytest.fixture
def nodes(cluster, monkeypatch):
    """Sets the number of workers that each node can hold. No earlier group is on these nodes."""
    monkeypatch.setattr(cluster, "draining", set())
    monkeypatch.setattr(cluster, "groups", [])

    def set_slots(**slots):
        warm_groups_of(orcalike.init()).close(wait=True)
        monkeypatch.setattr(cluster, "slots", slots)

    return set_slots
