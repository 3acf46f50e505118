"""One trial, in a Tune actor: an ordinary estimator, whose workers stay warm for the next trial."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from orcalike.cluster.context import init, shutdown
from orcalike.cluster.settings import running_context
from orcalike.driver.models.store import RememberedArguments
from orcalike.errors import ArgumentError
from orcalike.estimator import Estimator
from orcalike.runtime.ray.warm_groups import warm_groups_of
from orcalike.shipping.serialization import SerializedCode
from orcalike.state.model_dir import CheckpointManager
from orcalike.utils.checks import listing
from orcalike.utils.timeouts import CALL_TIMEOUT_S

_REMEMBERED_FILE, _REMEMBERED_VERSION = "habits.json", 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """What all trials of a search share."""

    code: SerializedCode  # the creator, and the arguments of `from_keras` and of `fit`
    tables: dict[str, Any]  # those arguments of `fit` that are in the object store
    metric: str
    folder: str
    environment: dict[str, str]
    settings: dict[str, Any]  # for `init`


class OrcalikeTrialSpecHolder:
    """Tune pickles what a trainable holds, and so would pin the data for good. This lets go."""

    def __init__(self, spec: TrialSpec) -> None:
        self._spec = spec

    def get(self) -> TrialSpec:
        return self._spec


def trainable(holder: str) -> type:
    from ray.tune.trainable.function_trainable import wrap_function

    def orcalike_trial(config: dict[str, Any]) -> None:
        _run(ray.get(ray.get_actor(holder).get.remote(), timeout=CALL_TIMEOUT_S), config)

    base: Any = wrap_function(orcalike_trial)

    class OrcalikeTrial(base):
        def cleanup(self) -> None:
            try:
                super().cleanup()
            finally:
                if (context := running_context()) is not None:
                    warm_groups_of(context).close(wait=True)
                shutdown()

    return OrcalikeTrial


def estimator_for(
    creator: Any, options: Mapping[str, Any], config: Mapping[str, Any], **more: Any
) -> Estimator:
    merged = {**(options.get("config") or {}), **config}
    return Estimator.from_keras(creator, **{**options, "config": merged, **more})


def restore(estimator: Estimator, folder: str) -> None:
    """From a trial's checkpoint, through the creator, so that any model will do."""
    found = CheckpointManager(folder).newest()
    assert found is not None
    estimator._store.restore(found.checkpoint)
    lineage = found.checkpoint.lineage
    estimator._store.rules = estimator._store.rules.with_fills((lineage and lineage.fills) or {})
    notes = json.loads(Path(folder, _REMEMBERED_FILE).read_text())
    estimator._store.remembered = RememberedArguments.from_notes(notes)


def _run(spec: TrialSpec, config: dict[str, Any]) -> None:
    from ray import tune

    os.environ.update(spec.environment)
    os.chdir(spec.folder)
    init(**spec.settings)
    creator, options, arguments = spec.code.load()
    # A scheduler may move a checkpoint to another config.
    arguments = {**arguments, **spec.tables, "resume": "force", "verbose": 0}
    arguments["batch_size"] = config.get("batch_size", arguments["batch_size"])
    with tempfile.TemporaryDirectory() as folder:
        if (earlier := tune.get_checkpoint()) is not None:
            earlier.to_directory(folder)
        estimator = estimator_for(creator, options, config, model_dir=folder)

        def report(epoch: int, logs: dict[str, Any]) -> None:
            numbers = {name: value for name, value in logs.items() if isinstance(value, float)}
            if spec.metric in numbers:
                with tempfile.TemporaryDirectory() as kept:
                    _keep(estimator, folder, kept)
                    checkpoint = tune.Checkpoint.from_directory(kept)
                    tune.report({**numbers, "epoch": epoch + 1}, checkpoint=checkpoint)
            elif not spec.metric.startswith("val_") or "val_loss" in numbers:
                raise ArgumentError(
                    f"`metric` is {spec.metric!r}, but the model reports {listing(numbers)}."
                )

        estimator.fit(**arguments, on_epoch=report)


def _keep(estimator: Estimator, model_dir: str, target: str) -> None:
    assert estimator._checkpointing is not None
    estimator._checkpointing.check_written()
    for name in estimator._checkpointing.newest_files():
        shutil.copy(Path(model_dir, name), target)
    notes = {"format_version": _REMEMBERED_VERSION, **estimator._store.remembered.to_notes()}
    Path(target, _REMEMBERED_FILE).write_text(json.dumps(notes))
