"""`doctor` checks what a job needs, and says how to fix what is missing."""

import functools
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable
from importlib import metadata

from orcalike.cli import installation
from orcalike.cluster.context import init
from orcalike.cluster.ray import raydp_session
from orcalike.cluster.ray.nodes import hosts_by_node
from orcalike.cluster.ray.tasks import run_on
from orcalike.cluster.scratch import Scratch
from orcalike.cluster.spark import java
from orcalike.errors import ClusterError, OrcalikeError, StorageError
from orcalike.jobs.server import JobServer
from orcalike.patches.ray import machine_memory
from orcalike.utils.checks import counted, format_bytes

_LEAST_DISK = 2 * 2**30
_LEAST_SHARED_MEMORY = 0.1  # of all memory
_NODE_TIMEOUT_S = 120


def doctor(options: Namespace) -> int:
    """Checks Java, versions, Spark, GPUs, disk, shared memory and the cluster."""
    checks: dict[str, Callable[[], str]] = {
        "Java": installation.check_java,
        "Versions": installation.check_versions,
        "Spark": installation.check_spark,
        "GPUs": installation.check_gpus,
        "Disk": _disk,
        "Shared memory": _shared_memory,
        "Cluster": functools.partial(_cluster, options.address),
    }
    problems = 0
    for name, check in checks.items():
        try:
            print(f"ok       {name}: {check()}", flush=True)
        except OrcalikeError as error:
            print(f"PROBLEM  {name}: {error}", flush=True)
            problems += 1
    return int(problems > 0)


def _disk() -> str:
    with Scratch(None) as scratch:
        scratch.check_room(_LEAST_DISK, "tables that spill")
        return f"{format_bytes(scratch.free)} free in {tempfile.gettempdir()}"


def _shared_memory() -> str:
    memory = machine_memory()
    free = shutil.disk_usage("/dev/shm").free
    if free < memory * _LEAST_SHARED_MEMORY:
        raise StorageError(
            f"/dev/shm has {format_bytes(free)} free, so Ray keeps its objects on disk, which is "
            f"slow. Start the container with `--shm-size={max(int(0.3 * memory) >> 30, 1)}g`, or "
            "in Kubernetes mount an emptyDir of medium Memory there."
        )
    return f"{format_bytes(free)} free in /dev/shm"


def _cluster(address: str | None) -> str:
    if address is not None and "://" in address:
        theirs = JobServer(address).ray_version
        ours = metadata.version("ray")
        if theirs != ours:
            raise ClusterError(
                f"It runs Ray {theirs}, and this machine {ours}. Install the same orcalike on both."
            )
        return f"a job server of Ray {theirs}. For its nodes, run `doctor --address auto` on one."
    with init(address):
        nodes = hosts_by_node()
        problems = [f"{host} {text}" for node, host in nodes.items() for text in _differences(node)]
    if problems:
        with_java = f", and {java.wanted()} first on the PATH of `ray start`"
        raise ClusterError(
            f"{'; '.join(problems)}. Give every node this Python environment"
            f"{with_java * raydp_session.is_usable()}."
        )
    return f"{counted(len(nodes), 'node')} at {address}" if address else "a local Ray starts"


def _differences(node: str) -> list[str]:
    try:
        stack, java_version = run_on(node, _node_facts).get(_NODE_TIMEOUT_S)
    except Exception as error:
        return [f"cannot run orcalike ({str(error).strip().splitlines()[-1]})"]
    here = installation.stack()
    found = [f"has {x} {stack[x]}, not {ours}" for x, ours in here.items() if stack[x] != ours]
    is_usable = java_version in java.supported_versions() or not raydp_session.is_usable()
    return found + ([] if is_usable else [f"has Java {java_version or 'nowhere'} on its PATH"])


def _node_facts() -> tuple[dict[str, str | None], int | None]:
    return installation.stack(), java.java_version()
