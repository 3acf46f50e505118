"""The epochs of `fit`, on a worker."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

from orcalike.data.batches.creators.readings import Reading
from orcalike.data.batches.cursors import Cursor, cursor_at
from orcalike.data.batches.steps import FailedSteps
from orcalike.data.columns.binding import no_rows
from orcalike.embeddings.dynamic import keeping_rows
from orcalike.errors import NonFiniteLossError, set_fault
from orcalike.model import variables
from orcalike.model.building.seeding import global_state_lock
from orcalike.model.optimizers import follow_first_weights
from orcalike.protocol.commands import Fit, Paused
from orcalike.protocol.events import DriverLink, Started, TookSnapshot
from orcalike.state import snapshots
from orcalike.state.position import Logs, TrainingPosition
from orcalike.state.snapshots import Snapshot
from orcalike.step.gradients import steps_until_update
from orcalike.worker.callbacks.hooks import WorkerCallbacks
from orcalike.worker.loops.eval_loop import EvalLoop, steps_of
from orcalike.worker.loops.idle_rate import check_can_learn
from orcalike.worker.loops.step_loop import StepLoop
from orcalike.worker.replica import Replica

_KEEPING_COST = 0.02  # the largest fraction of an epoch that commits may take, and snapshots too
_SNAPSHOT_EVERY_S = 1.0


class _Pausing(Exception):
    """The fit has committed, and ends here because the driver has asked for a pause."""


class FitLoop:
    """Trains from the task's position on, and commits after each epoch and now and then in one."""

    def __init__(
        self, task: Fit, replica: Replica, driver: DriverLink, held: snapshots.Snapshots
    ) -> None:
        """The replica has the variables of the task's snapshot, if that has one."""
        self._task = task
        self._replica = replica
        self._driver = driver
        self._snapshots = held
        self._model = replica.model
        self._at = (task.snapshot and task.snapshot.position) or task.start
        self._options = options = task.options
        self._this_pass: Cursor | None = None
        self._next_pass: Cursor | None = None
        self._committing_s = 0.0
        self._commit_due = options.commit_seconds

        self._validation = task.validation and EvalLoop(
            task.validation, options.validation_steps, "validation_steps", replica, driver
        )
        self._reader = reader = replica.open(task.train, task.first_pass)
        steps = steps_of(reader, options.steps_per_epoch, task.train, "steps_per_epoch")
        self._steps = options.steps_per_epoch or steps
        replica.prepare(reader, driver)
        driver.report(Started(self._steps))
        function = replica.step_function(reader, training=True, class_weight=options.class_weight)
        self._snapshot_due = math.inf
        self._snapshot_costs: collections.deque[float] = collections.deque([0], maxlen=3)
        self._callbacks = WorkerCallbacks(task, replica, driver, self._steps)
        self._step_loop = StepLoop(replica, function, driver, self._callbacks, task.train.argument)

    def run(self) -> Paused | None:
        with self._callbacks, contextlib.ExitStack() as stack:
            stack.callback(self._stop_reading)
            self._model.stop_training = False
            with self._undoing_hook(self._at.callbacks is not None):
                self._callbacks.begin_training(self._at)
            logs = self._at.history[-1][1] if self._at.history else {}
            first_epoch = self._at.epoch
            self._plan_snapshot()
            try:
                while not self._options.ends_at(self._at):
                    if self._step_loop.must_pause:
                        raise _Pausing
                    logs = self._epoch(self._at.epoch, is_first=self._at.epoch == first_epoch)
            except _Pausing:
                return Paused()
            if self._at.history:
                self._replica.api.finish_training(self._model)
            self._callbacks.call("on_train_end", dict(logs))
            self._commit()
            self._snapshots.clear()
        return None

    @contextlib.contextmanager
    def _undoing_hook(self, has_run: bool) -> Iterator[None]:
        """A fit that goes on repeats a hook, which must not halve the learning rate twice."""
        if not (has_run and self._callbacks.all):
            yield
            return
        with variables.restoring(self._replica.sync.variables()), keeping_rows(self._model):
            yield

    def _stop_reading(self) -> None:
        for cursor in filter(None, (self._this_pass, self._next_pass)):
            cursor.close()
        self._reader.close()
        if self._validation:
            self._validation.reader.close()

    def _epoch(self, epoch: int, *, is_first: bool) -> Logs:
        callbacks = self._callbacks
        step_loop = self._step_loop
        replica = self._replica
        self._committing_s = 0.0
        has_begun = self._at.step_in_epoch > 0
        self._model.reset_metrics()
        with self._undoing_hook(has_begun):
            callbacks.call("on_epoch_begin", epoch)
        if has_begun:
            callbacks.restore(self._at)
        # Checksums may read every weight, so only after this hook, or `on_train_begin`, has run.
        if callbacks.has_epoch_begin_hook or (callbacks.all and is_first):
            replica.sync.synchronize(after_steps=False)
        if is_first and not has_begun:
            self._prepare_optimizers()
        step_loop.begin(epoch, self._steps, self._at.step_in_epoch)
        if self._at.metrics is not None:
            variables.assign(replica.api.metric_variables(self._model), self._at.metrics)
            step_loop.logs = replica.metric_results()
        snapshot = self._task.snapshot
        if is_first and snapshot and snapshot.position:
            replica.take_own_statistics(snapshot.state)
            step_loop.logs = snapshot.logs or step_loop.logs

        self._train()
        self._steps = self._steps or (None if step_loop.stopped else step_loop.step)
        self._check_weights()
        logs = dict(step_loop.logs)
        summary = step_loop.progress(logs, finished=True)
        summary.split = step_loop.stopwatch.split()

        if self._validation and self._options.validates_after(epoch):
            scores = self._validation.run(callbacks).logs
            logs.update({f"val_{name}": value for name, value in scores.items()})
        self._check_scores(logs)
        callbacks.call("on_epoch_end", epoch, logs)
        logs = callbacks.last_epoch_logs
        history = (*self._at.history, (epoch, logs))
        wants_to_stop = bool(self._model.stop_training)
        _, (stop,) = replica.communicator.min_max([wants_to_stop], "end the epoch")
        self._move(epoch=epoch + 1, step_in_epoch=0, metrics=None, history=history)
        self._move(stopped=bool(stop))
        self._commit()
        self._driver.report(dataclasses.replace(summary, logs=logs, committing=self._committing_s))
        return logs

    def _prepare_optimizers(self) -> None:
        with global_state_lock, self._replica.api.creating():
            follow_first_weights(self._model)
        if not self._at.history:
            steps = self._steps and self._steps * (self._options.epochs - self._at.epoch)
            is_fixed = not self._callbacks.may_raise_learning_rate()
            fixed_rates = [is_fixed and is_meant for is_meant in self._replica.means_to_learn]
            check_can_learn(self._model, steps, fixed_rates)

    def _train(self) -> None:
        step_loop = self._step_loop
        limit = self._options.steps_per_epoch
        while step_loop.step != limit:
            at = self._at
            self._this_pass = data = self._this_pass or self._read(at)
            is_last = at.epoch + 1 >= self._options.epochs
            if self._reader.can_read_ahead and data.has_read_all and not is_last:
                self._next_pass = self._next_pass or self._read(at.at_next_pass())
            # Inside an update, averaging the accumulators would make the rounding depend on time.
            until_update = steps_until_update(self._model) if self._keeping_is_due() else 0
            self._replica.forget_scans()
            count = step_loop.advance(data, limit, at_most=until_update or None)
            if step_loop.stopped:
                return
            if count == 0:
                if at.step_in_pass == 0:
                    raise no_rows(self._task.train.argument)
                data.close()
                self._this_pass = self._next_pass
                self._next_pass = None
                self._at = at.at_next_pass()
                if limit is None:
                    return
                continue
            self._check_loss(step_loop.step - count + 1, step_loop.step)
            self._move(step_in_epoch=step_loop.step, step_in_pass=at.step_in_pass + count)
            step_loop.after_steps()
            if self._keeping_is_due() and not steps_until_update(self._model):
                self._keep_progress()

    def _read(self, at: TrainingPosition) -> Cursor:
        self._step_loop.get_ready(self._reader)
        return cursor_at(self._reader, at.pass_number, at.step_in_pass)

    def _keeping_is_due(self) -> bool:
        step_loop = self._step_loop
        is_due = step_loop.must_pause or step_loop.clock > min(self._commit_due, self._snapshot_due)
        return is_due and step_loop.step != self._steps

    def _check_loss(self, first: int, last: int) -> None:
        loss = self._step_loop.logs.get("loss", 0.0)
        if isinstance(loss, float) and not math.isfinite(loss):
            steps = f"step {last}" if first == last else f"one of steps {first} to {last}"
            found = "NaN" if math.isnan(loss) else "infinite"
            epoch = self._at.epoch + 1
            error = NonFiniteLossError(f"The loss became {found} in epoch {epoch}, at {steps}.")
            set_fault(error, self._step_loop.last_steps)
            raise error

    def _check_scores(self, logs: Logs) -> None:
        """No score is better than NaN, so a callback would stop early and keep early weights."""
        for name in ["val_loss", *self._callbacks.monitored()]:
            score = logs.get(name, 0.0)
            if isinstance(score, float) and not math.isfinite(score):
                error = NonFiniteLossError(
                    f"`{name}` was {score} in epoch {self._at.epoch + 1}, so the epochs cannot be "
                    "compared."
                )
                if name == "val_loss":
                    set_fault(error, FailedSteps("validation_data"))
                raise error

    def _check_weights(self) -> None:
        start = time.monotonic()
        self._replica.sync.synchronize(after_steps=True)
        try:
            self._replica.check_finite(f"in epoch {self._at.epoch + 1}")
        except NonFiniteLossError as error:
            set_fault(error, self._step_loop.last_steps)
            raise
        self._committing_s += time.monotonic() - start

    def _keep_progress(self) -> None:
        """Commits or takes a snapshot, unless a callback has asked to stop, which neither holds."""
        replica = self._replica
        step_loop = self._step_loop
        obstacles = [bool(self._model.stop_training), not self._callbacks.can_resume_inside_epoch()]
        _, (stops, would_forget) = replica.communicator.min_max(obstacles, "keep their state")
        if stops:
            return
        start = time.monotonic()
        self._move(metrics=variables.read(replica.api.metric_variables(self._model)))
        if step_loop.must_pause:
            self._check_weights()
            self._commit()
            raise _Pausing
        if step_loop.clock > self._commit_due:
            with replica.sync.keeping_own_statistics():
                self._check_weights()
                self._commit()
            self._commit_due = max(self._commit_due, step_loop.clock + self._affordable(start))
        elif would_forget:
            self._plan_snapshot()
        elif not self._is_worth_a_snapshot():
            self._snapshot_due = math.inf  # since it only grows until the next commit
        else:
            self._callbacks.files.flush()
            at = dataclasses.replace(self._at, callbacks=self._callbacks.states())
            own = Snapshot(self._task.id, replica.state_between_commits(), at, step_loop.logs)
            taken = self._snapshots.take(own, replica.communicator)
            self._driver.report(TookSnapshot(at.describe(), taken.for_driver))
            self._snapshot_costs.append(self._affordable(start))
            self._committing_s += time.monotonic() - start
            self._plan_snapshot()

    def _affordable(self, start: float) -> float:
        """Returns the seconds of training that pay for the work since `start`."""
        _, (cost,) = self._replica.communicator.min_max([time.monotonic() - start], "go on")
        return cost / _KEEPING_COST

    def _plan_snapshot(self) -> None:
        """By the least of the last costs, since one may have been a stall."""
        pause = max(min(self._snapshot_costs), _SNAPSHOT_EVERY_S)
        self._snapshot_due = self._step_loop.clock + pause

    def _is_worth_a_snapshot(self) -> bool:
        group = self._replica.communicator
        self._replica.changes.agree()
        common, own = self._replica.changes.sizes(self._replica.frozen.unchanged(group))
        (in_shards,) = group.sum([own], "measure a snapshot")
        return snapshots.is_worth_taking(common, int(in_shards), group.size)

    def _commit(self) -> None:
        start = time.monotonic()
        if not self._at.step_in_epoch and (self._callbacks.all or self._validation):
            self._replica.sync.synchronize(after_steps=False)
            self._replica.check_finite(
                f"in a callback or in validation, after epoch {self._at.epoch}"
            )
        self._callbacks.files.flush()
        self._move(callbacks=self._callbacks.states(), readings=self._readings())
        self._replica.commit(self._driver, self._at)
        self._snapshots.clear()
        # With tables, it would hold none of their rows.
        is_whole = self._replica.communicator.size > 1 and not self._replica.changes.tables()
        if is_whole and self._is_worth_a_snapshot():
            self._snapshots.keep(Snapshot(self._task.id, self._replica.committed_state()))
        self._plan_snapshot()
        self._commit_due = self._step_loop.clock + self._options.commit_seconds
        self._committing_s += time.monotonic() - start

    def _readings(self) -> dict[str, Reading]:
        """A reader that has read nothing since a restart leaves the reading from before."""
        readings = dict(self._at.readings)
        if self._reader.reading is not None:
            readings["data"] = self._reader.reading
        if self._validation and self._validation.reader.reading is not None:
            readings["validation_data"] = self._validation.reader.reading
        return readings

    def _move(self, **changes: Any) -> None:
        self._at = dataclasses.replace(self._at, **changes)
