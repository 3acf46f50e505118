"""The epochs of `fit`, on a worker."""

import dataclasses
import math
import time
from typing import Any

from orcalike.errors import NonFiniteLossError
from orcalike.feed.binding import no_rows
from orcalike.feed.steps import Cursor
from orcalike.model import state
from orcalike.training.callbacks import WorkerCallbacks
from orcalike.training.evaluation import Evaluation, open_feed, steps_of
from orcalike.training.messages import Fit, Logs, Started
from orcalike.training.peers import Peers
from orcalike.training.reduction import steps_until_update
from orcalike.training.replica import Replica
from orcalike.training.stepper import Stepper

_COMMIT_COST = 0.02  # the most of the time that commits inside an epoch may take


class Fitting:
    def __init__(self, task: Fit, replica: Replica, peers: Peers) -> None:
        self._task, self._options, self._replica, self._peers = task, task.options, replica, peers
        self._model = replica.model
        self._at = task.start
        self._cursor: Cursor | None = None
        self._next_cursor: Cursor | None = None
        self._committing_s = 0.0
        self._commit_due = task.commit_seconds

        options = task.options
        self._validation = task.validation and Evaluation(
            task.validation, options.validation_steps, "validation_steps", replica, peers
        )
        self._reader = open_feed(task.train, replica, peers, task.first_pass)
        steps = steps_of(self._reader, options.steps_per_epoch, task.train, "steps_per_epoch")
        self._steps = options.steps_per_epoch or steps
        replica.prepare(self._reader, peers)
        peers.report(Started(self._steps))
        function = replica.step_function(
            self._reader, peers.collectives, training=True, class_weight=options.class_weight
        )
        self._callbacks = WorkerCallbacks(
            task, replica, peers, epochs=options.epochs, steps=self._steps
        )
        self._stepper = Stepper(replica, function, peers, self._callbacks, task.train.argument)

    def run(self) -> None:
        try:
            self._model.stop_training = False
            self._callbacks.begin_training(self._at)
            logs = self._at.history[-1][1] if self._at.history else {}
            while not self._options.ends_at(self._at):
                logs = self._epoch(self._at.epoch)
            if self._at.history:
                self._replica.dialect.finish_training(self._model)
            self._callbacks.hooks.on_train_end(logs)
            self._commit()
        finally:
            for cursor in filter(None, (self._cursor, self._next_cursor)):
                cursor.close()
            self._callbacks.files.close()

    def _epoch(self, epoch: int) -> Logs:
        hooks, stepper = self._callbacks.hooks, self._stepper
        self._committing_s = 0.0
        self._model.reset_metrics()
        hooks.on_epoch_begin(epoch)
        stepper.begin(epoch, self._steps, self._at.step_in_epoch)
        if self._at.metrics is not None:
            state.assign(self._replica.dialect.metric_variables(self._model), self._at.metrics)
            stepper.logs = self._replica.metric_results()
        self._train()
        self._steps = self._steps or (None if stepper.stopped else stepper.step)
        self._replica.synchronize(self._peers)
        self._replica.check_finite(f"in epoch {epoch + 1}")

        logs = dict(stepper.logs)
        summary = stepper.progress(logs, finished=True)
        if self._validation and self._options.validates_after(epoch):
            scores = self._validation.run(self._callbacks).logs
            logs.update({f"val_{name}": value for name, value in scores.items()})
        hooks.on_epoch_end(epoch, logs)
        logs = self._callbacks.last_epoch_logs

        history = (*self._at.history, (epoch, logs))
        stopped = any(self._peers.exchange(bool(self._model.stop_training)))
        self._move(epoch=epoch + 1, step_in_epoch=0, metrics=None, history=history, stopped=stopped)
        self._commit()
        self._peers.report(dataclasses.replace(summary, logs=logs, committing=self._committing_s))
        return logs

    def _train(self) -> None:
        stepper, limit = self._stepper, self._options.steps_per_epoch
        while stepper.step != limit:
            at = self._at
            self._cursor = self._cursor or Cursor(
                self._reader.read(at.pass_number, at.step_in_pass)
            )
            self._read_next_pass_ahead()
            # Inside an update, averaging the accumulators would make the rounding depend on time.
            until_update = steps_until_update(self._model) if self._commit_is_due() else 0
            count = stepper.advance(self._cursor, limit, at_most=until_update or None)
            if stepper.stopped:
                return
            if count == 0:
                if at.step_in_pass == 0:
                    raise no_rows(self._task.train.argument)
                self._cursor.close()
                self._cursor, self._next_cursor = self._next_cursor, None
                self._move(pass_number=at.pass_number + 1, step_in_pass=0)
                if limit is None:
                    return
                continue
            self._check_loss(stepper.step - count + 1, stepper.step)
            self._move(step_in_epoch=stepper.step, step_in_pass=at.step_in_pass + count)
            stepper.after_steps()
            if self._commit_is_due() and not steps_until_update(self._model):
                self._commit_inside_epoch()

    def _read_next_pass_ahead(self) -> None:
        assert self._cursor is not None
        wanted = self._reader.can_read_ahead and self._at.epoch + 1 < self._options.epochs
        if wanted and self._cursor.has_read_all and self._next_cursor is None:
            self._next_cursor = Cursor(self._reader.read(self._at.pass_number + 1, 0))

    def _commit_is_due(self) -> bool:
        return self._stepper.clock > self._commit_due and self._stepper.step != self._steps

    def _check_loss(self, first: int, last: int) -> None:
        loss = self._stepper.logs.get("loss", 0.0)
        if isinstance(loss, float) and not math.isfinite(loss):
            steps = f"step {last}" if first == last else f"one of steps {first} to {last}"
            found = "NaN" if math.isnan(loss) else "infinite"
            raise NonFiniteLossError(
                f"The loss became {found} in epoch {self._at.epoch + 1}, at {steps}."
            )

    def _commit_inside_epoch(self) -> None:
        start = time.monotonic()
        self._replica.check_finite(f"in epoch {self._at.epoch + 1}")
        self._move(metrics=state.read(self._replica.dialect.metric_variables(self._model)))
        self._commit()
        cost = max(self._peers.exchange(time.monotonic() - start))
        self._commit_due = max(self._commit_due, self._stepper.clock + cost / _COMMIT_COST)

    def _commit(self) -> None:
        start = time.monotonic()
        self._replica.synchronize(self._peers)
        self._callbacks.files.flush()
        self._move(callbacks=self._callbacks.states())
        self._replica.commit(self._peers, self._at)
        self._commit_due = self._stepper.clock + self._task.commit_seconds
        self._committing_s += time.monotonic() - start

    def _move(self, **changes: Any) -> None:
        self._at = dataclasses.replace(self._at, **changes)
