"""Tells which GPUs Spark or Ray has given to the task that this process is running."""

import os
import sys


def reserved_gpus() -> list[int] | None:
    """Returns their numbers among those that CUDA shows, or `None` outside a task."""
    tasks = sys.modules.get("pyspark.taskcontext")
    task = tasks and tasks.TaskContext.get()
    if task is not None:
        gpus = task.resources().get("gpu")
        return _as_cuda_shows(gpus.addresses if gpus else [])
    if sys.modules.get("ray") is None:
        return None
    from orcalike.patches.ray import gpus_of_task

    addresses = gpus_of_task()
    return None if addresses is None else _as_cuda_shows(addresses)


def _as_cuda_shows(addresses: list[str]) -> list[int]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [int(address) for address in addresses if address.isdigit()]
    return [number for number, name in enumerate(visible.split(",")) if name in addresses]
