"""Runs a step's operations one after another on one thread, where a worker has one core.

TensorFlow's usual executor hands them from thread to thread, which with a core for each worker
gains nothing and costs a fifth of a small step. Both executors compute the same values.
"""

import contextlib
from typing import Any

from orcalike.patches.tensorflow import is_never_inlined
from orcalike.utils.lazy_tf import tf

THREADS_HELD = 2  # of the pool, by a running loop; a data creator needs others meanwhile
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_UNSUPPORTED = ("EagerPyFunc", "Enter", "Merge", "Switch")


def running(*, inline: bool) -> contextlib.AbstractContextManager[None]:
    """A loop must be both traced and called inside it."""
    if not inline:
        return contextlib.nullcontext()
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


def can_run_inline(nodes: list[Any]) -> bool:
    """Each nested function would hold one more thread of the pool, and could wait for ever."""
    return not any(map(_runs_a_function, nodes))


def _runs_a_function(node: Any) -> bool:
    if node.op in _CALLS:  # which TensorFlow replaces with their bodies, unless told otherwise
        return is_never_inlined(node)
    has_function = any(value.HasField("func") or value.list.func for value in node.attr.values())
    return has_function or node.op in _UNSUPPORTED
