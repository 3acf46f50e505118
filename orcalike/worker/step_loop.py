"""Runs steps on all workers in lockstep, and merges their metrics."""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.data.batches.steps import Prefetcher, StepBlock
from orcalike.distributed.coordinator_client import CoordinatorClient
from orcalike.distributed.messages import Logs, Progress, plain_value
from orcalike.errors import DataError, OrcalikeWarning
from orcalike.model import state
from orcalike.worker.callbacks import Phase, WorkerCallbacks
from orcalike.worker.replica import Replica
from orcalike.worker.step_function import StepFunction

# Python gets control back this often: to report, to merge metrics and to notice a stop.
_EXECUTION_S = 0.4
_MAX_GROWTH = 16
_REPORT_EVERY_S = 0.2


@dataclass(frozen=True)
class _Contribution:
    metric_changes: list[np.ndarray]
    step_logs: Logs
    mirrors_metric: set[str]
    rows: int
    seconds: float
    clock: float


class StepLoop:
    """One phase of a command: its training, or its evaluation."""

    def __init__(
        self,
        replica: Replica,
        function: StepFunction,
        peers: CoordinatorClient,
        callbacks: WorkerCallbacks,
        argument: str,
    ) -> None:
        self._replica, self._function, self._peers = replica, function, peers
        self._hooks, self._argument = callbacks.hooks, argument
        self._phase: Phase = "train" if function.training else "test"
        self._stop_flag = "stop_training" if function.training else "stop_evaluating"
        self._callbacks = callbacks
        self.clock = 0.0  # seconds so far; equal on all workers, so that they decide alike
        self._created = time.monotonic()
        self._pace = 1
        self._steps_so_far = 0
        self._warned = self._between_hooks = self._hook_due = False
        self.begin(None, None)

    def begin(self, epoch: int | None, steps: int | None, first_step: int = 0) -> None:
        self._epoch, self._steps, self._first_step = epoch, steps, first_step
        self.step, self.rows = first_step, 0
        self.logs: Logs = {}
        self.stopped = False
        self._waited = 0.0
        self._began = self._reported = time.monotonic()

    def advance(self, cursor: Prefetcher, limit: int | None, at_most: int | None = None) -> int:
        """Runs some steps, never past step `limit`. Returns 0 once stopped or out of data."""
        until_hook = self._callbacks.steps_until_hook(self._phase, self.step, self._steps_so_far)
        until_limit = None if limit is None else limit - self.step
        bounds = (self._pace, until_hook, until_limit, at_most)
        asked = time.monotonic()
        blocks = cursor.take(min(bound for bound in bounds if bound is not None))
        self._agree(blocks, time.monotonic() - asked)
        if self.stopped or not blocks:
            self._end_hook()
            return 0
        count = sum(block.count for block in blocks)
        if not self._between_hooks:
            self._between_hooks = True
            getattr(self._hooks, f"on_{self._phase}_batch_begin")(self.step)
        self._hook_due = until_hook in (None, count) or until_limit == count
        seconds = self._execute(blocks)
        self.step += count
        self._steps_so_far += count
        self.rows += sum(block.count * block.batch_rows for block in blocks)
        affordable = int(_EXECUTION_S * count / max(seconds, 1e-6))
        self._pace = max(min(affordable, max(count * _MAX_GROWTH, self._pace)), 1)
        return count

    def after_steps(self) -> None:
        if self._hook_due:
            self._end_hook()
        if time.monotonic() - self._reported > _REPORT_EVERY_S:
            self._reported = time.monotonic()
            self._peers.report(self.progress(self.logs))

    def progress(self, logs: Logs, *, finished: bool = False) -> Progress:
        return Progress(
            epoch=self._epoch,
            step=self.step,
            steps=self._steps,
            rows=self.rows,
            seconds=time.monotonic() - self._began,
            waited=self._waited,
            logs=logs,
            first_step=self._first_step,
            finished=finished,
        )

    def _end_hook(self) -> None:
        if self._between_hooks:
            self._between_hooks = False
            getattr(self._hooks, f"on_{self._phase}_batch_end")(self.step - 1, dict(self.logs))

    def _agree(self, blocks: list[StepBlock], waited: float) -> None:
        """No worker enters a collective before all have their data and want to go on."""
        stop = bool(getattr(self._replica.model, self._stop_flag, False))
        sizes = [(block.count, block.batch_rows) for block in blocks]
        answers = self._peers.exchange(
            (stop, sizes, [block.fingerprint for block in blocks], waited)
        )
        stops, all_sizes, fingerprints, waits = zip(*answers, strict=True)
        self._waited += max(waits)
        self.stopped = any(stops)
        remedy = (
            "Every worker calls it and must get the same batches in the same order: sort file "
            "lists, give random generators a seed, and do not shard by worker."
        )
        if any(other != sizes for other in all_sizes):
            raise DataError(
                f"The creator passed as `{self._argument}` gave batches of different number or "
                f"size on different workers, from step {self.step + 1} on. {remedy}"
            )
        if len(set(map(tuple, fingerprints))) > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"The creator passed as `{self._argument}` gave different labels on different "
                f"workers, so rows may be repeated or left out. {remedy}",
                OrcalikeWarning,
                stacklevel=1,
            )

    def _execute(self, blocks: list[StepBlock]) -> float:
        """Returns the seconds that the slowest worker took."""
        replica = self._replica
        start = time.monotonic()
        before = {id(v): v.numpy() for v in replica.api.metric_variables(replica.model)}
        step_logs: Logs = {}
        self._peers.in_collectives = self._function.training
        for block in blocks:
            step_logs = self._function(block) if block.own_rows else self._run_dummy_row(block)
        self._peers.in_collectives = False
        if self._function.training:
            replica.rows_since_synchronized += sum(block.count * block.own_rows for block in blocks)

        variables = replica.api.metric_variables(replica.model)
        bases = [np.asarray(before.get(id(variable), 0)) for variable in variables]
        step_logs = {name: value.numpy() for name, value in step_logs.items()}
        results = replica.metric_results() if step_logs else {}
        own = _Contribution(
            [_change(now, base) for now, base in zip(state.read(variables), bases, strict=True)],
            step_logs,
            {n for n in step_logs if n in results and np.allclose(results[n], step_logs[n])},
            blocks[-1].own_rows,
            time.monotonic() - start,
            time.monotonic() - self._created,
        )
        contributions = self._peers.exchange(own)
        if self._peers.size > 1:
            changes = zip(*(other.metric_changes for other in contributions), strict=True)
            for variable, base, parts in zip(variables, bases, changes, strict=True):
                variable.assign((base + _merged(variable, parts)).astype(variable.numpy().dtype))
        self.logs = self._merged_logs([other for other in contributions if other.rows])
        self.clock = contributions[0].clock
        return max(other.seconds for other in contributions)

    def _run_dummy_row(self, block: StepBlock) -> Logs:
        """Takes part in the all-reduces of steps without a row, and forgets the stand-in."""
        if self._function.training:
            replica = self._replica
            variables = replica.api.metric_variables(replica.model) + replica.row_statistics()
            values = state.read(variables)
            self._function(block)
            state.assign(variables, values)
            # A model that runs eagerly makes its metrics in its first step.
            known = set(map(id, variables))
            for variable in replica.api.metric_variables(replica.model):
                if id(variable) not in known:
                    variable.assign(np.zeros_like(variable.numpy()))
        return {}

    def _merged_logs(self, contributions: list[_Contribution]) -> Logs:
        results = self._replica.metric_results()
        if not contributions[0].step_logs:
            return results
        # As in Keras, a value that is not a metric's result is that of the last step.
        weights = [other.rows for other in contributions]
        return {
            name: plain_value(
                results[name]
                if all(name in other.mirrors_metric for other in contributions)
                else np.average([o.step_logs[name] for o in contributions], axis=0, weights=weights)
            )
            for name in contributions[0].step_logs
        }


def _change(now: np.ndarray, base: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.where(now == base, 0.0, now.astype(np.float64) - base)


def _merged(variable: Any, changes: tuple[np.ndarray, ...]) -> np.ndarray:
    """Metric state adds up, unless the variable says otherwise."""
    aggregation = str(variable.aggregation).lower()
    if aggregation.endswith("only_first_replica"):
        return changes[0]
    return np.mean(changes, axis=0) if aggregation.endswith("mean") else np.sum(changes, axis=0)
