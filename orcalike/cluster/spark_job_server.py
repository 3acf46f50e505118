"""Guards the HTTP server through which Ray's autoscaler starts nodes on Spark's executors.

It takes the options of `ray start` from anyone, and does not know Ray's token. All of its clients
put its port into a URL as text, so a secret that follows the port arrives as a part of the path.
"""

import contextlib
import hmac
import os
import secrets
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from unittest.mock import patch


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Around the life of a cluster from `setup_ray_cluster`."""
    from ray.autoscaler._private.spark import spark_job_server as module
    from ray.util.spark import cluster_init

    secret, servers = secrets.token_hex(16), []
    start_server, describe_cluster = module._start_spark_job_server, cluster_init.AutoscalingCluster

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
        patch.multiple(
            module, SparkJobServerRequestHandler=Handler, _start_spark_job_server=start_with_secret
        ),
        patch.object(cluster_init, "AutoscalingCluster", describe_with_secret),
    ):
        try:
            yield
        finally:
            for server in servers:  # which Ray stops, but leaves listening
                server.server_close()
