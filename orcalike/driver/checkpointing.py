"""Keeps one `fit` in a `model_dir`, and takes it up again in a later program."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from orcalike.checkpoint.format import Checkpoint
from orcalike.checkpoint.manager import KEPT, CheckpointManager
from orcalike.distributed.messages import Fit, TrainingPosition
from orcalike.driver.model_store import ModelStore
from orcalike.errors import ModelError, OrcalikeWarning
from orcalike.io import storage
from orcalike.reporting.progress import Display
from orcalike.utils.redaction import redacted


class Checkpointing:
    def __init__(self, model_dir: str, store: ModelStore) -> None:
        # Apart, so that a program that runs again finds each fit's own checkpoints.
        if stage := len(store.factory.changes):
            model_dir = storage.join(model_dir, f"recompiled-{stage}")
        self._folder, self._store = CheckpointManager(model_dir), store
        self._is_ours = False
        self._resumed: Checkpoint | None = None

    def begin(self, *, resume: bool) -> None:
        """Before any data is read. With `resume`, the model takes the newest checkpoint's state."""
        storage.check_writable(self._folder.folder, "model_dir")
        self._resumed = None
        if resume and (found := self._folder.newest()) is not None:
            self._resumed, name = found
            self._restore(self._resumed, name)
        elif not self._is_ours and self._folder.numbers():
            warnings.warn(
                f"{redacted(self._folder.folder)} holds checkpoints of an earlier run, "
                f"which this one's first {KEPT} will replace. To go on from them, pass "
                "`resume=True`.",
                OrcalikeWarning,
                stacklevel=3,
            )
        self._is_ours = True

    def resumed(self, task: Fit, callbacks: Sequence[Any], display: Display) -> Fit:
        """The task, moved to where the checkpoint stood."""
        if (checkpoint := self._resumed) is None:
            return task
        at = checkpoint.position
        if checkpoint.data != task.train.fingerprint:
            at = restarted_epoch(at)
        earlier = list(zip(checkpoint.callbacks, at.callbacks or (), strict=True))
        states = [_pop_state(earlier, type(callback).__name__) for callback in callbacks]
        display.say(f"Resuming from {at.describe()}")
        start = dataclasses.replace(at, callbacks=states)
        return dataclasses.replace(task, start=start, first_pass=checkpoint.first_pass)

    def keep(self, task: Fit, callbacks: Sequence[Any], position: TrainingPosition) -> None:
        self._folder.add(
            Checkpoint(
                learned=self._store.learned,
                position=position,
                seed=self._store.factory.seed,
                first_pass=task.first_pass,
                layers=self._store.layer_classes,
                callbacks=[type(callback).__name__ for callback in callbacks],
                data=task.train.fingerprint,
            )
        )

    def end(self) -> None:
        self._folder.wait()

    def _restore(self, checkpoint: Checkpoint, name: str) -> None:
        try:
            self._store.become(checkpoint.learned, checkpoint.seed, checkpoint.layers)
        except ModelError:
            raise ModelError(
                f"{name} is from a different model: its layers, its weights' shapes or its "
                "optimizer differ from what `model_creator` builds. Use another `model_dir`, or "
                "leave out `resume=True` to replace it."
            ) from None


def restarted_epoch(at: TrainingPosition) -> TrainingPosition:
    """A position in the data means nothing once the data has changed."""
    warnings.warn(
        "The data or the batch size has changed since the last checkpoint, so epoch "
        f"{at.epoch + 1} starts from its beginning.",
        OrcalikeWarning,
        stacklevel=1,
    )
    return dataclasses.replace(at, step_in_epoch=0, step_in_pass=0, metrics=None)


def _pop_state(states: list[tuple[str, dict[str, Any]]], class_name: str) -> dict[str, Any]:
    """Callbacks are matched by class, so that one may be added or dropped between runs."""
    position = next((n for n, (name, _) in enumerate(states) if name == class_name), None)
    return {} if position is None else states.pop(position)[1]
