"""A Ray Train run, which places workers and replaces each one that dies.

It does not use `TensorflowTrainer`. That class forces Keras 2 on the workers, whatever the
driver uses, and imports TensorFlow into the controller, which costs seconds and has no use there.
"""

import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.ray_session import NODE_LABEL, nodes_with_cpus

_RESERVING_MODULE = "ray.train.v2._internal.execution.worker_group.worker_group"
_TRIAL_S = 20


def run_workers(
    name: str, coordinator: ActorHandle, plan: WorkerPlan, nodes: list[str], directory: str
) -> None:
    _Trainer(
        _worker_main,
        train_loop_config={"coordinator": coordinator, "plan": plan, "run": name},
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
            callbacks=[_RevealController(name, coordinator), _ReplaceSeveral()],
        ),
    ).fit()


def _worker_main(config: dict[str, Any]) -> None:
    """The entry point of a worker process. No other process imports the worker's code."""
    slot = config["run"], ray.train.get_context().get_world_rank()
    importlib.import_module("orcalike.worker.main").serve(
        config["coordinator"], config["plan"], slot
    )


class _Trainer(DataParallelTrainer):
    """Leaves out the helper actors that would do nothing. Each takes seconds to start.

    The workers read no Ray Dataset shards, and Ray's cleaner cannot work without a dashboard.
    """

    def _create_default_callbacks(self) -> list[Any]:
        idle = {"DatasetsCallback"}
        if not ray._private.services.get_webui_url_from_internal_kv():
            idle.add("PlacementGroupCleanerCallback")
        callbacks = super()._create_default_callbacks()
        return [one for one in callbacks if type(one).__name__ not in idle]


class _RevealController(ControllerCallback):
    """Tells the coordinator how to free the run's resources, which `fit` does not hand out.

    Only the controller can end a run. If it is killed, its placement groups are found by name.
    """

    def __init__(self, name: str, coordinator: ActorHandle) -> None:
        self._name, self._coordinator = name, coordinator

    def after_controller_start(self, train_run_context: Any) -> None:
        self._coordinator.adopt.remote(self._name, ray.get_runtime_context().current_actor)
        module = importlib.import_module(_RESERVING_MODULE)
        create, names = module.placement_group, (f"{self._name}-{n}" for n in itertools.count())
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
    labels = [{NODE_LABEL: nodes[bundle]} for bundle in range(len(nodes))]
    return create(**options | {"bundle_label_selector": labels})


class _ReplaceSeveral(WorkerGroupCallback):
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


class _OneByOne(Backend):
    """Makes Ray Train replace a dead worker alone. The driver introduces it to the others."""

    has_replica_groups = True


@dataclass
class _OneByOneConfig(BackendConfig):
    """Selects `_OneByOne` as the back end."""

    @property
    def backend_cls(self) -> type[_OneByOne]:
        return _OneByOne
