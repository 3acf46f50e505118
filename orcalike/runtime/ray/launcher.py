"""A Ray Train run, which places workers and replaces each one that dies.

It does not use `TensorflowTrainer`. That class forces Keras 2 on the workers, whatever the
driver uses, and imports TensorFlow into the controller, which costs seconds and has no use there.
"""

from dataclasses import dataclass

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.ray.nodes import NODE_LABEL, nodes_with_cpus, this_node_id
from orcalike.patches.ray_train import (
    LeanTrainer,
    ReplaceSeveral,
    RevealController,
    check_ray_libraries,
)


def run_workers(
    name: str, coordinator: ActorHandle, plan: WorkerPlan, nodes: list[str], directory: str
) -> None:
    check_ray_libraries()
    drivers_node = this_node_id()  # where the coordinator is
    LeanTrainer(
        lambda: _worker_main(coordinator, plan, name, drivers_node),
        backend_config=_OneByOneConfig(),
        scaling_config=ScalingConfig(
            num_workers=plan.processes,
            use_gpu="GPU" in plan.resources,
            resources_per_worker=plan.resources,
            placement_strategy="SPREAD",
            label_selector=[{NODE_LABEL: node} for node in nodes] or nodes_with_cpus() or None,
        ),
        # Ray Train never resets its count of failures, so the driver counts them, call by call.
        run_config=RunConfig(
            name=name,
            storage_path=directory,
            failure_config=FailureConfig(max_failures=-1),
            callbacks=[RevealController(name, coordinator), ReplaceSeveral()],
        ),
    ).fit()


def _worker_main(coordinator: ActorHandle, plan: WorkerPlan, run: str, drivers_node: str) -> None:
    """The entry point of a worker process. The controller never imports the worker's code."""
    from orcalike.runtime.ray.process import start

    start(coordinator, plan, (run, ray.train.get_context().get_world_rank()), drivers_node)


class _OneByOne(Backend):
    """Makes Ray Train replace a dead worker alone. The driver introduces it to the others."""

    has_replica_groups = True


@dataclass
class _OneByOneConfig(BackendConfig):
    """Selects `_OneByOne` as the back end."""

    @property
    def backend_cls(self) -> type[_OneByOne]:
        return _OneByOne
