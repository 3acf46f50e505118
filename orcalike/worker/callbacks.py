"""Keras callbacks on many workers: all run them, rank 0 writes, and their state comes home."""

import contextlib
import numbers
from typing import Any, Literal

import numpy as np

from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Evaluate, Fit, Logs, TrainingPosition, plain_value
from orcalike.model.callbacks import (
    KERAS_PACKAGES,
    PATH_ATTRIBUTES,
    is_callback,
    restore_attributes,
)
from orcalike.model.keras_api import overriding
from orcalike.worker.callback_files import FileRelay, drop_rows_from
from orcalike.worker.replica import Replica

Phase = Literal["train", "test"]

_RANK_0_ONLY = ("ModelCheckpoint", "CSVLogger", "TensorBoard", "RemoteMonitor", "ProgbarLogger")
# Keras flips the sign of `min_delta` when it first sets up a monitor, and would flip it again.
# Paths are left out because a worker may have changed them.
_NOT_STATE = ("min_delta", *PATH_ATTRIBUTES.values(), "_log_write_dir", "_train_dir", "_val_dir")


class WorkerCallbacks:
    """`hooks` is Keras's own CallbackList, over the callbacks that this rank runs."""

    def __init__(
        self, task: Fit | Evaluate, replica: Replica, peers: CoordinatorClient, **params: Any
    ) -> None:
        model, api, rank = replica.model, replica.api, peers.rank
        self.all: list[Any] = task.callbacks.load()
        self.files = FileRelay(self.all, task.destinations if rank == 0 else [], peers.tell)
        self._steps_per_execution = api.steps_per_execution(model)
        own = [c for c in self.all if rank == 0 or not _writes(c)]
        self.last_epoch_logs: Logs = {}
        recorder = api.keras.callbacks.LambdaCallback(on_epoch_end=self._record)
        self.hooks = api.keras.callbacks.CallbackList(
            [*own, recorder], add_history=True, model=model, verbose=0, **params
        )

    def _record(self, epoch: int, logs: Logs) -> None:
        """Runs last, and so sees what other callbacks added, such as the learning rate."""
        self.last_epoch_logs = {name: plain_value(value) for name, value in logs.items()}

    def begin_training(self, at: TrainingPosition) -> None:
        """The callbacks go on from the bookmark: patience, best score, log file."""
        if (earlier_states := at.callbacks) is None:
            self.hooks.on_train_begin()
            return
        with contextlib.ExitStack() as stack:
            for logger in (c for c in self.hooks.callbacks if is_callback(c, "CSVLogger")):
                if at.history or not logger.append:  # else the last rows are an earlier fit's
                    drop_rows_from(at.epoch, logger.filename, logger.sep)
                stack.enter_context(overriding(logger, "append", True))
            self.hooks.on_train_begin()
            # A logger works out afresh from its file whether a header is due.
            kept = [
                {} if is_callback(callback, "CSVLogger") else state
                for callback, state in zip(self.all, earlier_states, strict=True)
            ]
            restore_attributes(self.all, kept)

    def states(self) -> list[dict[str, Any]]:
        """The attributes that are plain data, such as EarlyStopping's `best` and `wait`."""
        return [
            {
                name: value
                for name, value in vars(callback).items()
                if name not in _NOT_STATE and _is_plain(value)
            }
            for callback in self.all
        ]

    def steps_until_hook(self, phase: Phase, in_epoch: int, in_all: int) -> int | None:
        """How many steps may run before a batch hook is due, after so many steps."""
        limits = []
        for callback in self.all:
            if _has_own_batch_hook(callback, phase):
                limits.append(self._steps_per_execution - in_epoch % self._steps_per_execution)
            elif phase == "train":  # ModelCheckpoint and TensorBoard count across epochs
                periods = (getattr(callback, n, None) for n in ("save_freq", "update_freq"))
                limits += [n - in_all % n for n in periods if isinstance(n, int) and n > 0]
        return min(limits, default=None)


def _writes(callback: Any) -> bool:
    return any(is_callback(callback, name) for name in _RANK_0_ONLY)


def _has_own_batch_hook(callback: Any, phase: Phase) -> bool:
    prefixes = ["on_train_batch", "on_batch"] if phase == "train" else ["on_test_batch"]
    hooks = [
        getattr(callback, f"{prefix}_{end}") for prefix in prefixes for end in ("begin", "end")
    ]
    modules = [getattr(hook, "__module__", None) or "" for hook in hooks]
    return any(module.partition(".")[0] not in KERAS_PACKAGES for module in modules)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return value is None or isinstance(value, numbers.Real | np.bool_ | str)
