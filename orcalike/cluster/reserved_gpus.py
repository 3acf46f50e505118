"""Tells which GPUs Spark or Ray has given to the task that this process is running."""

import os
import sys

import ray


def reserved_gpus() -> list[int] | None:
    """Returns their numbers among those that CUDA shows, or `None` outside a task."""
    tasks = sys.modules.get("pyspark.taskcontext")
    if tasks is not None and (task := tasks.TaskContext.get()) is not None:
        gpus = task.resources().get("gpu")
        return _as_cuda_shows(gpus.addresses if gpus else [])
    if ray.is_initialized() and ray._private.worker.global_worker.mode == ray.WORKER_MODE:
        return _as_cuda_shows(list(map(str, ray.get_gpu_ids())))
    return None


def _as_cuda_shows(addresses: list[str]) -> list[int]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [int(address) for address in addresses if address.isdigit()]
    return [number for number, name in enumerate(visible.split(",")) if name in addresses]
