"""The Ray Train run that places the workers, and replaces those that die.

It does not use `TensorflowTrainer`. That class forces Keras 2 on the workers, whatever the
driver uses, and imports TensorFlow into the controller, which costs seconds and has no use there.
"""

import importlib
import json
import os
from dataclasses import dataclass
from typing import Any

import ray
from ray._common.network_utils import build_address
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orcalike.cluster.budget import WorkerPlan


def run_workers(coordinator: Any, plan: WorkerPlan, folder: str) -> None:
    DataParallelTrainer(
        _worker_main,
        train_loop_config={"coordinator": coordinator, "plan": plan},
        backend_config=_TfClusterConfig(),
        scaling_config=ScalingConfig(
            num_workers=plan.count,
            use_gpu="GPU" in plan.resources,
            resources_per_worker=plan.resources,
            placement_strategy="SPREAD",
        ),
        # Ray Train never resets its count of failures, so the driver counts them, call by call.
        run_config=RunConfig(
            name="run",
            storage_path=folder,
            failure_config=FailureConfig(max_failures=-1),
            callbacks=[_RevealController(coordinator)],
        ),
    ).fit()


def _worker_main(config: dict[str, Any]) -> None:
    """The entry point of a worker process. No other process imports the worker's code."""
    importlib.import_module("orcalike.worker.main").serve(**config)


class _RevealController(ControllerCallback):
    """Only its controller can end a run and free its CPUs, and `fit` does not hand that out."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator

    def after_controller_start(self, train_run_context: Any) -> None:
        self._coordinator.adopt.remote(ray.get_runtime_context().current_actor)


class _TfCluster(Backend):
    """Tells MultiWorkerMirroredStrategy on each worker where the others are."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        addresses = [build_address(*pair) for pair in worker_group.execute(get_address_and_port)]
        ray.get(
            [
                worker_group.execute_single_async(rank, _set_tf_config, addresses, rank)
                for rank in range(len(addresses))
            ]
        )


@dataclass
class _TfClusterConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[_TfCluster]:
        return _TfCluster


def _set_tf_config(addresses: list[str], rank: int) -> None:
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
