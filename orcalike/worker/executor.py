"""Runs a step's operations one after another on the calling thread, where a worker has one core.

TensorFlow's usual executor hands them from thread to thread, which with a core for each worker
gains nothing and costs a fifth of a small step. Both executors compute the same values.
"""

import contextlib
from typing import Any

from orcalike.model.lazy_tf import tf

# Python that calls TensorFlow again could run any graph.
_UNSUPPORTED = frozenset({"EagerPyFunc", "Enter", "Merge", "Switch"})


def running(*, inline: bool) -> contextlib.AbstractContextManager[None]:
    """A function must be both traced and called inside it."""
    if not inline:
        return contextlib.nullcontext()
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


def can_run_inline(step: Any) -> bool:
    """A branch or a loop that was traced earlier, as in a SavedModel, needs the usual executor."""
    return not any(
        node.op in _UNSUPPORTED
        or ("_lower_using_switch_merge" in node.attr and node.attr["_lower_using_switch_merge"].b)
        for node in nodes_of(step)
    )


def nodes_of(function: Any) -> list[Any]:
    """Returns the operations of a concrete function, and of all that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
