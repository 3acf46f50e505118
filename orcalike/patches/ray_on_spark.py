"""The private names of `ray.util.spark`. Holds for ray>=2.60,<2.62."""

import contextlib
import functools
import hmac
import os
import secrets
from collections.abc import Iterator
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.autoscaler._private.spark import spark_job_server as module
from ray.util.spark import cluster_init, utils

from orcalike.errors import ClusterError
from orcalike.patches.tools import check_private_names, replacing

_NAMES = {
    "ray._raylet:AuthenticationTokenLoader": "get_raw_token",
    "ray.util.spark.cluster_init": (
        "_active_ray_cluster _active_ray_cluster_rwlock _create_hook_entry"
    ),
    "ray.util.spark.cluster_init:RayClusterOnSpark": "head_proc",
}

check_ray_on_spark = functools.partial(check_private_names, _NAMES, ClusterError)


def default_root() -> str:
    """The platform's choice, below which we make a private directory."""
    return cluster_init._create_hook_entry(is_global=False).get_default_temp_root_dir()


def cluster_token() -> str | None:
    """Ray expects it on each executor's disk, and does not send it there."""
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    return AuthenticationTokenLoader.instance().get_raw_token()


@contextlib.contextmanager
def hosted_by(session: Any, log: Any) -> Iterator[None]:
    """Ray would take the thread's own session, and print its head's output on the screen."""
    with (
        _guarding_job_server(),
        replacing(utils, "sys", SimpleNamespace(stdout=log)),
        replacing(cluster_init, "get_spark_session", lambda: session),
    ):
        yield


def giving_nodes(variables: dict[str, str]) -> contextlib.AbstractContextManager[None]:
    """`setup_ray_cluster` has no argument for the environment of the nodes."""
    hook = cluster_init._create_hook_entry(is_global=False)
    merged = hook.custom_environment_variables() | variables
    return replacing(type(hook), "custom_environment_variables", lambda _: merged)


def active_cluster() -> Any:
    """Ray hands out only its address, and ends its head before its nodes."""
    with cluster_init._active_ray_cluster_rwlock:  # which a start that was interrupted still holds
        return cluster_init._active_ray_cluster


def forget_cluster() -> None:
    """Ray's own shutdown fails half way if Spark has stopped first."""
    with contextlib.suppress(AttributeError):
        cluster_init.shutdown_ray_cluster()
    cluster_init._active_ray_cluster = None


@contextlib.contextmanager
def _guarding_job_server() -> Iterator[None]:
    """The server that starts Ray's nodes takes requests from anyone, and knows no token.

    All of its clients put its port into a URL as text, so a secret that follows the port arrives
    as a part of the path.
    """

    secret = secrets.token_hex(16)
    servers = []
    start_server = module._start_spark_job_server
    describe_cluster = cluster_init.AutoscalingCluster

    class Handler(module.SparkJobServerRequestHandler):
        def do_POST(self) -> None:
            given, _, path = self.path.removeprefix("/").partition("/")  # type: ignore[has-type]
            if not hmac.compare_digest(given.encode(), secret.encode()):
                self.send_response(HTTPStatus.FORBIDDEN)
                self.end_headers()
                return
            self.path = f"/{path}"
            super().do_POST()

    def start_with_secret(*args: Any, **kwargs: Any) -> Any:
        server = start_server(*args, **kwargs)
        servers.append(server)
        host, port = server.server_address[:2]
        server.server_address = host, f"{port}/{secret}"
        return server

    def describe_with_secret(*args: Any, extra_provider_config: Any, **kwargs: Any) -> Any:
        config = dict(extra_provider_config)
        config["spark_job_server_port"] = f"{config['spark_job_server_port']}/{secret}"
        # Ray writes the config to this file, which keeps the mode that it has.
        file = os.path.join(config["ray_temp_dir"], "autoscaling_config.json")
        os.close(os.open(file, os.O_CREAT, 0o600))
        return describe_cluster(*args, extra_provider_config=config, **kwargs)

    with (
        replacing(module, "SparkJobServerRequestHandler", Handler),
        replacing(module, "_start_spark_job_server", start_with_secret),
        replacing(cluster_init, "AutoscalingCluster", describe_with_secret),
    ):
        try:
            yield
        finally:
            for server in servers:  # which Ray stops, but leaves listening
                server.server_close()
