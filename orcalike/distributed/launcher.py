"""The Ray Train run that places the workers, and replaces those that die.

It does not use `TensorflowTrainer`. That class forces Keras 2 on the workers, whatever the
driver uses, and imports TensorFlow into the controller, which costs seconds and has no use there.
"""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray._common.network_utils import build_address
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orcalike.cluster.budget import WorkerPlan
from orcalike.cluster.ray_session import nodes_with_cpus
from orcalike.distributed import rendezvous

_RESERVING_MODULE = "ray.train.v2._internal.execution.worker_group.worker_group"


def run_workers(name: str, coordinator: ActorHandle, plan: WorkerPlan, directory: str) -> None:
    _Trainer(
        _worker_main,
        train_loop_config={"coordinator": coordinator, "plan": plan},
        backend_config=_RendezvousConfig(plan.shares_memory),
        scaling_config=ScalingConfig(
            num_workers=plan.count,
            use_gpu="GPU" in plan.resources,
            resources_per_worker=plan.resources,
            placement_strategy="SPREAD",
            label_selector=nodes_with_cpus() or None,
        ),
        # Ray Train never resets its count of failures, so the driver counts them, call by call.
        run_config=RunConfig(
            name="run",
            storage_path=directory,
            failure_config=FailureConfig(max_failures=-1),
            callbacks=[_RevealController(name, coordinator)],
        ),
    ).fit()


def _worker_main(config: dict[str, Any]) -> None:
    """The entry point of a worker process. No other process imports the worker's code."""
    importlib.import_module("orcalike.worker.main").serve(**config)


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
        self._coordinator.adopt.remote(ray.get_runtime_context().current_actor)
        module = importlib.import_module(_RESERVING_MODULE)
        create, names = module.placement_group, (f"{self._name}-{n}" for n in itertools.count())
        vars(module)["placement_group"] = lambda **options: create(name=next(names), **options)


class _Rendezvous(Backend):
    """Introduces the workers to each other, each time that Ray Train has started them."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        def call(function: Callable[..., Any], arguments: dict[int, Any]) -> dict[int, Any]:
            start = worker_group.execute_single_async
            answers = ray.get([start(worker, function, *own) for worker, own in arguments.items()])
            return dict(zip(arguments, answers, strict=True))

        places = worker_group.execute(_locate)
        rendezvous.arrange(places, call, share_memory=backend_config.share_memory)


@dataclass
class _RendezvousConfig(BackendConfig):
    """Selects `_Rendezvous` as the back end."""

    share_memory: bool

    @property
    def backend_cls(self) -> type[_Rendezvous]:
        return _Rendezvous


def _locate() -> tuple[str, str]:
    return ray.get_runtime_context().get_node_id(), build_address(*get_address_and_port())
