"""Sends a large value once to each node, where a task's closure would carry it every time."""

import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from orcalike.cluster.ray_session import fetch

if TYPE_CHECKING:
    from pyspark import SparkContext

T = TypeVar("T")

_MOST_UNCOLLECTED = 32 * 2**20  # bytes


class _BroadcastFiles:
    """The driver's files of one context's broadcasts, which Spark keeps until it stops."""

    def __init__(self) -> None:
        self._references: dict[str, Any] = {}  # weak ones in Java, by the path
        self._uncollected = 0

    def add(self, context: "SparkContext", variable: Any) -> None:
        self._uncollected += os.path.getsize(variable._path)
        weak = context._jvm.java.lang.ref.WeakReference(variable._jbroadcast)
        self._references[variable._path] = weak

    def free_unused(self, context: "SparkContext") -> None:
        """Spark frees its own copies after a collection, which may be half an hour away."""
        if self._uncollected < _MOST_UNCOLLECTED:
            return
        self._uncollected = 0
        gc.collect()  # a DataFrame in a cycle keeps its plan
        context._jvm.System.gc()
        for path, weak in list(self._references.items()):
            if weak.get() is None:
                del self._references[path]
                Path(path).unlink(missing_ok=True)


_files: "weakref.WeakKeyDictionary[SparkContext, _BroadcastFiles]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def broadcast(context: "SparkContext", value: T) -> Callable[[], T]:
    """It is freed at a later call, once no plan uses it."""
    with _lock:
        files = _files.setdefault(context, _BroadcastFiles())
        files.free_unused(context)
        variable = context.broadcast(value)
        files.add(context, variable)
    return lambda: variable.value


def in_object_store(value: T) -> Callable[[], T]:
    return functools.partial(fetch, ray.put(value), "the model")
