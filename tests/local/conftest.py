"""The tests in this directory train with `num_workers=0`."""

import math

import pytest
import support

from orcalike import Context
from orcalike.reporting import progress
from orcalike.runtime.local.blocks import LocalBlocks


@pytest.fixture(scope="package", autouse=True)
def in_this_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(support.DEFAULTS, "num_workers", 0)
        patch.setattr(Context, "__init__", lambda *_: pytest.fail("This test has started Ray."))
        # On a busy machine any input can take seconds, and the warning of that would fail a test.
        patch.setattr(progress, "_LONG_WAIT_S", math.inf)
        yield


@pytest.fixture
def store():
    return LocalBlocks()
