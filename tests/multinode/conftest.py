import subprocess

import pytest


@pytest.fixture
def namespaces():
    """A command prefix that gives a program a network, mounts and processes of its own."""
    prefix = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*prefix, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("creating namespaces needs root")
    return prefix
