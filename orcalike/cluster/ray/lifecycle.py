"""Starts, joins and leaves a Ray cluster."""

import contextlib
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import psutil
import ray

from orcalike.cluster.budget import local_resources
from orcalike.cluster.ray.reaper import reaping
from orcalike.cluster.scratch import FULLEST, Scratch
from orcalike.errors import ClusterError
from orcalike.patches.ray import (
    asking_for_token,
    on_loopback,
    started_process_ids,
    with_local_settings,
)
from orcalike.utils.environment import environment
from orcalike.utils.lazy_tf import native_stderr_to

_CONNECT_TIMEOUT_S = 10
_EXIT_TIMEOUT_S = 3
_LONGEST_PARENT = 22  # bytes; the path of a socket in it may have 107


@contextlib.contextmanager
def local_ray(
    cores: int, log: IO[str], variables: dict[str, str], **options: Any
) -> Iterator[None]:
    """A one-node cluster that listens on loopback only and leaves no process behind."""
    resources = local_resources(cores)
    with (
        _private_folder() as folder,
        asking_for_token(),
        on_loopback(),
        environment(RAY_USAGE_STATS_ENABLED="0", **variables),
    ):
        ours = {"num_cpus": int(resources.pop("CPU")), "include_dashboard": False}
        options["resources"] = resources | options.get("resources", {})
        options = with_local_settings(
            ours | options,
            str(folder.path / "r"),
            enable_metrics_collection=False,  # nothing would read them
            local_fs_capacity_threshold=FULLEST,
        )
        _connect("local", log, **options)
        processes = list(map(psutil.Process, started_process_ids()))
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
