import pytest
from programs import NAMESPACES, succeeds


@pytest.fixture
def namespaces():
    if not succeeds(*NAMESPACES, "true"):
        pytest.skip("creating namespaces needs root")
    return NAMESPACES
