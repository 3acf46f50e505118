"""Keras callbacks on many workers: all run them, rank 0 writes, and their state comes home."""

import contextlib
import copy
import numbers
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from orcalike.checks import type_name
from orcalike.cluster.captures import is_instance
from orcalike.cluster.shipping import Parcel, ship
from orcalike.errors import ArgumentError
from orcalike.model.dialects import overriding
from orcalike.training.callback_files import PATH_ATTRIBUTES, FileRelay, drop_rows_from
from orcalike.training.messages import Bookmark, Evaluate, Fit, Logs, plain_value
from orcalike.training.peers import Peers
from orcalike.training.replica import Replica

Phase = Literal["train", "test"]

_KERAS_PACKAGES = ("keras", "tf_keras")
_RANK_0_ONLY = ("ModelCheckpoint", "CSVLogger", "TensorBoard", "RemoteMonitor", "ProgbarLogger")
# Keras flips the sign of `min_delta` when it first sets up a monitor, and would flip it again.
# Paths are left out because a worker may have changed them.
_NOT_STATE = ("min_delta", *PATH_ATTRIBUTES.values(), "_log_write_dir", "_train_dir", "_val_dir")


def is_callback(value: object, name: str = "Callback") -> bool:
    return any(is_instance(value, package, f"callbacks.{name}") for package in _KERAS_PACKAGES)


def as_callback_list(callbacks: Any) -> list[Any]:
    if callbacks is None:
        return []
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for index, callback in enumerate(given):
        if not is_callback(callback):
            hint = " Add `()` to create one." if isinstance(callback, type) else ""
            raise ArgumentError(
                f"`callbacks[{index}]` must be a Keras callback, got a {type_name(callback)}.{hint}"
            )
        if is_callback(callback, "BackupAndRestore"):
            raise ArgumentError(
                "BackupAndRestore works only inside Keras's own `fit`. Remove it: the estimator "
                "recovers from lost workers by itself."
            )
    return given


def ship_callbacks(callbacks: list[Any]) -> Parcel:
    copies = [copy.copy(callback) for callback in callbacks]
    for callback in copies:  # one that plain Keras has used still holds that model
        vars(callback).update(
            {name: None for name in ("_model", "model") if name in vars(callback)}
        )
    return ship(copies, {f"callbacks[{index}]": item for index, item in enumerate(copies)})


def stops_quietly_on_nan(callbacks: list[Any]) -> bool:
    return any(
        is_callback(callback, "TerminateOnNaN") and not getattr(callback, "raise_error", False)
        for callback in callbacks
    )


def restore_attributes(callbacks: list[Any], states: list[dict[str, Any]]) -> None:
    for callback, attributes in zip(callbacks, states, strict=True):
        for name, value in attributes.items():
            current = vars(callback).get(name)
            # In place, because the user may hold the list that the callback appends to.
            if isinstance(current, list) and isinstance(value, list):
                current[:] = value
            else:
                vars(callback)[name] = value


class WorkerCallbacks:
    """`hooks` is Keras's own CallbackList, over the callbacks that this rank runs."""

    def __init__(self, task: Fit | Evaluate, replica: Replica, peers: Peers, **params: Any) -> None:
        model, dialect, rank = replica.model, replica.dialect, peers.rank
        self.all: list[Any] = task.callbacks.open()
        self.files = FileRelay(self.all, task.destinations if rank == 0 else [], peers.tell)
        self._steps_per_execution = dialect.steps_per_execution(model)
        own = [c for c in self.all if rank == 0 or not _writes(c)]
        self.last_epoch_logs: Logs = {}
        recorder = dialect.keras.callbacks.LambdaCallback(on_epoch_end=self._record)
        self.hooks = dialect.keras.callbacks.CallbackList(
            [*own, recorder], add_history=True, model=model, verbose=0, **params
        )

    def _record(self, epoch: int, logs: Logs) -> None:
        """Runs last, and so sees what other callbacks added, such as the learning rate."""
        self.last_epoch_logs = {name: plain_value(value) for name, value in logs.items()}

    def begin_training(self, at: Bookmark) -> None:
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
    return any(module.partition(".")[0] not in _KERAS_PACKAGES for module in modules)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return value is None or isinstance(value, numbers.Real | np.bool_ | str)
