"""The epochs of `fit`, on a worker."""

import dataclasses
import math
import time
from typing import Any

from orcalike.data.batches.steps import Prefetcher
from orcalike.data.columns.binding import no_rows
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.gradients import steps_until_update
from orcalike.distributed.messages import Fit, Logs, Started
from orcalike.errors import NonFiniteLossError
from orcalike.model import state
from orcalike.worker.callbacks import WorkerCallbacks
from orcalike.worker.eval_loop import EvalLoop, open_feed, steps_of
from orcalike.worker.replica import Replica
from orcalike.worker.step_loop import StepLoop

_COMMIT_COST = 0.02  # the most of the time that commits inside an epoch may take


class FitLoop:
    def __init__(self, task: Fit, replica: Replica, peers: CoordinatorClient) -> None:
        self._task, self._options, self._replica, self._peers = task, task.options, replica, peers
        self._model = replica.model
        self._at = task.start
        self._cursor: Prefetcher | None = None
        self._next_cursor: Prefetcher | None = None
        self._committing_s = 0.0
        self._commit_due = task.commit_seconds

        options = task.options
        self._validation = task.validation and EvalLoop(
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
        self._step_loop = StepLoop(replica, function, peers, self._callbacks, task.train.argument)

    def run(self) -> None:
        try:
            self._model.stop_training = False
            self._callbacks.begin_training(self._at)
            logs = self._at.history[-1][1] if self._at.history else {}
            while not self._options.ends_at(self._at):
                logs = self._epoch(self._at.epoch)
            if self._at.history:
                self._replica.api.finish_training(self._model)
            self._callbacks.hooks.on_train_end(logs)
            self._commit()
        finally:
            for cursor in filter(None, (self._cursor, self._next_cursor)):
                cursor.close()
            self._callbacks.files.close()

    def _epoch(self, epoch: int) -> Logs:
        hooks, step_loop = self._callbacks.hooks, self._step_loop
        self._committing_s = 0.0
        self._model.reset_metrics()
        hooks.on_epoch_begin(epoch)
        step_loop.begin(epoch, self._steps, self._at.step_in_epoch)
        if self._at.metrics is not None:
            state.assign(self._replica.api.metric_variables(self._model), self._at.metrics)
            step_loop.logs = self._replica.metric_results()
        self._train()
        self._steps = self._steps or (None if step_loop.stopped else step_loop.step)
        self._replica.synchronize(self._peers)
        self._replica.check_finite(f"in epoch {epoch + 1}")

        logs = dict(step_loop.logs)
        summary = step_loop.progress(logs, finished=True)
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
        step_loop, limit = self._step_loop, self._options.steps_per_epoch
        while step_loop.step != limit:
            at = self._at
            self._cursor = self._cursor or Prefetcher(
                self._reader.read(at.pass_number, at.step_in_pass)
            )
            self._read_next_pass_ahead()
            # Inside an update, averaging the accumulators would make the rounding depend on time.
            until_update = steps_until_update(self._model) if self._commit_is_due() else 0
            count = step_loop.advance(self._cursor, limit, at_most=until_update or None)
            if step_loop.stopped:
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
            self._check_loss(step_loop.step - count + 1, step_loop.step)
            self._move(step_in_epoch=step_loop.step, step_in_pass=at.step_in_pass + count)
            step_loop.after_steps()
            if self._commit_is_due() and not steps_until_update(self._model):
                self._commit_inside_epoch()

    def _read_next_pass_ahead(self) -> None:
        assert self._cursor is not None
        wanted = self._reader.can_read_ahead and self._at.epoch + 1 < self._options.epochs
        if wanted and self._cursor.has_read_all and self._next_cursor is None:
            self._next_cursor = Prefetcher(self._reader.read(self._at.pass_number + 1, 0))

    def _commit_is_due(self) -> bool:
        return self._step_loop.clock > self._commit_due and self._step_loop.step != self._steps

    def _check_loss(self, first: int, last: int) -> None:
        loss = self._step_loop.logs.get("loss", 0.0)
        if isinstance(loss, float) and not math.isfinite(loss):
            steps = f"step {last}" if first == last else f"one of steps {first} to {last}"
            found = "NaN" if math.isnan(loss) else "infinite"
            raise NonFiniteLossError(
                f"The loss became {found} in epoch {self._at.epoch + 1}, at {steps}."
            )

    def _commit_inside_epoch(self) -> None:
        start = time.monotonic()
        self._replica.check_finite(f"in epoch {self._at.epoch + 1}")
        self._move(metrics=state.read(self._replica.api.metric_variables(self._model)))
        self._commit()
        cost = max(self._peers.exchange(time.monotonic() - start))
        self._commit_due = max(self._commit_due, self._step_loop.clock + cost / _COMMIT_COST)

    def _commit(self) -> None:
        start = time.monotonic()
        self._replica.synchronize(self._peers)
        self._callbacks.files.flush()
        self._move(callbacks=self._callbacks.states())
        self._replica.commit(self._peers, self._at)
        self._commit_due = self._step_loop.clock + self._task.commit_seconds
        self._committing_s += time.monotonic() - start

    def _move(self, **changes: Any) -> None:
        self._at = dataclasses.replace(self._at, **changes)
