"""Ray's objects and tasks, behind references that the rest of orcalike can use without Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from orcalike.cluster.ray.nodes import NODE_LABEL, this_node_id
from orcalike.patches.ray import preferring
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
    function: Callable[..., Any],
    *arguments: Any,
    results: int = 1,
    rebuilds: int = 3,
    node: str | None = None,
    cpus: float = 1,
) -> list[RayRef]:
    task = _call.options(
        name=f"orcalike.{function.__name__.lstrip('_')}",
        num_returns=results,
        num_cpus=cpus,
        max_retries=rebuilds,
        scheduling_strategy="DEFAULT" if node in (None, this_node_id()) else preferring(node),
    )
    unwrapped = (one.reference if isinstance(one, RayRef) else one for one in arguments)
    references = task.remote(function, *unwrapped)
    return list(map(RayRef, references if results > 1 else [references]))


def run_on(node: str, function: Callable[[], Any]) -> RayRef:
    task = _call.options(name="orcalike.probe", num_cpus=0, label_selector={NODE_LABEL: node})
    return RayRef(task.remote(function))


# In a Tune trial, a task would otherwise be confined to the trial's placement group.
@ray.remote(scheduling_strategy="DEFAULT")
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
