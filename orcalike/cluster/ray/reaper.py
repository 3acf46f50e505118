"""Ends a local cluster's processes when the driver is killed, and so cannot.

Most of Ray's processes end with their parent, but its agents go on looking for the cluster.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

import psutil

# Its input ends with the driver. psutil notes each start time, and so spares a reused id.
_PROGRAM = """
import contextlib, sys, psutil
processes = []
for pid in sys.argv[1:]:
    with contextlib.suppress(psutil.Error):
        processes += [root := psutil.Process(int(pid)), *root.children(recursive=True)]
sys.stdin.read()
for process in processes:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


@contextlib.contextmanager
def reaping(roots: list[psutil.Process]) -> Iterator[None]:
    """For these processes and their present descendants, if this one dies inside the block."""
    command = [sys.executable, "-P", "-c", _PROGRAM, *(str(root.pid) for root in roots)]
    nowhere = subprocess.DEVNULL
    # In a session of its own, which Ctrl-C does not reach.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
    ) as reaper:
        try:
            yield
        finally:
            reaper.kill()
