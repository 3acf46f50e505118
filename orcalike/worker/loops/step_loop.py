"""Runs steps on all workers in lockstep, and merges their metrics."""

import contextlib
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from orcalike.data.batches.creators.whole import unequal_batches
from orcalike.data.batches.cursors import Cursor
from orcalike.data.batches.steps import BatchReader, FailedSteps, StepBlock
from orcalike.errors import set_fault
from orcalike.model import variables as state
from orcalike.protocol.events import DriverLink, Progress, Wish, plain_value
from orcalike.state.position import Logs
from orcalike.step.function import StepFunction
from orcalike.step.metrics import MetricMerge
from orcalike.utils.lazy_tf import tf
from orcalike.utils.phases import phase
from orcalike.worker.callbacks.hooks import Mode, WorkerCallbacks
from orcalike.worker.replica import Replica
from orcalike.worker.timing import Stopwatch, noting_time_in_collectives

# Python gets control back this often: to report, to merge metrics and to notice a stop.
_EXECUTION_S = 0.4
_MAX_GROWTH = 16
_REPORT_EVERY_S = 0.2
_PAUSE = 1
_STOP = 2


@contextlib.contextmanager
def noting_steps(steps: FailedSteps) -> Iterator[None]:
    """Where an operation refuses its input, the driver looks for the row in these."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        set_fault(error, steps)
        raise


@dataclass
class StepLoop:
    """The steps of one command's training, or of its evaluation.

    Attributes:
        clock: The seconds since it was created. It is equal on all workers, so they decide alike.
        must_pause: Whether the driver has asked for a pause. It is equal on all workers too.
    """

    _replica: Replica
    function: StepFunction
    _driver: DriverLink
    _callbacks: WorkerCallbacks
    _argument: str

    def __post_init__(self) -> None:
        self._group = self._replica.communicator
        function = self.function
        self._mode: Mode = "train" if function.training else "test"
        self._stop_flag = "stop_training" if function.training else "stop_evaluating"
        self.clock = 0.0
        self._created = time.monotonic()
        self.must_pause = False
        self.last_steps = FailedSteps(self._argument)
        self._pace = 1
        self._steps_so_far = 0
        self._hook_step = 0
        self._is_checked = False
        self._has_hooks = self._between_hooks = self._hook_due = False
        function.gathering.may_log_any = None  # a worker that has just joined does not know it
        self.begin(None, None)

    def begin(self, epoch: int | None, steps: int | None, first_step: int = 0) -> None:
        self._so_far = Progress(epoch=epoch, steps=steps, first_step=first_step, logs={})
        self.step = first_step
        self.stopped = False
        self.logs: Logs = {}
        self._merge: MetricMerge | None = None
        self.stopwatch = Stopwatch(self._group)
        self._reported = time.monotonic()

    def reset_metrics(self) -> None:
        self._replica.model.reset_metrics()
        self._merge = None

    def get_ready(
        self, reader: BatchReader, steps: int | None = None, *, regroup: bool = False
    ) -> None:
        start = time.monotonic()
        with phase(f"fetching its part of `{self._argument}`"):
            reader.get_ready(self._driver.check_wanted, steps, regroup=regroup)
        self.stopwatch.waiting_for_data += time.monotonic() - start

    def advance(self, data: Cursor, limit: int | None, at_most: int | None = None) -> int:
        """Runs some steps, never past step `limit`. Returns 0 once stopped or out of data."""
        until_hook = self._callbacks.steps_until_hook(self._mode, self.step, self._steps_so_far)
        until_limit = None if limit is None else limit - self.step
        bounds = (self._pace, until_hook, until_limit, at_most)
        asked = time.monotonic()
        self.stopwatch.reading_ahead -= data.seconds_ahead
        with phase(f"waiting for the rows of `{self._argument}`"):
            blocks = data.take(min(bound for bound in bounds if bound is not None))
        self.stopwatch.reading_ahead += data.seconds_ahead
        self._agree(blocks, time.monotonic() - asked)
        if self.stopped or not blocks:
            self._end_hook()
            return 0

        self.last_steps = FailedSteps.of(self._argument, blocks)
        blocks = list(map(self.function.with_agreed_lengths, blocks))
        if not self._is_checked and np.count_nonzero(blocks[0].shares) > 1:
            with noting_steps(self.last_steps):
                self.function = self._replica.checked(self.function, blocks[0])
            self._is_checked = True
            self._merge = None
        count = sum(block.count for block in blocks)
        if not self._between_hooks:
            self._between_hooks = True
            self._hook_step = self.step
            self._callbacks.call(f"on_{self._mode}_batch_begin", self.step)
        self._has_hooks = until_hook is not None
        self._hook_due = until_hook in (None, count) or until_limit == count
        with noting_steps(self.last_steps):
            seconds = self._execute(blocks)
        self.step += count
        self._steps_so_far += count
        self._so_far.rows += sum(block.count * block.batch_rows for block in blocks)
        affordable = int(_EXECUTION_S * count / max(seconds, 1e-6))
        self._pace = max(min(affordable, max(count * _MAX_GROWTH, self._pace)), 1)
        return count

    def after_steps(self) -> None:
        if self._hook_due:
            self._end_hook()
        if time.monotonic() - self._reported > _REPORT_EVERY_S:
            self._reported = time.monotonic()
            self._driver.report(self.progress(self.logs))

    def progress(self, logs: Logs, *, finished: bool = False) -> Progress:
        seconds = self.stopwatch.seconds
        return replace(self._so_far, step=self.step, seconds=seconds, logs=logs, finished=finished)

    def _end_hook(self) -> None:
        if self._between_hooks:
            self._between_hooks = False
            if self._has_hooks:  # which may change the metrics
                self._merge = None
            self._callbacks.count_steps(self._mode, range(self._hook_step, self.step))
            self._callbacks.call(f"on_{self._mode}_batch_end", self.step - 1, dict(self.logs))

    def _agree(self, blocks: list[StepBlock], waited: float) -> None:
        """No worker enters a step's collective before all have their data and want to go on."""
        stop = bool(getattr(self._replica.model, self._stop_flag, False))
        sizes = zlib.crc32(repr([(block.count, block.batch_rows) for block in blocks]).encode())
        labels = zlib.crc32(repr([block.fingerprint for block in blocks]).encode())
        wish = _STOP if stop else _PAUSE * (self._driver.wish is Wish.PAUSE)
        low, high = self._group.min_max([wish, waited, sizes, labels], "start the next steps")
        self.stopped = bool(high[0] == _STOP)
        self.must_pause = bool(high[0] == _PAUSE)
        self._so_far.waited += float(high[1])
        self.stopwatch.waiting_for_data += waited
        sizes_differ, labels_differ = low[2:] != high[2:]
        if sizes_differ or labels_differ:
            what = "batches of different number or size" if sizes_differ else "different rows"
            where = f"on different workers, from step {self.step + 1} on"
            raise unequal_batches(self._argument, f"{what} {where}")

    def _execute(self, blocks: list[StepBlock]) -> float:
        """Runs the steps, and returns the seconds that the workers took on average."""
        replica = self._replica
        group = self._group
        training = self.function.training
        start = time.monotonic()
        # The clock decides where these steps end, and so must not decide where sums are rounded.
        merge = self._merge or MetricMerge(replica.model, group, self.function.gathering)
        self._merge = merge
        merge.reopen()
        running = group.running_collectives if self.function.communicates else phase
        first = self.step + 1
        last = self.step + sum(block.count for block in blocks)
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        with running(f"running {steps}"), noting_time_in_collectives(group):
            for block in blocks:
                logs = self.function(block) if block.own_rows else self._run_dummy_row(block)
        replica.sync.rows += training * sum(block.count * block.own_rows for block in blocks)

        step_logs = self._weighted_logs(logs, blocks[-1].own_rows)
        times = np.subtract(time.monotonic(), [start, self._created]) / group.size
        times, *sums = group.sum([times, *step_logs, *merge.changes()], "merge their metrics")
        merge.apply(sums[len(step_logs) :])

        # As in Keras, a value that is not a metric's result is that of the last step.
        self.logs = results = replica.metric_results()
        if logs:
            self.logs = {
                name: plain_value(total / blocks[-1].batch_rows) if is_own else results[name]
                for name, total, is_own in zip(logs, sums[::2], sums[1::2], strict=False)
            }
        seconds, self.clock = times
        return seconds

    def _weighted_logs(self, logs: Logs, rows: int) -> list[ArrayLike]:
        """Returns each value times the rows, and whether it is more than a metric's result."""
        results = self._replica.metric_results() if logs and rows else {}
        parts: list[ArrayLike] = []
        for name, value in ((name, np.float64(tensor.numpy())) for name, tensor in logs.items()):
            is_result = name in results and np.allclose(results[name], value)
            parts += [value * rows, not is_result] if rows else [np.zeros_like(value), False]
        return parts

    def _run_dummy_row(self, block: StepBlock) -> Logs:
        """Takes part in steps for which this worker has no row, and undoes their effect."""
        merge = MetricMerge(self._replica.model, self._group, self.function.gathering)
        variables = self._replica.sync.local_statistics()
        values = state.read(variables)
        logs = self.function(block)
        merge.undo()
        state.assign(variables, values)
        return logs
