"""Looks for the row that has ruined some steps, by running the model's own step on fewer and fewer.

Every trial starts from the same good weights and from empty DynamicEmbeddings, in one process. So
what it finds is the row's doing, and does not depend on the workers.
"""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from orcalike.data.batches.table_feed import StepRows, TableReader
from orcalike.data.columns.packing import concatenate
from orcalike.embeddings.dynamic import dynamic_tables
from orcalike.model.variables import non_finite, restoring
from orcalike.state.model_state import variables_of
from orcalike.step.function import StepFunction
from orcalike.utils.lazy_tf import tf

_SAMPLED_STEPS = 4
_SAMPLED_ROWS = 4  # of each
_MORE_DRAWS = 8
_OUTLIER = 1e8  # times the usual loss; one such step throws the weights far off
_DIVERGED = 1e25  # a usual loss at which some rows overflow through no fault of their own


@dataclass(frozen=True)
class Finding:
    """A row with its loss, which is infinite if its step fails or leaves a variable not finite."""

    row: StepRows
    loss: float
    usual_loss: float


class RowSearch:
    """`now_and_then` is called before each trial, and may raise.

    Attributes:
        has_usable_rows: Whether the weights give an ordinary loss for some rows.
    """

    def __init__(
        self, function: StepFunction, reader: TableReader, now_and_then: Callable[[], None]
    ) -> None:
        self._function = function
        self._model = function.steps.model
        self._reader = reader
        self._now_and_then = now_and_then
        variables = variables_of(self._model).items()
        self._variables = [x for key, x in variables if not key.name.startswith("random/")]
        self._trials = 0
        self._draws = 1
        self._may_be_infinite = set(map(id, non_finite(self._variables)))
        self._companion: StepRows | None = None
        self._usual = self._usual_loss()
        self.has_usable_rows = self._usual < _DIVERGED

    def first_in(self, stretches: Iterable[tuple[int, range]]) -> Finding | None:
        """Each stretch is some steps of one pass."""
        for pass_number, steps in stretches:
            for rows, count in self._reader.rows_of(pass_number, steps):
                found = self._first_among(rows, count)
                if found is not None:
                    return found
        return None

    def first_with_more_draws(self, stretches: Iterable[tuple[int, range]]) -> Finding | None:
        """Dropout may hide a row's bad value from one trial."""
        self._draws = _MORE_DRAWS
        return self.first_in(stretches) if self._function.gathering.draws else None

    def _usual_loss(self) -> float:
        """Rows are tried in pairs, since a layer such as BatchNormalization hides a single one."""
        numbers = np.unique(np.linspace(0, (self._reader.steps or 1) - 1, _SAMPLED_STEPS).round())
        sample: list[StepRows] = []
        for step in map(int, numbers):
            for rows, _ in self._reader.rows_of(0, range(step, step + 1)):
                sample += (rows[n : n + 1] for n in range(min(len(rows), _SAMPLED_ROWS)))
        pairs = zip(sample, [*sample[1:], *sample[:1]], strict=True)
        tried = [(self._loss(_together(one, other), 1), one) for one, other in pairs]
        usable = sorted((x for x in tried if math.isfinite(x[0])), key=lambda x: x[0])
        if usable:
            self._companion = usable[0][1]
        losses = [loss for loss, _ in usable] or [self._loss(one, 1) for one in sample]
        return statistics.median_low(list(filter(math.isfinite, losses)) or [math.inf])

    def _first_among(self, rows: StepRows, steps: int) -> Finding | None:
        is_single = len(rows) == 1
        tried = _together(rows, self._companion) if is_single and self._companion else rows
        total = max(self._loss(tried, steps) for _ in range(self._draws)) * len(tried)
        if total < _OUTLIER * max(self._usual, 1):
            return None
        if is_single:
            return Finding(rows, total, self._usual)
        first_steps = max(steps // 2, 1)
        middle = len(rows) // steps * first_steps if steps > 1 else len(rows) // 2
        found = self._first_among(rows[:middle], first_steps)
        return found or self._first_among(rows[middle:], max(steps - first_steps, 1))

    def _loss(self, rows: StepRows, steps: int) -> float:
        self._now_and_then()
        model = self._model
        block = self._reader.block_of(rows, steps, (len(rows) // steps,))
        block = replace(block, number=self._trials)  # which the draws without a generator follow
        self._trials += steps
        model.reset_metrics()
        for table in dynamic_tables(model):
            table.fill({})
        with restoring(self._variables):
            try:
                logs = self._function(self._function.with_agreed_lengths(block))
            except tf.errors.InvalidArgumentError:
                return math.inf
            if set(map(id, non_finite(self._variables))) - self._may_be_infinite:
                return math.inf
        loss = abs(float(np.mean((logs or model.get_metrics_result()).get("loss", 0.0))))
        return math.inf if math.isnan(loss) else loss


def _together(one: StepRows, other: StepRows) -> StepRows:
    seeds = None if one.seeds is None or other.seeds is None else np.append(one.seeds, other.seeds)
    return StepRows(concatenate([one.table, other.table]).combine_chunks(), seeds)
