"""What the user has asked of `init`, and the context that it has started."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from orcalike.cluster.context import Context


MEMORY_FRACTION = 0.3  # of a node, for each of Spark and Ray's object store

last_context: list["Context"] = []  # which `init` fills


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `init`, checked."""

    address: str | None = None
    spark: "SparkSession | None" = None
    cores: int | None = None
    memory: int | None = None
    num_executors: int | None = None
    spark_conf: Mapping[str, Any] | None = None
    shuffle_memory: int = 256 * 2**20
    object_store_memory: int | None = None
    scratch_dir: str | None = None
    staging_dir: str | None = None
    ray_options: Mapping[str, Any] | None = None


def running_context() -> "Context | None":
    """Returns the context that `init` has started. It starts none, and imports no Ray."""
    return next((context for context in last_context if not context.closed), None)
