"""Sets up the gRPC server that the strategy starts, and closes its port.

That server listens on every interface, asks for no credentials, and runs any graph that it is
sent. TensorFlow has no setting for either, and cannot stop it.
"""

import contextlib
import os
import socket

_OPTIONS_VARIABLE = "TF_GRPC_DEFAULT_OPTIONS"
_OPTIONS = {
    "grpc.enable_http_proxy": 0,  # or the workers would look for each other behind `http_proxy`
    "grpc.client_idle_timeout_ms": 2**31 - 1,  # never, since the port is closed to a second call
}
# TensorFlow starts 64 queues with 48 threads for each server, and those outlive it.
_THREADS = {"TF_GRPC_WORKER_CACHE_QUEUES": "4", "TF_GRPC_WORKER_CACHE_THREADS": "8"}


def configure() -> None:
    """Before the first strategy of the process. What the user has set stays."""
    given = os.environ.get(_OPTIONS_VARIABLE, "")
    ours = [f"{name}={value}" for name, value in _OPTIONS.items() if name not in given]
    os.environ[_OPTIONS_VARIABLE] = ",".join(filter(None, [given, *ours]))
    for name, value in _THREADS.items():
        os.environ.setdefault(name, value)


def close_port(port: int) -> None:
    """Refuses new connections. Those that the other workers have made go on."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                _stop_listening(int(name), port)


def _stop_listening(descriptor: int, port: int) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as one:
        is_listening = one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if is_listening and one.family != socket.AF_UNIX and one.getsockname()[1] == port:
            one.shutdown(socket.SHUT_RD)
