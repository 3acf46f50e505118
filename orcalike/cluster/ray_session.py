"""Starts, joins and leaves a Ray cluster."""

import contextlib
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from typing import IO, Any
from unittest.mock import patch

import psutil
import ray

from orcalike.cluster.budget import Resources, local_resources
from orcalike.cluster.reaper import reaping
from orcalike.cluster.scratch import FULLEST, Scratch
from orcalike.errors import ClusterError, DataLost
from orcalike.model.lazy_tf import native_stderr_to
from orcalike.utils.timeouts import FETCH_TIMEOUT_S

# For our tasks, which in a Tune trial would otherwise be confined to its placement group.
ANYWHERE = {"scheduling_strategy": "DEFAULT"}

NODE_LABEL = "ray.io/node-id"

_CONNECT_TIMEOUT_S = 10
_EXIT_TIMEOUT_S = 3
_AUTH_MODE = "RAY_AUTH_MODE"
_LONGEST_PARENT = 22  # bytes; the path of a socket in it may have 107


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets variables, and afterwards restores these alone."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def local_ray(
    cores: int, log: IO[str], variables: dict[str, str], **options: Any
) -> Iterator[None]:
    """A one-node cluster that listens on loopback only and leaves no process behind."""
    resources = local_resources(cores)
    with (
        _private_folder() as folder,
        asking_for_token(),
        # Without this switch, which Ray reads at import, it swaps loopback for the LAN address.
        environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        environment(**variables),
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ours: dict[str, Any] = {"num_cpus": int(resources.pop("CPU")), "include_dashboard": False}
        ours["_temp_dir"] = str(folder.path / "r")
        ours["resources"] = resources | options.pop("resources", {})
        ours["_system_config"] = {
            "enable_metrics_collection": False,  # nothing would read them
            "local_fs_capacity_threshold": FULLEST,
            **options.pop("_system_config", {}),
        }
        _connect("local", log, **ours | options)
        node = ray._private.worker._global_node
        roots = [info.process.pid for infos in node.all_processes.values() for info in infos]
        processes = list(map(psutil.Process, roots))
        with reaping(processes):
            try:
                yield
            finally:
                # Ray ends its own children, but not theirs: RayDP's JVM and Spark's Python workers.
                with ending_descendants_of(processes):
                    ray.shutdown()


def _private_folder() -> Scratch:
    """For Ray's session directory, which Ray opens to every user again and again, and leaves."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return Scratch(parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp")


@contextlib.contextmanager
def asking_for_token() -> Iterator[None]:
    """Around a cluster that we start. Before version 2.61, Ray lets anyone in by default."""
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    if _AUTH_MODE in os.environ or is_token_auth_enabled():
        yield
        return
    try:
        with environment(**{_AUTH_MODE: "token"}):
            ray._raylet.Config.initialize("")
            yield
    finally:
        ray._raylet.Config.initialize("")


@contextlib.contextmanager
def joined_ray(address: str, *, log: IO[str], **options: Any) -> Iterator[None]:
    if "://" in address:
        raise ClusterError(
            f"address={address!r} is a Ray Client or dashboard address, and Spark on Ray needs "
            "its driver on a node of the cluster. Run this program there, or send it with "
            "`ray job submit`, and pass address='auto' or the head's 'host:port'."
        )
    if address != "auto":
        check_reachable(address)
    _connect(address, log, **options)
    try:
        yield
    finally:
        ray.shutdown()


def fetch(reference: ray.ObjectRef, what: str) -> Any:
    try:
        return ray.get(reference, timeout=FETCH_TIMEOUT_S)
    except ray.exceptions.RayError as error:
        raise DataLost(f"{what} ({type(error).__name__})") from None


def live_nodes_by_id() -> dict[str, Resources]:
    """Leaves out the nodes that have been given notice, on which Ray starts nothing more."""
    alive, draining = (node for node in ray.nodes() if node["Alive"]), draining_node_ids()
    return {node["NodeID"]: node["Resources"] for node in alive if node["NodeID"] not in draining}


def draining_node_ids() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def live_nodes() -> list[Resources]:
    return list(live_nodes_by_id().values())


def this_node() -> str:
    """The name of a resource that only this process's node has."""
    return f"node:{ray.util.get_node_ip_address()}"


def nodes_with_cpus() -> dict[str, str]:
    """A label selector. Ray would put what holds no CPU on a head that offers none."""
    closed = [node for node, resources in live_nodes_by_id().items() if not resources.get("CPU")]
    return {NODE_LABEL: f"!in({','.join(closed)})"} if closed else {}


def live_node_ids() -> set[str]:
    return set(live_nodes_by_id())


def _connect(address: str, log: IO[str], **options: Any) -> None:
    try:
        with native_stderr_to(log):
            ray.init(address, configure_logging=False, logging_level=logging.INFO, **options)
    except Exception as error:
        ray.shutdown()
        raise ClusterError(
            f"Ray did not start (address={address!r}): {error} The log is in {log.name}."
        ) from error


def check_reachable(address: str) -> None:
    # Ray itself retries a dead address for many minutes.
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError, OverflowError) as error:
        raise ClusterError(
            f"No Ray cluster answers at {address!r} ({error}). Pass the 'host:port' that "
            "`ray start --head` printed, or no address to start a local cluster."
        ) from None


@contextlib.contextmanager
def ending_descendants_of(roots: list[psutil.Process], grace_s: float = 0) -> Iterator[None]:
    """Kills those of these processes, and of their descendants, that outlive the block."""
    processes = roots.copy()
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += root.children(recursive=True)
    try:
        yield
    finally:
        for process in psutil.wait_procs(processes, timeout=grace_s)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=_EXIT_TIMEOUT_S)
