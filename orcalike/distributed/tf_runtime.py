"""Gives a living process a new TensorFlow runtime, so that it can join a new strategy.

TensorFlow lets a process join one strategy, before its first operation, and an aborted collective
ends that strategy for good. It has no public way to start again.
"""

import importlib
from typing import Any

_MODULE = "tensorflow.python.eager.context"
_MOST_RETIRED = 8

_retired: list[Any] = []  # kept, because to stop its server a runtime would wait for dead peers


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
    """Every tensor, variable and traced function of the process becomes unusable."""
    _retired.append(current())
    importlib.import_module(_MODULE)._reset_context()
