"""Divides the cores of Spark's executors between Ray's nodes and Spark's own tasks.

A Ray node is a Spark task that never ends. If such tasks held every core, no DataFrame could be
computed any more.
"""

from dataclasses import dataclass

from orcalike.errors import ArgumentError
from orcalike.utils.checks import counted

_ONE_IN = 4  # of the cores, or else of the executors, stays with Spark


@dataclass(frozen=True, kw_only=True)
class ExecutorSplit:
    """What Ray takes, and how many of Spark's tasks fit beside it on each executor."""

    nodes: int
    cores: int
    tasks_beside: int


def split_executors(
    executors: int, executor_cores: int, task_cores: int, nodes: int | None, cores: int | None
) -> ExecutorSplit:
    """`nodes` and `cores` are the user's choice, or `None` for the default."""
    kept = max(executor_cores // _ONE_IN // task_cores, 1) * task_cores
    cores = cores or (executor_cores - kept if executor_cores > kept else executor_cores)
    tasks_beside = (executor_cores - cores) // task_cores
    nodes = nodes or (executors if tasks_beside else executors - max(executors // _ONE_IN, 1))
    has = f"Spark has {counted(executors, 'executor')} with {counted(executor_cores, 'core')} each"
    if cores > executor_cores or nodes > executors:
        raise ArgumentError(
            f"You asked for num_executors={nodes} and cores={cores}, but {has}. Ask for less, or "
            "give the Spark session more."
        )
    if not tasks_beside and nodes in (0, executors):
        raise ArgumentError(
            f"{has}, and Ray would leave it no room for its own tasks. Lower `cores` or "
            "`num_executors`, or give the Spark session more cores."
        )
    return ExecutorSplit(nodes=nodes, cores=cores, tasks_beside=tasks_beside)
