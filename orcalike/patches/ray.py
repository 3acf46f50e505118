"""Ray's private names. Holds for ray>=2.60,<2.62."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
import ray.cloudpickle

from orcalike.errors import ClusterError
from orcalike.patches.tools import check_private_names, replacing
from orcalike.utils.environment import environment

_AUTH_MODE = "RAY_AUTH_MODE"
_NAMES = {
    "ray._common.utils": "get_system_memory",
    "ray._private.authentication.authentication_utils": "is_token_auth_enabled",
    "ray._private.parameter": "RayParams",
    "ray._private.ray_constants": "ENABLE_RAY_CLUSTER",
    "ray._private.serialization:SerializationContext": "set_in_band_serialization",
    "ray._private.services": "get_webui_url_from_internal_kv",
    "ray._private.state": "actors",
    "ray._private.state:GlobalState": "get_draining_nodes",
    "ray._private.utils": "get_num_cpus",
    "ray._private.worker": "_global_node get_dashboard_url global_worker print_worker_logs",
    "ray._private.worker:Worker": (
        "get_serialization_context load_code_from_local set_load_code_from_local"
    ),
    "ray._raylet": "IMPLICIT_RESOURCE_PREFIX",
    "ray._raylet:Config": "initialize",
    "ray.actor:ActorHandle": "_actor_id",
}

check_ray = functools.partial(check_private_names, _NAMES, ClusterError)


def machine_cores() -> int:
    """Unlike Python, Ray heeds a container's limit."""
    return max(int(ray._private.utils.get_num_cpus()), 1)


def machine_memory() -> int:
    """Unlike psutil, Ray heeds a container's limit."""
    return ray._common.utils.get_system_memory()


def with_local_settings(options: dict[str, Any], directory: str, **settings: Any) -> dict[str, Any]:
    """Adds what `ray.init` has no public arguments for. The user's own options win."""
    settings |= options.get("_system_config", {})
    return {"_temp_dir": directory, **options, "_system_config": settings}


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Without this switch, which Ray reads at import, it swaps loopback for the LAN address."""
    with (
        environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        replacing(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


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


def started_process_ids() -> list[int]:
    """Of the cluster that `ray.init` has started, whose grandchildren Ray leaves running."""
    by_kind = ray._private.worker._global_node.all_processes
    return [info.process.pid for infos in by_kind.values() for info in infos]


def diverting_output(take: Callable[[dict[str, Any]], bool]) -> contextlib.AbstractContextManager:
    """Ray can print what its processes write, or drop it, but cannot send it elsewhere.

    What `take` refuses is still printed.
    """
    print_to_screen = ray._private.worker.print_worker_logs

    def divert(data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not take(data):
            print_to_screen(data, *args, **kwargs)

    return replacing(ray._private.worker, "print_worker_logs", divert)


def draining_node_ids() -> set[str]:
    """`ray.nodes` does not show which nodes have been given notice."""
    return set(ray._private.state.state.get_draining_nodes())


def slot_on_each_node(name: str, slots: int) -> dict[str, float]:
    """Every node has one unit of any resource with this prefix, which Ray Serve uses too."""
    return {f"{ray._raylet.IMPLICIT_RESOURCE_PREFIX}orcalike-{name}": math.floor(1e4 / slots) / 1e4}


def autoscaling_coordinator() -> Any:
    """A cluster has one slot for requests, which Ray Data and Ray Train share through this."""
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as shared

    return shared.get_or_create_autoscaling_coordinator()


def gpus_of_task() -> list[str] | None:
    """`None` outside a task, which the runtime context tells only on the task's own thread."""
    if not ray.is_initialized() or ray._private.worker.global_worker.mode != ray.WORKER_MODE:
        return None
    return list(map(str, ray.get_gpu_ids()))


def is_alive(actor: Any) -> bool:
    """Ray's public state API needs a dashboard."""
    return ray._private.state.actors(actor._actor_id.hex())["State"] == "ALIVE"


def pickled_untracked(references: list[Any]) -> list[bytes]:
    """The driver would keep a record for each reference and each worker that receives it."""

    def pickled() -> list[bytes]:
        # Ray then notes them for this short-lived thread alone, and does not pin them for ever.
        ray._private.worker.global_worker.get_serialization_context().set_in_band_serialization()
        return list(map(ray.cloudpickle.dumps, references))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(pickled).result()


@contextlib.contextmanager
def calling_java() -> Iterator[None]:
    """Ray calls a Java actor only in this mode. Left on, it breaks the worker's next tasks."""
    worker = ray._private.worker.global_worker
    before = worker.load_code_from_local
    worker.set_load_code_from_local(True)
    try:
        yield
    finally:
        worker.set_load_code_from_local(before)


def with_any_agent_port() -> contextlib.AbstractContextManager[None]:
    """`ray.init` has no argument for this port, and its fixed one allows one cluster a machine."""
    parameters = functools.partial(ray._private.parameter.RayParams, dashboard_agent_listen_port=0)
    return replacing(ray._private.parameter, "RayParams", parameters)


def dashboard_address() -> str | None:
    return ray._private.worker.get_dashboard_url()


def version_of_job_server(client: Any) -> str:
    """The client's `get_version` gives that of the job API, and not Ray's."""
    return client._do_request("GET", "/api/version").json()["ray_version"]


def set_callbacks_of_restored(tuner: Any, callbacks: list[Any]) -> None:
    """`Tuner.restore` has no argument for them."""
    tuner._local_tuner.get_run_config().callbacks = callbacks
