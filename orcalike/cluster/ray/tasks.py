"""Ray's objects and tasks, behind references that the rest of orcalike can use without Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orcalike.cluster.ray.nodes import NODE_LABEL, this_node_id
from orcalike.patches.ray import slot_on_each_node
from orcalike.utils.references import Ref
from orcalike.utils.timeouts import FETCH_TIMEOUT_S


@dataclass(frozen=True)
class RayRef(Ref):
    """A value in Ray's object store."""

    reference: ray.ObjectRef

    def get(self, timeout: float = FETCH_TIMEOUT_S) -> Any:
        return ray.get(self.reference, timeout=timeout)

    def cancel(self) -> None:
        ray.cancel(self.reference)


def put(value: Any) -> RayRef:
    return RayRef(ray.put(value))


def submit(
    function: Callable[..., Any], *arguments: Any, results: int = 1, rebuilds: int = 3
) -> list[RayRef]:
    references = _start(function, arguments, num_returns=results, max_retries=rebuilds)
    return list(map(RayRef, references if results > 1 else [references]))


def submit_on(
    node: str | None, function: Callable[..., Any], *arguments: Any, queue: str, at_once: int
) -> RayRef:
    """For a task that gets blocks by itself. If the node has gone, it runs on another.

    It holds no CPU, because Ray would not take that back to rebuild a lost block that the task is
    waiting for. Instead, a node runs so many tasks of one queue `at_once`.
    """
    options: dict[str, Any] = {"num_cpus": 0, "resources": slot_on_each_node(queue, at_once)}
    if node is not None and node != this_node_id():
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True)
    return RayRef(_start(function, arguments, **options))


def _start(function: Callable[..., Any], arguments: tuple[Any, ...], **options: Any) -> Any:
    task = _call.options(name=f"orcalike.{function.__name__.lstrip('_')}", **options)
    unwrapped = (one.reference if isinstance(one, RayRef) else one for one in arguments)
    return task.remote(function, *unwrapped)


def run_on(node: str, function: Callable[[], Any]) -> RayRef:
    task = _call.options(name="orcalike.probe", num_cpus=0, label_selector={NODE_LABEL: node})
    return RayRef(task.remote(function))


# In a Tune trial, a task would otherwise be confined to the trial's placement group.
@ray.remote(scheduling_strategy="DEFAULT")
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
