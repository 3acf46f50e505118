"""Makes Ray Train replace any number of dead workers, and lets us end its runs.

Holds for ray>=2.60,<2.62.
"""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orcalike.errors import ClusterError
from orcalike.patches.tools import check_private_names

_RESERVING_MODULE = "ray.train.v2._internal.execution.worker_group.worker_group"
_TRIAL_S = 20
_NAMES = {
    "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator": (
        "get_or_create_autoscaling_coordinator"
    ),
    "ray.data:Dataset": "iter_internal_ref_bundles",
    "ray.train.backend:Backend": "has_replica_groups",
    "ray.train.v2._internal.execution.callback:ControllerCallback": "after_controller_start",
    _RESERVING_MODULE: "placement_group",
    f"{_RESERVING_MODULE}:WorkerGroup": "get_replica_groups replace_replica_group",
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer": "_create_default_callbacks",
}

check_ray_libraries = functools.partial(check_private_names, _NAMES, ClusterError)


class LeanTrainer(DataParallelTrainer):
    """Leaves out the helper actors that would do nothing. Each takes seconds to start.

    The workers read no Ray Dataset shards, and Ray's cleaner cannot work without a dashboard.
    """

    def _create_default_callbacks(self) -> list[Any]:
        idle = {"DatasetsCallback"}
        if not ray._private.services.get_webui_url_from_internal_kv():
            idle.add("PlacementGroupCleanerCallback")
        callbacks = super()._create_default_callbacks()
        return [one for one in callbacks if type(one).__name__ not in idle]


class RevealController(ControllerCallback):
    """Tells the coordinator how to free the run's resources, which `fit` does not hand out.

    Only the controller can end a run. If it is killed, its placement groups are found by name.
    """

    def __init__(self, name: str, coordinator: ActorHandle) -> None:
        self._name = name
        self._coordinator = coordinator

    def after_controller_start(self, train_run_context: Any) -> None:
        self._coordinator.adopt.remote(self._name, ray.get_runtime_context().current_actor)
        module = importlib.import_module(_RESERVING_MODULE)
        create = module.placement_group
        names = (f"{self._name}-{n}" for n in itertools.count())
        vars(module)["placement_group"] = functools.partial(
            _pinned, lambda **options: create(name=next(names), **options)
        )


def _pinned(create: Callable[..., Any], **options: Any) -> Any:
    """Lets Ray choose the nodes, and returns a placement group that stays on those.

    Ray would move a lost node's places to the CPUs that the other nodes keep free for tasks, and
    nothing could then read that node's rows again.
    """
    trial = create(**options)
    if len(ray.nodes()) == 1:
        return trial
    is_placed = trial.wait(_TRIAL_S)
    nodes = ray.util.placement_group_table(trial)["bundles_to_node_id"]
    ray.util.remove_placement_group(trial)
    if not is_placed:
        raise WorkerGroupStartupTimeoutError(num_workers=len(nodes))
    labels = [{"ray.io/node-id": nodes[bundle]} for bundle in range(len(nodes))]
    return create(**options | {"bundle_label_selector": labels})


class ReplaceSeveral(WorkerGroupCallback):
    """To replace a worker, Ray Train calls all others, and ends the run if one of them is dead."""

    def after_worker_group_start(self, worker_group: Any) -> None:
        replace = worker_group.replace_replica_group

        def replace_among_the_living(index: int) -> None:
            active = [one for one in worker_group.get_replica_groups() if one.is_active()]
            pings = [one.get_workers()[0].actor.__ray_ready__.remote() for one in active]
            for one, ping in zip(active, pings, strict=True):
                try:
                    ray.get(ping)
                except ray.exceptions.RayError:
                    one.shutdown()
            replace(index)

        worker_group.replace_replica_group = replace_among_the_living
