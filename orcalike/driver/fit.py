"""One call of `fit`, on the driver: its plan, its checkpoints, and how it ends."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orcalike.data.batches.steps import Feed
from orcalike.data.batches.table_feed import TableFeed
from orcalike.distributed.messages import Fit, FitOptions, Logs, Progress, TrainingPosition
from orcalike.driver.adapt import AdaptCall
from orcalike.driver.callbacks import destinations_of, serialize_callbacks, stops_quietly_on_nan
from orcalike.driver.checkpointing import Checkpointing, restarted_epoch
from orcalike.driver.inputs import Inputs
from orcalike.driver.model_store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.errors import NonFiniteLossError, OrcalikeWarning
from orcalike.model.callbacks import restore_attributes
from orcalike.reporting.history import History
from orcalike.reporting.progress import Display, starves, warn_of_batch_size, warn_of_slow_input
from orcalike.utils.checks import counted, listing


@dataclass(kw_only=True)
class FitCall:
    store: ModelStore
    runner: RecoveryLoop
    inputs: Inputs
    options: FitOptions
    callbacks: list[Any]
    display: Display
    checkpointing: Checkpointing | None
    commit_seconds: float
    on_epoch: Callable[[int, Logs], None] | None

    def __post_init__(self) -> None:
        self._code = serialize_callbacks(self.callbacks)
        self._destinations = destinations_of(self.callbacks)
        self._task: Fit | None = None
        self._timings: dict[int, Progress] = {}
        self._warned_of_input = False
        self._record: Callable[[int, Logs], None] = lambda epoch, logs: None
        self._next_epoch = 0

    def run(self, record: Callable[[int, Logs], None]) -> History:
        """`record` gets each epoch's logs once."""
        self._record = record
        try:
            with contextlib.closing(self.inputs):
                self._adapt_empty_layers()
                self.runner.run(
                    self._make_task,
                    self.store,
                    self.display,
                    on_start=self._state_creators_plan,
                    on_commit=self._keep,
                    on_progress=self._time,
                )
        except NonFiniteLossError as error:
            self._report_nan(error)
        finally:
            self._take_over_progress()
        return self._history()

    def _adapt_empty_layers(self) -> None:
        self.runner.position = None
        options, max_rows = self.options, None
        if options.steps_per_epoch and self.inputs.comes_from_creator:  # which may never end
            max_rows = options.steps_per_epoch * self.inputs.batch_size
        call = AdaptCall(
            store=self.store, runner=self.runner, inputs=self.inputs, max_rows=max_rows
        )
        if adapted := call.run(only_empty=True):
            names = listing((one.shown.name for one in adapted), limit=5)
            self.display.say(f"Adapted {counted(len(adapted), 'empty layer')} to `data`: {names}")

    def _make_task(self, again: bool) -> Fit:
        train, *validation = self.inputs.read(self.runner.context, self._trace_ahead, again=again)
        if self._task is not None:  # the data was lost, and has been read again
            if train.fingerprint != self._task.train.fingerprint and self.runner.position:
                self.runner.position = restarted_epoch(self.runner.position)
            changes: Any = {"train": train, "validation": validation[0] if validation else None}
            self._task = dataclasses.replace(self._task, **changes)
            return self._task
        if isinstance(train, TableFeed):
            self._state_tables_plan(train)
        first_pass = max(self.store.remembered.passes, self.options.initial_epoch)
        self._task = Fit(
            train=train,
            validation=validation[0] if validation else None,
            options=self.options,
            callbacks=self._code,
            destinations=self._destinations,
            first_pass=first_pass,
            start=TrainingPosition(epoch=self.options.initial_epoch, pass_number=first_pass),
            commit_seconds=self.commit_seconds,
        )
        if self.checkpointing is not None:
            self._task = self.checkpointing.resumed(self._task, self.callbacks, self.display)
        self._next_epoch = self._task.start.epoch
        return self._task

    def _state_tables_plan(self, train: TableFeed) -> None:
        options, rows = self.options, train.table.rows
        steps = options.steps_per_epoch or train.steps
        self.display.state_plan(rows, self.runner.workers, steps, train.batch_size)
        if options.steps_per_epoch is None:
            epochs = options.epochs - options.initial_epoch
            warn_of_batch_size(rows, train.batch_size, steps, epochs)

    def _state_creators_plan(self, steps: int | None) -> None:
        if self._task is not None and not isinstance(self._task.train, TableFeed):
            self.display.state_plan(None, self.runner.workers, steps, self.inputs.batch_size)

    def _trace_ahead(self, feed: Feed) -> None:
        self.runner.trace_ahead(
            self.store, feed, training=True, class_weight=self.options.class_weight
        )

    def _time(self, progress: Progress) -> None:
        if progress.epoch is None or self._task is None:
            return
        if progress.finished:
            self._timings[progress.epoch] = progress
        if starves(progress) and not self._warned_of_input:
            self._warned_of_input = True
            warn_of_slow_input(progress, self._task.train.how_to_speed_up)

    def _keep(self, position: TrainingPosition) -> None:
        if self.checkpointing is not None and self._task is not None:
            self.checkpointing.keep(self._task, self.callbacks, position)
        self._remember_arguments(position)
        for epoch, logs in position.history[-1:]:
            if epoch >= self._next_epoch:
                self._next_epoch = epoch + 1
                self._record(epoch, logs)
                self._tell_user_code(epoch, logs)

    def _tell_user_code(self, epoch: int, logs: Logs) -> None:
        if (on_epoch := self.on_epoch) is not None:
            self._await_checkpoints()
            self.on_epoch = None  # stays so if it raises, as commits still come while the fit ends
            on_epoch(epoch, dict(logs))
            self.on_epoch = on_epoch

    def _take_over_progress(self) -> None:
        reached = self.runner.position
        if reached is not None and reached.callbacks is not None:  # something was committed
            restore_attributes(self.callbacks, reached.callbacks)
            self._remember_arguments(reached)
        self._await_checkpoints()

    def _remember_arguments(self, reached: TrainingPosition) -> None:
        self.store.remembered = dataclasses.replace(
            self.inputs.remembered(), passes=reached.next_pass
        )

    def _await_checkpoints(self) -> None:
        if self.checkpointing is not None:
            self.checkpointing.end()

    def _history(self) -> History:
        return History(self.runner.position.history if self.runner.position else (), self._timings)

    def _report_nan(self, error: NonFiniteLossError) -> None:
        assert self.runner.position is not None
        explained = NonFiniteLossError(
            f"{error} Training stopped, and the estimator keeps its last good weights, from "
            f"{self.runner.position.describe()}. Try a lower learning rate, `clipnorm` on the "
            "optimizer, or scaled features, and look for a logarithm or a division that can meet "
            "zero."
        )
        explained.history = self._history()
        if not stops_quietly_on_nan(self.callbacks):
            raise explained from None
        warnings.warn(str(explained), OrcalikeWarning, stacklevel=4)
