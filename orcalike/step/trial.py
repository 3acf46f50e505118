"""Runs one step on a few real rows, whole and in shares, and leaves the model as it was.

Both run eagerly, which for one step is far cheaper than tracing. The shares use the real
collectives. Rank 0 computes the whole, and tells the others what it has found.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from orcalike.collectives.communicator import Communicator, Operation, SingleProcessCommunicator
from orcalike.data.batches.steps import StepBlock
from orcalike.model.running.rows import slice_rows
from orcalike.model.statistics import kept_variables, local_statistics
from orcalike.model.variables import loose_variables, restoring
from orcalike.patches.keras.api import keras_api_of
from orcalike.step import mismatch
from orcalike.step.function import StepFunction, own_step
from orcalike.step.gathering import gather_rows
from orcalike.step.metrics import MetricMerge
from orcalike.step.mismatch import Differences, Mismatch, StepResult
from orcalike.step.row_axes import Sightings
from orcalike.step.share import Share
from orcalike.step.whole_batch import Gathering
from orcalike.utils.lazy_tf import Tensor, Variable, tf
from orcalike.utils.phases import logger

T = TypeVar("T")

# From the first ranks that have rows. Uneven shares show a wrong weighting.
_ROWS = (4, 3, 1)


class Trial:
    """One step on a few rows, in several ways, and each time from the same state."""

    def __init__(self, function: StepFunction, block: StepBlock) -> None:
        self._steps = function.steps
        self._model = model = function.steps.model
        self._guard = guard = _Guard(function.steps.group)
        self._function = function
        self._block = block
        self._api = keras_api_of(model)
        givers = [rank for rank, rows in enumerate(block.shares) if rows]
        self._counts = counts = [0] * guard.size
        for rank, most in zip(givers, _ROWS, strict=False):
            counts[rank] = min(block.shares[rank], most)
        counts[givers[1]] -= counts[givers[0]] == counts[givers[1]] > 1
        self._own = self._counts[guard.rank]
        self._total = sum(self._counts)
        local = set(map(id, local_statistics(model, self._steps.batch_norm)))
        kept = [variable for variable in kept_variables(model) if id(variable) not in local]
        self._kept = kept + self._api.random_states(model)

    def take_rows(self) -> bool:
        """Returns False if some worker could not."""

        def take() -> bool:
            block = self._block
            start = block.first * block.stride
            data = slice_rows(block.data, start, start + max(self._own, 1))
            own = self._function.prepared(self._function.padded(data))
            self._rows = gather_rows(own, self._guard, tf.constant(self._own / self._total))
            return True

        return bool(self._guard.attempt(take))

    def in_shares(self, gathering: Gathering) -> Mismatch | bool:
        """Returns True if the shares give the whole's result, and False if it cannot tell."""
        guard = self._guard
        first = sum(self._counts[: guard.rank]) if self._own else 0
        own = slice_rows(self._rows, first, first + max(self._own, 1))
        share = Share.of(self._own, first, self._total)
        was_undecided = gathering.may_log_any is None
        shares = guard.attempt(lambda: self._step(own, share, guard, gathering))
        if guard.were_out_of_step:
            return mismatch.OUT_OF_STEP
        if shares and was_undecided and gathering.may_log_any:  # too late for that step's logs
            return self.in_shares(gathering)
        judged = shares and guard.attempt(lambda: guard.rank == 0 and self._judge(shares))
        return guard.group.broadcast(judged or False, "share the self-check's verdict")

    def _judge(self, shares: StepResult) -> Mismatch | bool:
        least = mismatch.least_tolerance(self._model)
        found = mismatch.differences(self._whole, shares)
        if not mismatch.exceeding(found, least):
            return True
        if not self._repeats:
            logger.info("The self-check cannot judge a step that does not repeat")
            return self._function.calls_python and mismatch.UNREPEATABLE
        unexplained = mismatch.exceeding(found, least, self._rounding)
        return not unexplained or mismatch.described(unexplained, self._whole, shares, self._total)

    @functools.cached_property
    def _whole(self) -> StepResult:
        return self._step_alone()

    @functools.cached_property
    def _repeats(self) -> bool:
        again = mismatch.differences(self._whole, self._step_alone())
        return not mismatch.exceeding(again, mismatch.least_tolerance(self._model))

    @functools.cached_property
    def _rounding(self) -> list[Differences]:
        """What a few units in the last place of the weights do to this model's results.

        Another number of rows rounds differently. That may flip a ReLU that is near zero, which one
        of two opposite changes then flips too.
        """
        size = mismatch.rounding_of(self._model)
        results = []
        for change in (size, -size):
            with _perturbing(self._without_tables(self._model.trainable_variables), change):
                results.append(mismatch.differences(self._whole, self._step_alone()))
        return results

    def _without_tables(self, variables: list[Variable]) -> list[Variable]:
        """Only the optimizer changes those, as far as a traced step has shown."""
        if self._model.run_eagerly:
            return variables
        return self._steps.tables.without_sparse(variables)

    def _step_alone(self) -> StepResult:
        share = Share.of(self._total, 0, self._total)
        return self._step(self._rows, share, SingleProcessCommunicator(), Gathering())

    def _step(
        self, batch: Any, share: Share, group: Communicator, gathering: Gathering
    ) -> StepResult:
        model = self._model
        api = self._api
        steps = replace(self._steps, group=group, gathering=gathering, is_trial=True)
        if group.size == 1:
            steps = replace(steps, sightings=Sightings())
        gradients: list[tuple[Variable, Tensor]] = []

        def take(given: list[Tensor], weights: list[Variable]) -> None:
            gradients.extend(zip(weights, given, strict=True))

        with contextlib.ExitStack() as stack:
            changing = api.weights(model) + loose_variables(model) + api.random_states(model)
            stack.enter_context(restoring(self._without_tables(changing)))
            model.reset_metrics()
            merge = MetricMerge(model, group, gathering)
            for optimizer in api.optimizers(model) + api.inner_optimizers(model):
                stack.enter_context(api.withholding(optimizer, take))
            logs = self._merged(own_step(steps, batch, share), merge, share, group)
            return StepResult(gradients, logs, [(x, tf.identity(x)) for x in self._kept])

    def _merged(
        self, returned: dict[str, Any], merge: MetricMerge, share: Share, group: Communicator
    ) -> dict[str, np.ndarray]:
        fraction = float(share.fraction)
        if not fraction:
            merge.undo()
        results = self._model.get_metrics_result()
        own = {name: np.float64(x.numpy()) for name, x in returned.items() if name not in results}
        parts = [value * fraction if fraction else np.zeros_like(value) for value in own.values()]
        _, *sums = group.sum([0, *parts, *merge.changes()], "merge the self-check's metrics")
        merge.apply(sums[len(own) :])
        logs = {**self._model.get_metrics_result(), **dict(zip(own, sums, strict=False))}
        return {name: np.asarray(value) for name, value in logs.items()}


@contextlib.contextmanager
def _perturbing(weights: list[Variable], change: float) -> Iterator[None]:
    with restoring(weights):
        for number, weight in enumerate(weights):
            noise = tf.random.stateless_uniform(weight.shape, [number, 0], -change, change)
            value = tf.convert_to_tensor(weight)
            weight.assign(value + value * tf.cast(noise, value.dtype))
        yield


class _Abandoned(BaseException):
    """Some worker could not go on with a trial. User code cannot swallow this."""


class _Guard(Communicator):
    """Agrees before each collective that all workers have come to it.

    A model may fail on a few rows and still train, as one does that takes the ten best of a
    batch. Such an error must not leave the other workers waiting.

    Attributes:
        were_out_of_step: Whether the last attempt ended because they came to different collectives.
    """

    def __init__(self, group: Communicator) -> None:
        super().__init__(group.rank, group.size, group.node)
        self.group = group
        self.were_out_of_step = False

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Returns `None` on all workers if any has failed."""
        self.were_out_of_step = False
        try:
            try:
                result = work()
                failed = False
            except Exception as error:
                if self.group.broken:
                    raise
                logger.info("The self-check could not run the step: %r", error)
                result = None
                failed = True
            self._agree(-1, failed)
        except _Abandoned:
            return None
        return result

    def all_reduce(self, tensor: Tensor, operation: Operation = "sum") -> Tensor:
        self._agree(int(tf.size(tensor)))
        with self.group.running_collectives("running the self-check"):
            return self.group.all_reduce(tensor, operation)

    def all_gather(self, vector: Tensor) -> Tensor:
        self._agree(int(tf.size(vector)))
        with self.group.running_collectives("running the self-check"):
            return self.group.all_gather(vector)

    def abort(self) -> None:
        self.group.abort()

    def _agree(self, length: int, failed: bool = False) -> None:
        low, high = self.group.min_max([length, failed], "run the self-check")
        if low[0] != high[0] or high[1]:
            self.were_out_of_step = not high[1]
            raise _Abandoned
