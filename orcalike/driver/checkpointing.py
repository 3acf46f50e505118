"""Keeps one `fit` in a `model_dir`, and takes it up again in a later program."""

import dataclasses
from typing import Any

from orcalike.checkpoint.format import Checkpoint
from orcalike.checkpoint.manager import KEPT, CheckpointManager
from orcalike.distributed.fit_plan import TrainingPosition
from orcalike.driver.model_store import ModelStore
from orcalike.errors import ModelError, warn
from orcalike.io import storage
from orcalike.utils.redaction import redacted


class Checkpointing:
    """An estimator's checkpoints in its `model_dir`.

    Attributes:
        resumed: The checkpoint from which the current fit goes on.
    """

    def __init__(self, model_dir: str, store: ModelStore) -> None:
        # Apart, so that a program that runs again finds each fit's own checkpoints.
        if stage := len(store.factory.changes):
            model_dir = storage.join(model_dir, f"recompiled-{stage}")
        self._manager, self._store = CheckpointManager(model_dir), store
        self.wait, self._is_ours = self._manager.wait, False
        self.resumed: Checkpoint | None = None

    def begin(self, *, resume: bool) -> None:
        """With `resume`, it gives the model the newest checkpoint's state."""
        storage.check_writable(self._manager.directory, "model_dir")
        self.resumed = None
        if resume and (found := self._manager.newest()) is not None:
            self.resumed, name = found
            try:
                self._store.restore(self.resumed)
            except ModelError:
                raise ModelError(
                    f"{name} is from a different model: its layers, its weights' shapes or its "
                    "optimizer differ from what `model_creator` builds. Use another `model_dir`, "
                    "or leave out `resume=True` to replace it."
                ) from None
        elif not self._is_ours and self._manager.numbers():
            warn(
                f"{redacted(self._manager.directory)} holds checkpoints of an earlier run, "
                f"which this run's first {KEPT} will replace. To continue from them, pass "
                "`resume=True`."
            )
        self._is_ours = True

    def keep(self, at: TrainingPosition, first_pass: int, callbacks: list[str], data: str) -> None:
        details = {"position": at, "first_pass": first_pass, "callbacks": callbacks, "data": data}
        self._manager.add(self._store.checkpoint(**details))


def resumed_position(checkpoint: Checkpoint, data: str, callbacks: list[str]) -> TrainingPosition:
    """Returns where a fit with this fingerprint and these classes of callbacks goes on."""
    at = checkpoint.position if checkpoint.data == data else restarted_epoch(checkpoint.position)
    earlier = list(zip(checkpoint.callbacks, at.callbacks or (), strict=True))
    return dataclasses.replace(at, callbacks=[_pop_state(earlier, name) for name in callbacks])


def restarted_epoch(at: TrainingPosition) -> TrainingPosition:
    """A position in the data means nothing once the data has changed."""
    warn(
        "The data or the batch size has changed since the last checkpoint, so epoch "
        f"{at.epoch + 1} starts from its beginning."
    )
    return dataclasses.replace(at, step_in_epoch=0, step_in_pass=0, metrics=None)


def _pop_state(states: list[tuple[str, dict[str, Any]]], class_name: str) -> dict[str, Any]:
    """Callbacks are matched by class, so that one may be added or dropped between runs."""
    position = next((n for n, (name, _) in enumerate(states) if name == class_name), None)
    return {} if position is None else states.pop(position)[1]
