"""For tests that need a Python process, and a cluster, of their own."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import psutil
import pytest

_AS_IN_CONFTEST = "import gc, random; gc.set_threshold(100_000); random.seed({})\n"

# A command prefix that gives a program a network, mounts and processes of its own.
NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def succeeds(*command):
    if shutil.which(command[0]) is None:
        return False
    return subprocess.run(command, capture_output=True, timeout=30).returncode == 0


@pytest.fixture
def namespaces():
    if not succeeds(*NAMESPACES, "true"):
        pytest.skip("creating namespaces needs root")
    return NAMESPACES


def processes_marked(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("ORCALIKE_TEST_MARK") == mark:
                found.append(process)
    return found


@pytest.fixture
def run_program(tmp_path):
    """Runs a script, and checks that it succeeds and that none of its processes outlives it."""
    mark = uuid.uuid4().hex

    def run(source, timeout=280, wrapper=(), **environment):
        script = tmp_path / "program.py"
        script.write_text(_AS_IN_CONFTEST.format(random.getrandbits(32)) + textwrap.dedent(source))
        environment = {
            **os.environ,
            "ORCALIKE_TEST_MARK": mark,
            "PYTHONPATH": str(Path(__file__).parent),
            # Ray's workers would otherwise overwrite their environment with their title.
            "SPT_NOENV": "1",
            **environment,
        }
        result = subprocess.run(
            [*wrapper, sys.executable, script],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        _, left = psutil.wait_procs(processes_marked(mark), timeout=5)
        assert left == []
        return result

    yield run
    for process in processes_marked(mark):
        process.kill()


def run_without(packages, source):
    """Runs a script that needs no cluster, as if these packages were not installed."""
    hidden = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    subprocess.run([sys.executable, "-c", hidden + textwrap.dedent(source)], check=True)
