"""Finds out whether the cluster can grow, and asks it to."""

import contextlib
import functools
import os

import psutil
import ray

from orcalike.cluster.budget import FIXED_SIZE, WORKER_SLOT, Resources
from orcalike.patches.ray import autoscaling_coordinator

_HEAD = "node:__internal_head__"
_PROBE_TIMEOUT_S = 120
REQUEST_LASTS_S = 180


def autoscaler_present() -> bool:
    if {WORKER_SLOT, FIXED_SIZE} & set(ray.cluster_resources()):
        return False
    runtime = ray.get_runtime_context()
    return _can_grow(runtime.gcs_address, runtime.get_node_id())


def ask_for(requester: str, bundles: list[Resources]) -> None:
    """The request lapses unless it is repeated, so a driver that dies holds no nodes."""
    autoscaling_coordinator().request_resources.remote(
        requester_id=requester, resources=bundles, expire_after_s=REQUEST_LASTS_S
    )


def withdraw(requester: str) -> None:
    autoscaling_coordinator().cancel_request.remote(requester_id=requester)


@functools.cache
def _can_grow(address: str, _driver_node: str) -> bool:
    probe = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_only_reports)
    port = address.rpartition(":")[2]
    return not ray.get(probe.options(name="orcalike.probe").remote(port), timeout=_PROBE_TIMEOUT_S)


def _only_reports(port: str) -> bool:
    """On the head. Ray has no call that tells, but a fixed cluster's monitor has no config.

    A head without a monitor has its autoscaler elsewhere, as under KubeRay.
    """
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            is_monitor = any(os.path.basename(word) == "monitor.py" for word in words)
            options = dict(word.partition("=")[::2] for word in words)
            if is_monitor and options.get("--gcs-address", "").endswith(f":{port}"):
                return "--autoscaling-config" not in options
    return False
