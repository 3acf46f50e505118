"""Runs Keras callbacks on every worker, and returns their state to the driver."""

import contextlib
import copy
import inspect
import itertools
import numbers
from typing import Any, Literal

import numpy as np

from orcalike.cluster.sharing import SharedObjects
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.fit_plan import Logs, TrainingPosition
from orcalike.distributed.messages import Evaluate, Fit, plain_value
from orcalike.model import callbacks
from orcalike.model.keras_api import is_of_keras, overriding, profiles, steps_logged
from orcalike.model.lazy_tf import Callback
from orcalike.tracking.active_run import is_mlflows
from orcalike.utils.phases import phase
from orcalike.worker.callback_files import (
    FileRelay,
    drop_rows_from,
    saving_by_rename,
    saving_with_notes,
)
from orcalike.worker.replica import Replica

Mode = Literal["train", "test"]

_RANK_0_ONLY = ("ModelCheckpoint", "CSVLogger", "TensorBoard", "RemoteMonitor", "ProgbarLogger")
_PATHS = (*callbacks.PATH_ATTRIBUTES.values(), "_log_write_dir", "_train_dir", "_val_dir")
# Keras flips the sign of `min_delta` when it first sets up a monitor, and would flip it again.
# Paths are left out because a worker may have changed them.
_NOT_STATE = ("min_delta", *_PATHS)
_OF_EVERY_CALLBACK = ("_model", "model", "params")
_ON_EVERY_WORKER = (
    "A callback runs on every worker at once. Let only one of them change a file, under "
    "`if orcalike.worker_context().rank == 0:`."
)


class WorkerCallbacks:
    """The user's callbacks on one worker. Those that write files run on rank 0 only."""

    def __init__(
        self, task: Fit | Evaluate, replica: Replica, driver: CoordinatorClient, steps: int | None
    ) -> None:
        epochs = task.options.epochs if isinstance(task, Fit) else 1
        model, keras, rank = replica.model, replica.api.keras, driver.rank
        self._replica, self._setup, self._open = replica, task.callbacks, contextlib.ExitStack()
        self.all, shared = task.callbacks.code.load()
        self.files = FileRelay(self.all, task.callbacks.destinations, driver)
        self.last_epoch_logs: Logs = {}
        self._steps_per_execution = replica.api.steps_per_execution(model)
        self._watching = replica.sync.watching_batch_hook
        self._has_batch_hook = any(_has_own_batch_hook(one, "train") for one in self.all)
        idle, hooks = keras.callbacks.Callback.on_epoch_begin, (c.on_epoch_begin for c in self.all)
        self.has_epoch_begin_hook = any(getattr(h, "__func__", h) is not idle for h in hooks)
        own = [one for one in self.all if rank == 0 or not _writes(one)]
        own.append(keras.callbacks.LambdaCallback(on_epoch_end=self._record))
        self._hooks = keras.callbacks.CallbackList(
            own, add_history=True, model=model, verbose=0, epochs=epochs, steps=steps
        )
        self._boards = [one for one in self.all if _logs_batches(one)]
        self._shared, self._steps_before = SharedObjects(shared), 0

    def __enter__(self) -> None:
        group = self._replica.communicator
        with contextlib.ExitStack() as stack:
            stack.callback(self.files.close)
            if self._setup.notes is not None:
                stack.enter_context(saving_with_notes(self._replica.model, self._setup.notes))
            if group.size > 1 and not all(map(_writes, self.all)):
                stack.enter_context(saving_by_rename(self._replica.model))
            if self._setup.mlflow_run and (group.rank == 0 or not any(map(is_mlflows, self.all))):
                stack.enter_context(self._setup.mlflow_run())
            self._open = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def call(self, hook: str, *arguments: object) -> None:
        is_watched = self._has_batch_hook and hook.startswith("on_train_batch")
        watching = self._watching() if is_watched else contextlib.nullcontext()
        with phase(f"running the callbacks' `{hook}`"), watching:
            try:
                getattr(self._hooks, hook)(*arguments)
            except OSError as error:
                if self._replica.communicator.size > 1:
                    error.add_note(_ON_EVERY_WORKER)
                raise
        if "batch" not in hook:
            self._shared.check_unchanged()
        if self._boards and hook in ("on_train_begin", "on_test_begin"):
            self._replica.api.reset_step_count(self._replica.model, training="train" in hook)

    def count_steps(self, mode: Mode, steps: range) -> None:
        """TensorBoard counts its hook's calls, so it gets those of steps that ran together."""
        if self._boards:
            self._replica.api.count_steps(self._replica.model, len(steps), training=mode == "train")
        if self._replica.communicator.rank == 0 and self._steps_per_execution == 1:
            for board, step in itertools.product(self._boards, steps[1:]):
                getattr(board, f"on_{mode}_batch_begin")(step)

    def _record(self, epoch: int, logs: Logs) -> None:
        """Runs last, and so sees what other callbacks added, such as the learning rate."""
        self.last_epoch_logs = {name: plain_value(value) for name, value in logs.items()}

    def begin_training(self, at: TrainingPosition) -> None:
        """The callbacks go on from this position: patience, best score, log file."""
        if at.callbacks is None:
            self.call("on_train_begin")
            return
        with contextlib.ExitStack() as stack:
            for logger in filter(_is_csv_logger, self._hooks.callbacks):
                if at.history or not logger.append:  # else the last rows are an earlier fit's
                    drop_rows_from(at.epoch, logger.filename, logger.sep)
                stack.enter_context(overriding(logger, "append", True))
            self.call("on_train_begin")
        self.restore(at)
        if self._boards:
            self._steps_before = steps_logged(self._boards[0]) * self._steps_per_execution
            self._replica.api.count_steps(self._replica.model, self._steps_before, training=True)

    def restore(self, at: TrainingPosition) -> None:
        # A logger works out afresh from its file whether a header is due.
        pairs = zip(self.all, at.callbacks or [{}] * len(self.all), strict=True)
        kept = [{} if _is_csv_logger(callback) else state for callback, state in pairs]
        callbacks.restore_attributes(self.all, copy.deepcopy(kept))
        self._shared.accept()

    def states(self) -> list[dict[str, Any]]:
        """Returns the attributes that are plain data, such as EarlyStopping's `best` and `wait`."""
        items = (vars(callback).items() for callback in self.all)
        return [{k: v for k, v in own if k not in _NOT_STATE and _is_plain(v)} for own in items]

    def can_resume_inside_epoch(self) -> bool:
        """Not if a batch hook may be gathering something that `states` leaves out."""
        hooked = (vars(one) for one in self.all if _has_own_batch_hook(one, "train"))
        return all(
            name in _OF_EVERY_CALLBACK or _is_plain(value) or inspect.isroutine(value)
            for attributes in hooked
            for name, value in attributes.items()
        )

    def steps_until_hook(self, mode: Mode, in_epoch: int, in_all: int) -> int | None:
        """How many steps may run before a batch hook is due, after so many steps."""
        limits = []
        for callback in self.all:
            is_board = any(callback is board for board in self._boards)
            if _has_own_batch_hook(callback, mode) or (is_board and self._sees_all(callback)):
                limits.append(self._steps_per_execution - in_epoch % self._steps_per_execution)
            elif mode == "train":  # ModelCheckpoint and TensorBoard count across epochs
                given = (getattr(callback, n, None) for n in ("save_freq", "update_freq"))
                periods = [n for n in given if isinstance(n, int) and n > 0]
                # ModelCheckpoint of Keras 2 and 3.13 is one short unless it sees the first step.
                done = in_all + self._steps_before * is_board
                limits += [n - done % n if in_all else 1 for n in periods]
        return min(limits, default=None)

    def _sees_all(self, board: Callback) -> bool:
        """A profile or a speed is that of one call, and a period is then counted in calls."""
        return self._steps_per_execution > 1 or profiles(board) or board.write_steps_per_second


def _logs_batches(callback: Callback) -> bool:
    is_board = callbacks.is_callback(callback, "TensorBoard")
    return is_board and (callback.update_freq != "epoch" or profiles(callback))


def _is_csv_logger(callback: Callback) -> bool:
    return callbacks.is_callback(callback, "CSVLogger")


def _writes(callback: Callback) -> bool:
    return is_mlflows(callback) or any(callbacks.is_callback(callback, n) for n in _RANK_0_ONLY)


def _has_own_batch_hook(callback: Callback, mode: Mode) -> bool:
    if type(callback).__module__.startswith("mlflow.") and getattr(
        callback, "log_every_epoch", False
    ):
        return False  # its batch hook returns at once
    prefixes = ["on_train_batch", "on_batch"] if mode == "train" else ["on_test_batch"]
    hooks = [getattr(callback, f"{start}_{end}") for start in prefixes for end in ("begin", "end")]
    return not all(map(is_of_keras, hooks))


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return value is None or isinstance(value, numbers.Real | np.bool_ | str)
