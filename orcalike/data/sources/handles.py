"""Sends a large value once to each node, where a task's closure would carry it every time."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import ray

from orcalike.cluster.ray_session import fetch

if TYPE_CHECKING:
    from pyspark import SparkContext

T = TypeVar("T")


def broadcast(context: "SparkContext", value: T) -> Callable[[], T]:
    """Spark frees it with the last plan that uses it."""
    variable = context.broadcast(value)
    return lambda: variable.value


def in_object_store(value: T) -> Callable[[], T]:
    return functools.partial(fetch, ray.put(value), "the model")
