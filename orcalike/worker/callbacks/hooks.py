"""Runs Keras callbacks on every worker, and returns their state to the driver."""

import contextlib
import itertools
from typing import Literal

from orcalike.model import callbacks
from orcalike.patches.keras.keras3 import is_of_keras
from orcalike.patches.keras.layers import profiles, steps_logged
from orcalike.patches.tools import overriding
from orcalike.protocol.commands import Evaluate, Fit
from orcalike.protocol.events import DriverLink, plain_value
from orcalike.shipping.aliases import SharedObjects
from orcalike.state.callbacks import CallbackState
from orcalike.state.position import Logs, TrainingPosition
from orcalike.utils.lazy_tf import Callback
from orcalike.utils.phases import phase
from orcalike.worker.callbacks.files import (
    FileRelay,
    drop_rows_from,
    saving_by_rename,
    saving_with_notes,
)
from orcalike.worker.callbacks.tables import WholeTables
from orcalike.worker.callbacks.watching import StateWatcher
from orcalike.worker.replica import Replica

Mode = Literal["train", "test"]

_ON_EVERY_WORKER = (
    "A callback runs on every worker at once. Let only one of them change a file, under "
    "`if orcalike.worker_context().rank == 0:`."
)


class WorkerCallbacks:
    """The user's callbacks on one worker. Those that write files run on rank 0 only."""

    def __init__(
        self, task: Fit | Evaluate, replica: Replica, driver: DriverLink, steps: int | None
    ) -> None:
        epochs = task.options.epochs if isinstance(task, Fit) else 1
        model = replica.model
        keras = replica.api.keras
        rank = replica.communicator.rank
        self._replica = replica
        self._setup = task.callbacks
        self._open = contextlib.ExitStack()
        self.all, shared = task.callbacks.code.load()
        self.files = FileRelay(self.all, task.callbacks.destinations if rank == 0 else [], driver)
        self._is_beside_driver = driver.is_beside_driver
        self.last_epoch_logs: Logs = {}
        self._steps_per_execution = replica.api.steps_per_execution(model)
        self._watching = replica.sync.watching_batch_hook
        self._has_batch_hook = any(_has_own_batch_hook(one, "train") for one in self.all)
        idle = keras.callbacks.Callback.on_epoch_begin
        hooks = (c.on_epoch_begin for c in self.all)
        self.has_epoch_begin_hook = any(getattr(h, "__func__", h) is not idle for h in hooks)
        own = [one for one in self.all if rank == 0 or not callbacks.only_reports(one)]
        own.append(keras.callbacks.LambdaCallback(on_epoch_end=self._record))
        self._hooks = keras.callbacks.CallbackList(
            own, add_history=True, model=model, verbose=0, epochs=epochs, steps=steps
        )
        self._boards = [one for one in self.all if _logs_batches(one)]
        self._shared = SharedObjects(shared)
        self._tables = WholeTables(self.all, replica)
        self._steps_before = 0
        variables = replica.sync.variables() if self.all else []
        self._watchers = [StateWatcher(one, model, variables) for one in self.all]

    def __enter__(self) -> None:
        group = self._replica.communicator
        with contextlib.ExitStack() as stack:
            stack.callback(self.files.close)
            if self._setup.notes is not None:
                stack.enter_context(saving_with_notes(self._replica.model, self._setup.notes))
            if group.size > 1 and not all(map(callbacks.only_reports, self.all)):
                stack.enter_context(saving_by_rename(self._replica.model))
            if self._setup.mlflow_run and (
                group.rank == 0 or not any(map(callbacks.is_mlflows, self.all))
            ):
                stack.enter_context(self._setup.mlflow_run(self._is_beside_driver))
            self._open = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def call(self, hook: str, *arguments: object) -> None:
        is_watched = self._has_batch_hook and hook.startswith("on_train_batch")
        watching = self._watching() if is_watched else contextlib.nullcontext()
        with phase(f"running the callbacks' `{hook}`"), watching, self._tables.around(hook):
            try:
                getattr(self._hooks, hook)(*arguments)
            except OSError as error:
                if self._replica.communicator.size > 1:
                    error.add_note(_ON_EVERY_WORKER)
                raise
        if "batch" not in hook:
            self._shared.check_unchanged()
        if hook == "on_train_begin":
            for watcher in self._watchers:
                watcher.note_beginning()
        if hook == "on_epoch_begin" and self.has_epoch_begin_hook and self._has_batch_hook:
            self.states()  # which notes the changes that a batch hook may take back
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
        states = at.callbacks or [{}] * len(self.all)
        for callback, watcher, state in zip(self.all, self._watchers, states, strict=True):
            if not _is_csv_logger(callback):
                watcher.restore(state)
        self._shared.accept()

    def states(self) -> list[CallbackState]:
        """Returns what the fit has changed, such as EarlyStopping's `best` and `wait`."""
        return [watcher.state() for watcher in self._watchers]

    def can_resume_inside_epoch(self) -> bool:
        """Not if a batch hook may be gathering something that `states` leaves out."""
        pairs = zip(self.all, self._watchers, strict=True)
        hooked = (watcher for one, watcher in pairs if _has_own_batch_hook(one, "train"))
        return not any(watcher.holds_what_cannot_be_copied() for watcher in hooked)

    def monitored(self) -> list[str]:
        """The names of the logs by which the callbacks decide."""
        names = (getattr(callback, "monitor", None) for callback in self.all)
        return [name for name in names if isinstance(name, str)]

    def may_raise_learning_rate(self) -> bool:
        harmless = ("EarlyStopping", "ReduceLROnPlateau", "TerminateOnNaN")
        others = (one for one in self.all if not callbacks.only_reports(one))
        return any(type(one).__name__ not in harmless for one in others)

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


def _has_own_batch_hook(callback: Callback, mode: Mode) -> bool:
    if type(callback).__module__.startswith("mlflow.") and getattr(
        callback, "log_every_epoch", False
    ):
        return False  # its batch hook returns at once
    prefixes = ["on_train_batch", "on_batch"] if mode == "train" else ["on_test_batch"]
    hooks = [getattr(callback, f"{start}_{end}") for start in prefixes for end in ("begin", "end")]
    return not all(map(is_of_keras, hooks))
