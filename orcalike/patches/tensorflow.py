"""TensorFlow's private names, and its gRPC server. Holds for tensorflow>=2.20,<2.23."""

import contextlib
import functools
import importlib
import os
import re
import socket
from collections.abc import Callable
from typing import Any

from orcalike.patches.tools import Handlers, Place, intercepting
from orcalike.utils.lazy_tf import tf

_MODULE = "tensorflow.python.eager.context"
_MOST_RETIRED = 8
_LIBRARIES = ("keras", "orcalike", "tensorflow", "tensorflow_text", "tf_keras")

_retired: list[Any] = []  # kept, because to stop its server a runtime would wait for dead peers
_OPTIONS_VARIABLE = "TF_GRPC_DEFAULT_OPTIONS"
_OPTIONS = {
    "grpc.enable_http_proxy": 0,  # or the workers would look for each other behind `http_proxy`
    "grpc.client_idle_timeout_ms": 2**31 - 1,  # never, since the port is closed to a second call
}
# TensorFlow starts 64 queues with 48 threads for each server, and those outlive it.
_THREADS = {"TF_GRPC_WORKER_CACHE_QUEUES": "4", "TF_GRPC_WORKER_CACHE_THREADS": "8"}


def current() -> Any:
    return importlib.import_module(_MODULE).context()


def has_run() -> bool:
    return current()._initialized


def was_renewed() -> bool:
    return bool(_retired)


def is_worn_out() -> bool:
    """Only the end of the process frees the threads of the runtimes that it has retired."""
    return len(_retired) >= _MOST_RETIRED


def renew() -> None:
    """A process can join one strategy, before its first operation, and an abort ends it for good.

    Every tensor, variable and traced function of the process becomes unusable.
    """
    _retired.append(current())
    importlib.import_module(_MODULE)._reset_context()


def configure() -> None:
    """Before the first strategy of the process. What the user has set stays."""
    given = os.environ.get(_OPTIONS_VARIABLE, "")
    ours = [f"{name}={value}" for name, value in _OPTIONS.items() if name not in given]
    os.environ[_OPTIONS_VARIABLE] = ",".join(filter(None, [given, *ours]))
    for name, value in _THREADS.items():
        os.environ.setdefault(name, value)


def close_port(port: int) -> None:
    """The strategy's server listens on every interface, and runs any graph that it is sent.

    TensorFlow cannot stop it. The connections that the other workers have made go on.
    """
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                _stop_listening(int(name), port)


def _stop_listening(descriptor: int, port: int) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as one:
        is_listening = one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if is_listening and one.family != socket.AF_UNIX and one.getsockname()[1] == port:
            one.shutdown(socket.SHUT_RD)


def converting() -> Any:
    """Turns AutoGraph on again inside a function that was traced without it."""
    status = tf.__internal__.autograph.control_status_ctx()
    return type(status)(status=type(status.status).ENABLED)


def converted(function: Any) -> Any:
    """`tf.autograph.to_graph` takes no methods, and no functions that are converted already."""
    return tf.__internal__.autograph.tf_convert(function, converting())


def public_function(name: str) -> Place:
    return importlib.import_module("tensorflow"), name


def inlining_functions(*, even_compiled: bool) -> Handlers:
    """A user's `tf.function` would keep the graph that it was first traced with, for any step."""

    def call(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        body = function.python_function
        if (getattr(body, "__module__", None) or "").partition(".")[0] in _LIBRARIES:
            return original(function, *args, **kwargs)
        if function._jit_compile and not even_compiled:
            with intercepting(None):
                return original(function, *args, **kwargs)
        if function._autograph and not tf.executing_eagerly():
            body = converted(body)
        return body(*args, **kwargs)

    return {(tf.__internal__.function.Function, "__call__"): call}


@functools.cache
def moments_hold_the_mean_constant() -> bool:
    """Older versions of `tf.nn.moments` do, which shows only in a gradient of a gradient."""
    with new_graph("moments").as_default() as graph:
        tf.nn.moments(tf.ones(2), [0])
    return any(operation.type == "SquaredDifference" for operation in graph.get_operations())


def new_graph(name: str) -> Any:
    """A function's graph, in which layers can be traced. `tf.Graph` would hide the variables."""
    return tf.__internal__.FuncGraph(name)


def is_never_inlined(call: Any) -> bool:
    """For a node that calls a function."""
    return any(name in call.attr and call.attr[name].b for name in ("_noinline", "_XlaMustCompile"))


def has_chosen_keras(module: Any) -> bool:
    """`tf.keras` is fixed at its first use."""
    lazy = vars(module)["keras"]
    return type(lazy).__name__ != "KerasLazyLoader" or lazy._tfll_initialized


def is_tape_recording() -> bool:
    return importlib.import_module("tensorflow.python.eager.record").could_possibly_record()


def before_each_write(variable: Any, note: Callable[[], None]) -> None:
    """TensorFlow keeps no count of a variable's changes. Its methods are shadowed for good."""

    def noting(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note()
        return write(*args, **kwargs)

    for name in filter(re.compile("assign|scatter").search, dir(type(variable))):
        vars(variable)[name] = functools.partial(noting, getattr(variable, name))
